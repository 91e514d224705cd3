import io
import random

import pytest
from rich.console import Console

from mtplxd.cli.chat.markdown import GrowingMarkdown

CODE = [f"x{n} = {n}" if n % 7 else "" for n in range(1, 41)]
REPLY = "\n".join(
    [
        "## Plan\n\nSome **bold** and `code`,\nand a second line.\n",
        "| a | b |\n|---|---|\n| one | two |\n",
        *(f"- item {n}\n  - inner {n}" for n in range(20)),
        "\n```python",
        *CODE,
        "```\n> quoted\n\n1. first\n\n2. second\n\nThe end.",
    ]
)


def shown(text, sizes, height=10):
    """The screen's lines, and the most that ever waited to become final."""
    markdown, lines, waiting = GrowingMarkdown(Console(file=io.StringIO(), width=60)), [], 0
    while text:
        size = sizes()
        markdown.add(text[:size])
        lines += markdown.take_final(height)
        text, waiting = text[size:], max(waiting, len(markdown.rest()))
    lines += markdown.rest()
    assert not any(each.control or (each.style and each.style.link) for s in lines for each in s)
    return ["".join(each.text for each in line) for line in lines], waiting


@pytest.mark.parametrize("seed", range(2))
def test_a_reply_looks_the_same_however_it_arrives_and_tall_blocks_scroll(seed):
    whole, _ = shown(REPLY, lambda: len(REPLY), height=1000)
    sizes = random.Random(seed)
    lines, waiting = shown(REPLY, lambda: sizes.randint(1, 12))
    assert lines == whole
    assert waiting <= 12
    assert {"Some bold and code,", "and a second line.", " • item 19"} <= set(lines)
    assert lines[lines.index(CODE[0]) :][: len(CODE)] == CODE


@pytest.mark.parametrize(
    ("written", "seen"),
    [
        ("a\x1b]0;title\x07b\x9b2Jc\rd", "a]0;titleb2Jcd"),
        ("a&#13;b&#12;c", "abc"),
        ("[bold red]x[/] :smile:", "[bold red]x[/] :smile:"),
        ("a List<T> in <div>", "a List<T> in <div>"),
        ("[bank](http://evil.example/\x1b)", "bank (http://evil.example/)"),
        ("[1]: http://a.example", "[1]: http://a.example"),
        ("```\x1b[2J\n\x1b[2Jx\n```", "[2Jx"),
    ],
)
def test_a_models_text_stays_text(written, seen):
    assert shown(written, lambda: 3)[0] == [seen]

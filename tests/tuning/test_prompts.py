import pytest

from mtplxd.errors import UsageError
from mtplxd.tuning.prompts import read_prompts


@pytest.mark.parametrize(
    ("name", "data", "prompts"),
    [
        ("p.txt", b"One\n\n  Two \n", ["One", "Two"]),
        ("p.txt", "Oné\r\nTwo".encode("utf-16"), ["Oné", "Two"]),
        ("p.md", b"---\nOne\n\n  more\n--- \nTwo\n---\n", ["One\n\n  more", "Two"]),
        ("p.jsonl", b'\xef\xbb\xbf{"prompt": "One"}\r\n\r\n"Two"', ["One", "Two"]),
        ("p.json", b'[\n "One",\n {"prompt": "Two"}\n]', ["One", "Two"]),
        (
            "p",
            b'{"messages": [{"role": "user", "content": "Hi"}]}',
            [[{"role": "user", "content": "Hi"}]],
        ),
    ],
)
def test_prompt_files(tmp_path, name, data, prompts):
    (tmp_path / name).write_bytes(data)
    assert read_prompts(tmp_path / name) == prompts


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", " \n", "0 prompts"),
        ("p.txt", "x\n" * 101, "101 prompts"),
        ("p.txt", "x" * 5 * 2**20, "larger than 4 MiB"),
        ("p.jsonl", '"One"\n{"prompt": ', "line 2"),
        ("p.jsonl", '"One"\n{"text": "Two"}', "prompt 2, must be text"),
        ("p.jsonl", '{"messages": [3]}', "prompt 1: "),
    ],
    ids=lambda value: value[:20],
)
def test_bad_prompt_files(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        read_prompts(tmp_path / name)

"""Markdown that is still being written, as lines that are final and lines that may yet change."""

from itertools import pairwise
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import CodeBlock, Markdown, MarkdownElement
from rich.segment import Segment
from rich.syntax import Syntax
from rich.text import Text

from mtplxd.cli.printing import without_controls

Lines = list[list[Segment]]

# Without the rules whose text rich would leave out, such as the <T> of List<T>.
_PARSER = MarkdownIt("js-default").disable(["image", "reference"])


class GrowingText:
    """A model's reasoning as it arrives, rendered as dim, plain text."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._source = ""  # of what is not final

    def add(self, text: str) -> None:
        self._source += without_controls(text)

    def take_final(self, height: int) -> Lines:
        final, newline, self._source = self._source.rpartition("\n")
        return _lines_of(self._console, Text(final, "dim")) if newline else []

    def rest(self) -> Lines:
        return _lines_of(self._console, Text(self._source, "dim")) if self._source else []


class GrowingMarkdown(GrowingText):
    """A model's answer as it arrives, rendered as Markdown."""

    _needs_gap = False

    def take_final(self, height: int) -> Lines:
        """Remove and return each block that has ended, and the start of one that is too tall."""
        lines = self._source.split("\n")
        # A line that is not whole may yet turn out to belong to the block before it.
        tokens = _PARSER.parse("\n".join([*lines[:-1], ""]))
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        if len(starts) > 1:
            final = []
            for start, end in pairwise(starts):
                final += self._cut(lines[start:end], lines[end:], at_gap=True)
            return final + self.take_final(height)
        if starts and len(self.rest()) > height:
            outer = (token for token in tokens if token.level == 1)
            items = [each.map[0] for each in outer if each.type == "list_item_open" and each.map]
            if len(items) > 1:
                return self._cut(lines[: items[-1]], lines[items[-1] :], at_gap=False)
            end = starts[0] + tokens[0].content.count("\n")  # One line of code stays.
            if tokens[0].type == "fence" and end > starts[0] + 1:
                return self._cut(lines[:end], [lines[starts[0]], *lines[end:]], at_gap=False)
        return []

    def rest(self) -> Lines:
        return self._render(self._source)

    def _cut(self, final: list[str], rest: list[str], *, at_gap: bool) -> Lines:
        lines = self._render("\n".join([*final, ""]))
        self._source, self._needs_gap = "\n".join(rest), at_gap
        return lines

    def _render(self, source: str) -> Lines:
        markdown = _Markdown(source)
        lines = _lines_of(self._console, markdown)
        # rich sets a list, a quotation or a table off with empty lines, but code's are its own.
        if markdown.parsed and markdown.parsed[0].type != "fence":
            filled = [number for number, line in enumerate(lines) if line]
            lines = lines[filled[0] : filled[-1] + 1] if filled else []
        return [[], *lines] if lines and self._needs_gap else lines


class _Code(CodeBlock):
    """A block of code with no margin, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).removesuffix("\n")
        yield Syntax(code, self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Markdown(Markdown):
    """rich's Markdown, with a parser and line breaks that suit a model's text."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)  # A link shows where it leads.
        self.parsed = _PARSER.parse(source)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":  # Models break the lines of a poem or an address so.
                token.type = "hardbreak"


def _lines_of(console: Console, content: RenderableType) -> Lines:
    """Rendered lines, with no trailing spaces, and no control character spelt by an entity."""
    lines = []
    for line in console.render_lines(content, pad=False):
        clean = [Segment(without_controls(each.text), each.style) for each in line]
        width = cell_len("".join(each.text for each in clean).rstrip())
        lines.append(Segment.adjust_line_length(clean, width) if width else [])
    return lines

"""A reply as blocks of thinking, text and calls, in the order that the model wrote them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from mtplxd.chat.deltas import Call, Content, Delta, Logprob, Reasoning


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call: Call | None = None  # its first fragment
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """All of it so far. A call's text is its arguments."""
        return "".join(self.pieces)


@dataclass(frozen=True)
class Change:
    """Each block opens, grows any number of times and closes, before the next one opens."""

    kind: Literal["open", "grow", "close"]
    block: Block
    text: str = ""


class Blocks:
    """Whitespace alone never opens a block."""

    def __init__(self) -> None:
        self.current: Block | None = None
        self._count = 0
        self._space = ""

    def add(self, deltas: Iterable[Delta]) -> Iterator[Change]:
        pieces = (delta for delta in deltas if not isinstance(delta, Logprob))
        for _, run in groupby(pieces, lambda d: d.index if isinstance(d, Call) else type(d)):
            parts = list(run)
            text = "".join(p.arguments if isinstance(p, Call) else p.text for p in parts)
            yield from self._add(parts[0], text)

    def close(self) -> Iterator[Change]:
        block, self.current = self.current, None
        if block:
            yield Change("close", block)

    def finish(self) -> Iterator[Change]:
        if self._space and not self._count:  # It is the whole reply.
            yield from self._open(Block("text", 0))
            yield from self._add(Content(""), self._space)
        yield from self.close()

    def _add(self, first: Content | Reasoning | Call, text: str) -> Iterator[Change]:
        if isinstance(first, Call):
            if first.id:
                yield from self._open(Block("call", self._count, first))
        else:
            block = Block("text" if isinstance(first, Content) else "reasoning", self._count)
            if not self.current or self.current.kind != block.kind:
                text = self._space + text
                if not text.strip():
                    self._space = text
                    return
                yield from self._open(block)
        self._space = ""
        if self.current and text:
            self.current.pieces.append(text)
            yield Change("grow", self.current, text)

    def _open(self, block: Block) -> Iterator[Change]:
        yield from self.close()
        self.current = block
        self._count += 1
        yield Change("open", block)

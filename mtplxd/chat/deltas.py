"""The pieces in which a reply arrives, and the whole that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Call:
    """A tool call or a fragment of one. Only a call's first fragment has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class Logprob:
    """One token. `token` has U+FFFD for part of a character, while `bytes` is exact."""

    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: tuple["Logprob", ...] = ()


Delta = Content | Reasoning | Call | Logprob


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str
    calls: list[Call]
    logprobs: list[Logprob]


def collect(deltas: Iterable[Delta]) -> Reply:
    """Join deltas. Given only some of a reply's, it joins the fragments of each call among them."""
    pieces = list(deltas)
    fragments: dict[int, list[Call]] = {}
    for piece in pieces:
        if isinstance(piece, Call):
            fragments.setdefault(piece.index, []).append(piece)
    return Reply(
        content="".join(piece.text for piece in pieces if isinstance(piece, Content)),
        reasoning="".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
        calls=[
            Call(index, "".join(part.arguments for part in parts), parts[0].id, parts[0].name)
            for index, parts in fragments.items()
        ],
        logprobs=[piece for piece in pieces if isinstance(piece, Logprob)],
    )

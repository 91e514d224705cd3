"""Deltas, the pieces in which a reply arrives, and the whole reply that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Content:
    """A piece of the answer's text."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """A piece of the model's thinking."""

    text: str


@dataclass(frozen=True)
class Call:
    """A tool call or a fragment of one. Only a call's first fragment has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None
    freeform: bool = False  # `arguments` is the tool's raw input, and this is the whole call


@dataclass(frozen=True)
class Logprob:
    """One token's log probability. `token` has U+FFFD for part of a character; `bytes` is exact."""

    token: str
    logprob: float | None  # None for the first token of an echoed prompt
    bytes: list[int]
    top_logprobs: tuple["Logprob", ...] = ()


Delta = Content | Reasoning | Call | Logprob


@dataclass(frozen=True)
class Reply:
    """Some or all of a reply's deltas, joined by kind."""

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
            replace(parts[0], arguments="".join(part.arguments for part in parts))
            for parts in fragments.values()
        ],
        logprobs=[piece for piece in pieces if isinstance(piece, Logprob)],
    )

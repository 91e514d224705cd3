"""The base classes of the dialects."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, ClassVar, Literal

from mtplxd.api.daemon.collector import End, Progress
from mtplxd.api.http.errors import HttpError
from mtplxd.chat.output.deltas import Call, Content, Logprob, Reasoning
from mtplxd.chat.processor import Body
from mtplxd.errors import RequestError

Json = Mapping[str, Any]
Kind = Literal["reasoning", "text", "call"]

# OpenAI's own counts, which the other dialects have their own names for.
OPENAI_COUNTS = {
    *("prompt_tokens", "completion_tokens", "total_tokens"),
    *("prompt_tokens_details", "completion_tokens_details"),
}


class Dialect(ABC):
    """One reply in an API's wire format. A stream calls the methods in the order below."""

    request_type: ClassVar[type[Body]]
    last_frame = ""  # of every stream, however it ends

    def __init__(self, request_id: str, model: str, body: Body) -> None:
        self._id, self._model, self.stream = request_id, model, body.stream
        self.listed_id = request_id  # as the stats show it, to every client

    def streams_refusal(self, error: RequestError) -> bool:
        """Whether to send a refusal as the event of a stream, and not as a 400."""
        return False

    def opening(self, prompt_tokens: int) -> Iterable[Json]:
        return []

    @abstractmethod
    def events(self, progress: Progress) -> Iterable[Json]: ...

    def keep_alive(self) -> Iterable[Json]:
        """The events for a silence. If there are none, a comment is sent."""
        return []

    def closing(self) -> Iterable[Json]:
        return []

    @abstractmethod
    def failed(self, error: HttpError) -> Json:
        """The event that takes the place of the rest, once the stream has begun."""

    @abstractmethod
    def whole(self, choices: Sequence[Progress]) -> Json:
        """The reply when it is not streamed. Each choice has all of its deltas, and its end."""


@dataclass
class Block:
    """A run of thinking or of text, or one tool call."""

    kind: Kind
    index: int
    call: Call | None = None  # its first fragment
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text so far. A call's text is its arguments."""
        return "".join(self.pieces)


class BlockDialect(Dialect):
    """A reply as blocks, each of which opens, grows and closes before the next one opens."""

    _block: Block | None = None  # the latest
    _space = ""  # whitespace that waits for text, as it opens no block alone
    _reply: Json  # which the methods below fill in

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block, *, cut_short: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _ended(self, end: End) -> Iterator[Json]: ...

    def events(self, progress: Progress) -> Iterator[Json]:
        deltas = (delta for delta in progress.deltas if not isinstance(delta, Logprob))
        for _, run in groupby(deltas, lambda d: d.index if isinstance(d, Call) else type(d)):
            parts = list(run)
            text = "".join(p.arguments if isinstance(p, Call) else p.text for p in parts)
            yield from self._add(parts[0], text)
        if end := progress.end:
            if self._space and not self._block:  # The whole reply is whitespace.
                yield from self._open("text")
                yield from self._add(Content(""), self._space)
            if self._block:
                yield from self._closed(self._block, cut_short=end.reason == "length")
            yield from self._ended(end)

    def whole(self, choices: Sequence[Progress]) -> Json:
        list(self.events(choices[0]))
        return self._reply

    def _add(self, first: Content | Reasoning | Call, text: str) -> Iterator[Json]:
        if isinstance(first, Call):
            if first.id:
                yield from self._open("call", first)
        else:
            kind: Kind = "text" if isinstance(first, Content) else "reasoning"
            if not self._block or self._block.kind != kind:
                text = self._space = self._space + text
                if not text.strip():
                    return
                yield from self._open(kind)
        self._space = ""
        if self._block and text:
            self._block.pieces.append(text)
            yield from self._grown(self._block, text)

    def _open(self, kind: Kind, call: Call | None = None) -> Iterator[Json]:
        if last := self._block:
            yield from self._closed(last, cut_short=False)
        self._block = Block(kind, last.index + 1 if last else 0, call)
        yield from self._opened(self._block)

"""What every dialect provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtplxd.api.failures import Failure
from mtplxd.chat import Delta
from mtplxd.engine.request import Outcome

Body = Mapping[str, Any]

# OpenAI's own counts, which the other dialects have their own names for.
_COUNTS = {"prompt_tokens", "completion_tokens", "total_tokens", "prompt_tokens_details"}


@dataclass(frozen=True)
class End:
    """How one choice ended."""

    reason: str
    stop_string: str | None
    reasoning_tokens: int
    outcome: Outcome

    @property
    def drafts(self) -> dict[str, Any]:
        return self.outcome.usage.model_dump(exclude=_COUNTS)


@dataclass(frozen=True)
class Progress:
    """What is new in one choice."""

    index: int
    deltas: Sequence[Delta]
    end: End | None = None


class Dialect(ABC):
    """One reply. The methods that give events run on the event loop, in the order below."""

    named_events = True  # Each has an `event:` line, and the stream has no `[DONE]`.

    @abstractmethod
    def opening(self) -> list[Body]: ...

    @abstractmethod
    def events(self, progress: Progress) -> list[Body]: ...

    def keep_alive(self) -> list[Body]:
        """For a silence. With no events, a comment is sent."""
        return []

    def closing(self) -> list[Body]:
        return []

    @abstractmethod
    def failed(self, failure: Failure) -> list[Body]:
        """In place of the rest, once the stream has begun."""

    @abstractmethod
    def whole(self, choices: Sequence[Progress]) -> Body:
        """The reply when it is not streamed. Each choice has all of its deltas, and its end."""

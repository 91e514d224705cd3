"""The thinking budget, which closes a reply's thinking with the model's own marker."""

import codecs
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtplxd.chat.output.text_parser import ReplyFormat
from mtplxd.chat.scanner import unfinished_marker
from mtplxd.chat.tool_calls import harmony
from mtplxd.checkpoints.vocabulary import Vocabulary
from mtplxd.engine.request import Grammar
from mtplxd.schema.model import MAX_ROUND_TOKENS

_TAIL_BYTES = 100  # more than any marker has


class _State(NamedTuple):
    """Where a reply stands. It depends on the tokens alone, so on no depth and no load."""

    phase: Literal["before", "thinking", "after"]
    spent: int = 0  # tokens of thinking
    tail: bytes = b""
    forced: int = 0  # tokens of the closing


class ThinkingBudget:
    """A `Grammar` that allows only the closing once the budget is spent, within the reply's own."""

    def __init__(
        self,
        budget: int,
        reply: ReplyFormat,
        vocabulary: Vocabulary,
        vocab_size: int,
        inner: Grammar | None,
    ) -> None:
        tags = reply.thinking
        assert tags
        self._budget, self._inner, self._reopens = budget, inner, reply.channels
        self._vocabulary, self._vocab_size = vocabulary, vocab_size
        self._opener, self._closer = tags.opener.encode(), tags.closer.encode()
        # gpt-oss could go on thinking in its next message, so that is the answer if it can be.
        answer = harmony.ANSWER if reply.channels and not reply.tools else ""
        self._closing = vocabulary.encode_midway(tags.gap + tags.closer + answer)
        self._state = _State("thinking" if tags.state == "open" else "before")

    @property
    def binds(self) -> bool:
        """Far from the budget, a reply decodes as if it had none."""
        state = self._state
        is_near = state.spent + MAX_ROUND_TOKENS >= self._budget and state.phase != "after"
        return bool(self._inner) or is_near

    def masks(self, drafts: Sequence[int]) -> NDArray[np.bool_]:
        shape, state = (len(drafts) + 1, self._vocab_size), self._state
        rows = self._inner.masks(drafts) if self._inner else np.ones(shape, np.bool_)
        for count, (row, draft) in enumerate(zip(rows, [*drafts, None], strict=False), 1):
            # The closing waits while the reply's own grammar is in the middle of a call.
            if (due := self._due(state)) is not None and row[due]:
                row[:], row[due] = False, True
            if draft is None or not row[draft]:
                return rows[:count]
            state = self._after(state, draft)
        return rows

    def advance(self, token: int) -> None:
        self._state = self._after(self._state, token)
        if self._inner:
            self._inner.advance(token)

    def _due(self, state: _State) -> int | None:
        """The token of the closing that must come next, if one must."""
        if state.forced:
            return self._closing[state.forced]
        if state.phase != "thinking" or state.spent < self._budget:
            return None
        # It starts neither inside a character, nor inside a closer that the model has begun.
        text, whole = codecs.utf_8_decode(state.tail, "ignore", False)
        is_between = unfinished_marker(text, [self._closer.decode()]) == len(text)
        return self._closing[0] if whole == len(state.tail) and is_between else None

    def _after(self, state: _State, token: int) -> _State:
        if state.phase == "after":
            return state
        forced = (state.forced + 1) % len(self._closing) if token == self._due(state) else 0
        tail = state.tail + self._vocabulary.bytes_of(token)
        if state.phase == "before":
            if (tail := tail.lstrip()).startswith(self._opener):
                return _State("thinking", state.spent + 1)
            may_open = forced or self._opener.startswith(tail)
            return _State("before" if may_open else "after", state.spent, tail, forced)
        if self._closer in tail:
            return _State("before", state.spent, b"", forced) if self._reopens else _State("after")
        return _State("thinking", state.spent + 1, tail[-_TAIL_BYTES:], forced)

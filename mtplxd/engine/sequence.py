"""One request inside the engine: its tokens, how far the model has read them, and its counts."""

import collections.abc
from time import perf_counter
from typing import Literal

import numpy as np

from mtplxd.controller import MAX_COPY_WIDTH, DepthController
from mtplxd.engine.context import ContextIndex, Match
from mtplxd.engine.intake import Ticket
from mtplxd.engine.messages import Outcome, Token
from mtplxd.errors import MtplxError
from mtplxd.schema.usage import Timings, Usage

LONGEST_ROUND = MAX_COPY_WIDTH + 1  # tokens


class Sequence:
    def __init__(
        self,
        number: int,
        ticket: Ticket,
        eos_tokens: frozenset[int],
        controller: DepthController,
    ) -> None:
        self.number = number  # its name to the runner, and that of its state
        self.ticket = ticket
        self.request = request = ticket.request
        self.prompt = np.asarray(request.prompt, np.int32)
        self.token_ids = list(request.prompt)  # the prompt, then the reply with its end token
        self.remaining = ticket.max_tokens
        self.finish_reason: Literal["stop", "length"] | None = None
        self.error: MtplxError | None = None
        self.usage = Usage(prompt_tokens=len(self.prompt))
        self.timings = Timings()

        self.num_computed_tokens = 0  # those that its state holds
        self.num_scored_tokens = 0  # prompt rows whose log probabilities have been sent
        self.checkpoints: list[int] = []  # lengths at which to copy its state, in rising order
        self.leaves_state = True  # to the prefix cache, when it ends
        self.reserved_tokens = self.reserved_bytes = 0
        self.waiting_since = ticket.submitted
        self.has_started = False
        self.is_isolated = False  # it shares no pass, as one that it shared has failed
        self.passed_over = 0  # steps in a row in which other prompts were read instead

        self.controller = request.controller or controller
        self.policy = self.controller.start_request()
        self.context = ContextIndex(self.token_ids)
        self.unused_match: Match | None = None  # which its next round could have copied from
        self.drafter_fits = True  # in memory beside the trunk, at the length that is reserved
        self.backlog = 0  # tokens that the drafter has yet to read

        self.prefill_seconds = 0.0
        self._eos_tokens = frozenset() if request.ignore_eos else eos_tokens
        self._first_token_at = self._last_token_at = 0.0

    @property
    def unread(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def written(self) -> int:
        return len(self.token_ids) - len(self.prompt)

    @property
    def boundaries(self) -> list[int]:
        """The request's that lie within its prompt, in rising order."""
        return sorted(end for end in self.request.boundaries if 0 < end < len(self.prompt))

    @property
    def is_decoding(self) -> bool:
        return self.unread == 1 and self.written > 0

    @property
    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.error or self.ticket.cancelled)

    def append(self, picks: collections.abc.Sequence[Token]) -> list[Token]:
        """Take picks until the reply ends, and return those to send."""
        grammar, stop_rule = self.request.grammar, self.request.stop_rule
        self._last_token_at = perf_counter()
        if not self.written:
            self._time_prefill()
        sent: list[Token] = []
        for token in picks if self.remaining else ():
            self.token_ids.append(token.id)
            if token.id in self._eos_tokens:
                self.finish_reason = "stop"
                return sent
            sent.append(token)
            self.remaining -= 1
            if grammar:
                grammar.advance(token.id)
            if stop_rule and stop_rule.hit(token.id):
                self.finish_reason = "stop"
                return sent
            if not self.remaining:
                break
        if not self.remaining:
            self.finish_reason = "length"
        return sent

    def outcome(self) -> Outcome:
        usage = self.usage if self.has_started else Usage()
        usage.completion_tokens = self.ticket.max_tokens - self.remaining
        usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
        if seconds := self._last_token_at - self._first_token_at:
            self.timings.decode_tokens_per_second = (self.written - 1) / seconds
        return Outcome(self.finish_reason or "cancelled", usage, self.timings)

    def _time_prefill(self) -> None:
        self._first_token_at = now = self._last_token_at
        self.timings.time_to_first_token_seconds = now - self.ticket.submitted
        read = len(self.prompt) - self.usage.prompt_tokens_details.cached_tokens
        if read > 1 and self.prefill_seconds:  # One token's time says nothing of a prompt's.
            self.timings.prefill_tokens_per_second = read / self.prefill_seconds

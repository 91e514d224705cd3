"""One request inside the engine: its tokens, how many are computed, and its counts."""

import hashlib
from collections.abc import Sequence
from time import perf_counter
from typing import Literal

import numpy as np
import structlog
from numpy.typing import NDArray

from mtplxd.controller import DepthController
from mtplxd.drafters.ngram import Match, NgramDrafter
from mtplxd.engine.kv.cache_pool import CachePool
from mtplxd.engine.request import Outcome, PromptImage, Request, RequestHandle, Token
from mtplxd.errors import MtplxError, describe, is_device_lost, out_of_memory_advice
from mtplxd.schema.model import MAX_ROUND_TOKENS
from mtplxd.schema.usage import Timings, Usage

_GENERATION_PROMPT = 64  # tokens at most
_ISOLATED_TOKENS = 16

log = structlog.get_logger()


class SequenceState:
    """The scheduler's record of one request."""

    def __init__(
        self,
        number: int,
        handle: RequestHandle,
        eos_tokens: frozenset[int],
        controller: DepthController,
        caches: CachePool,
    ) -> None:
        self.number = number  # its name to the runner, and that of its cache
        self.handle = handle
        self.request = request = handle.request
        self.prompt = _cache_keys(request)
        self.token_ids = list(request.prompt)  # the prompt, then the reply with its end token
        self.remaining = handle.max_tokens
        self.finish_reason: Literal["stop", "length"] | None = None
        self.error: MtplxError | None = None
        self.usage = Usage(prompt_tokens=len(self.prompt))
        self.timings = Timings()

        self.num_computed_tokens = 0  # the tokens that its cache holds
        self.num_scored_tokens = 0  # prompt rows whose log probabilities have been sent
        self.snapshots: list[int] = []  # lengths at which to copy its cache, in rising order
        self.unencoded: PromptImage | None = None  # the first image that its prefill must wait for
        self.caches_end = True  # whether its cache goes to the prefix cache when it ends
        self.reserved_tokens = self.reserved_bytes = 0
        self.waiting_since = handle.submitted
        self.has_started = False
        self._isolated_until, self._isolated_for = 0, _ISOLATED_TOKENS
        self.passed_over = 0  # steps in a row that prefilled other prompts instead

        self.policy = controller.start_request()
        self.ngrams = NgramDrafter(self.token_ids, request.client)
        self.match: Match | None = None  # an n-gram match for the round in flight
        self.drafter_fits = True  # in memory beside the target, at the length that is reserved
        self._caches = caches

        self.prefill_seconds = 0.0
        self._eos_tokens = frozenset() if request.ignore_eos else eos_tokens
        self._first_token_at = self._last_token_at = 0.0

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.prompt)

    @property
    def boundaries(self) -> list[int]:
        """The request's boundaries that lie within its prompt, in rising order."""
        return sorted(end for end in self.request.boundaries if 0 < end < len(self.prompt))

    @property
    def anchor(self) -> int:
        """A length up to which the conversation's next turn should agree with this prompt."""
        last = max(self.boundaries, default=0)
        return last if 0 < len(self.prompt) - last <= _GENERATION_PROMPT else len(self.prompt) - 1

    @property
    def is_decoding(self) -> bool:
        return self.num_uncomputed_tokens == 1 and self.num_output_tokens > 0

    @property
    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.error or self.handle.cancelled)

    @property
    def backlog(self) -> int:
        """The tokens that a draft model must prefill before it can draft."""
        return self._caches.backlog(self.number)

    @property
    def drafter_knows_script(self) -> bool:
        return not (drafter := self._caches[self.number].drafter) or drafter.knows_script

    @property
    def needs_more_memory(self) -> bool:
        """Whether the next round could outgrow the tokens that are reserved."""
        return len(self.token_ids) + min(self.remaining, MAX_ROUND_TOKENS) > self.reserved_tokens

    @property
    def is_isolated(self) -> bool:
        return len(self.token_ids) < self._isolated_until

    def isolate(self) -> None:
        """Run in passes of its own for a while: longer each time, as a failure costs a prefill."""
        self._isolated_until = len(self.token_ids) + self._isolated_for
        self._isolated_for *= 8

    @property
    def images_left(self) -> dict[tuple[str, bytes], PromptImage]:
        """The images that its cache does not hold whole, by their keys in the encoder."""
        client, left = self.request.client, dict[tuple[str, bytes], PromptImage]()
        for image in self.request.images:
            if image.stop > self.num_computed_tokens:
                left.setdefault((client, image.key), image)
        return left

    @property
    def whole_runs(self) -> list[range]:
        """The runs of its prompt in which no chunk may end."""
        return [run for each in self.request.images if not each.is_splittable for run in each.runs]

    def next_chunk(self) -> tuple[int, bool]:
        """The most tokens that it can prefill now, and whether it must take them all."""
        start, stops = self.num_computed_tokens, [len(self.token_ids), *self.snapshots[:1]]
        if self.unencoded:
            stops.append(max(self.unencoded.start, start))
        run = next((run for run in self.whole_runs if run.stop > start), None)
        if run and run.start == start < min(stops):
            return len(run), True
        return min([*stops, run.start] if run else stops) - start, False

    def tokens(self, length: int) -> NDArray[np.int32]:
        """Its first tokens, as caches know them. Converting a prompt again takes milliseconds."""
        reply = np.asarray(self.token_ids[len(self.prompt) : length], np.int32)
        return np.concatenate([self.prompt, reply]) if len(reply) else self.prompt[:length]

    def append(self, sampled: Sequence[Token]) -> list[Token]:
        """Take sampled tokens until the reply ends, and return those to send."""
        grammar, stop_rule = self.request.grammar, self.request.stop_rule
        self._last_token_at = perf_counter()
        if not self.num_output_tokens:
            self._time_prefill()
        sent: list[Token] = []
        for token in sampled if self.remaining else ():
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

    def fail(self, error: Exception) -> None:
        """End with the first error, kept without the traceback that would hold on to caches."""
        if is_device_lost(error):
            raise error  # The engine ends, and with it the daemon, which is then restarted.
        if self.error:
            return
        if isinstance(error, MtplxError):
            self.error = error.with_traceback(None)
        elif advice := out_of_memory_advice(error):
            log.error("a request ran out of memory", request_id=self.request.id, cause=str(error))
            self.error = MtplxError(advice)
        else:
            log.error("a request failed", request_id=self.request.id, exc_info=error)
            self.error = MtplxError(f"the engine failed on this request: {describe(error)}")

    def outcome(self) -> Outcome:
        usage = self.usage if self.has_started else Usage()
        usage.completion_tokens = self.handle.max_tokens - self.remaining
        usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
        if seconds := self._last_token_at - self._first_token_at:
            self.timings.decode_tokens_per_second = (self.num_output_tokens - 1) / seconds
        return Outcome(self.finish_reason or "cancelled", usage, self.timings)

    def _time_prefill(self) -> None:
        self._first_token_at = now = self._last_token_at
        self.timings.time_to_first_token_seconds = now - self.handle.submitted
        computed = len(self.prompt) - self.usage.prompt_tokens_details.cached_tokens
        if computed > 1 and self.prefill_seconds:  # One token's time says nothing of a prompt's.
            self.timings.prefill_tokens_per_second = computed / self.prefill_seconds


def _cache_keys(request: Request) -> NDArray[np.int32]:
    """The prompt, with negative numbers from each image's key in place of its equal tokens."""
    tokens = np.array(request.prompt, np.int32)
    for image in request.images:
        rows = [row for run in image.runs for row in run]
        noise = np.frombuffer(hashlib.shake_128(image.key).digest(4 * len(rows)), np.int32)
        tokens[rows] = noise | np.iinfo(np.int32).min
    return tokens

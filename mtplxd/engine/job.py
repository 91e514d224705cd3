"""One request on its way through the engine, a prefill chunk or a round at a time."""

from time import perf_counter

import mlx.core as mx

from mtplxd.controller import Policy
from mtplxd.engine.decoder import Decoder
from mtplxd.engine.messages import Listener, Outcome, Request
from mtplxd.engine.planner import Planner
from mtplxd.engine.prefill import Prefill
from mtplxd.engine.prefix_cache import PrefixCache
from mtplxd.engine.reply import Reply
from mtplxd.models.protocols import LoadedModel
from mtplxd.schema.usage import PromptTokensDetails, Timings, Usage
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry


class Ticket:
    """A submitted request. Any thread may cancel it."""

    def __init__(self, request: Request, listener: Listener, max_tokens: int) -> None:
        self.request = request
        self.listener = listener
        self.max_tokens = max_tokens
        self.submitted = perf_counter()
        self.cancelled = False

    def cancel(self) -> None:
        """Stop within one round or prefill chunk. Harmless once the request has ended."""
        self.cancelled = True


class Job:
    """All the state of a running request."""

    def __init__(
        self,
        ticket: Ticket,
        model: LoadedModel,
        policy: Policy,
        prefixes: PrefixCache,
        telemetry: Telemetry,
    ) -> None:
        request = ticket.request
        self.ticket = ticket
        self.reply = Reply(request, ticket.max_tokens, model.eos_tokens)
        self._model = model
        self._policy = policy
        self._telemetry = telemetry
        started = perf_counter()
        self._prefill = Prefill(model, request, prefixes)
        self._prefill_seconds = perf_counter() - started
        self._decoder: Decoder | None = None
        self._first_token_at = self._last_token_at = 0.0
        self._timings = Timings()
        self._usage = Usage(
            prompt_tokens=len(request.prompt),
            prompt_tokens_details=PromptTokensDetails(cached_tokens=self._prefill.cached_tokens),
        )
        telemetry.request_started(request.id, self._prefill.cached_tokens)

    def step(self, settings: Settings, alone: bool) -> None:
        if self._decoder is None:
            self._read_prompt()
            return
        tokens, round = self._decoder.round(settings, alone)
        self._last_token_at = perf_counter()
        self._usage.count_round(round.source, round.depth, round.accepted)
        self._telemetry.round(
            self.ticket.request.id, round.source, round.depth, round.accepted, round.seconds
        )
        if decision := self._policy.take_decision():
            self._telemetry.decision(decision.depth, decision.reason)
        self.ticket.listener.on_tokens(tokens, round)

    def finish(self) -> Outcome:
        """Leave what has been read to the prefix cache, and sum up."""
        self._prefill.leave(self.reply.text)
        usage = self._usage
        usage.completion_tokens = self.ticket.max_tokens - self.reply.remaining
        usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
        if seconds := self._last_token_at - self._first_token_at:
            decoded = len(self.reply.text) - usage.prompt_tokens - 1
            self._timings.decode_tokens_per_second = decoded / seconds
        return Outcome(self.reply.finish_reason or "cancelled", usage, self._timings)

    def _read_prompt(self) -> None:
        request, state = self.ticket.request, self._prefill.state
        started = perf_counter()
        hidden = self._prefill.read_chunk()
        if hidden is None:
            mx.clear_cache()  # each chunk's buffers have sizes that no later one can reuse
            self._prefill_seconds += perf_counter() - started
            self._telemetry.prefilled(request.id, state.length)
            return
        tokens = self.reply.commit(self.reply.pick(self._model.trunk.logits(hidden)).tokens())
        now = self._first_token_at = self._last_token_at = perf_counter()
        read = state.length - self._prefill.cached_tokens
        self._timings.prefill_tokens_per_second = read / (self._prefill_seconds + now - started)
        self._timings.time_to_first_token_seconds = now - self.ticket.submitted
        planner = Planner(self.reply, self._policy, self._model.info.depths.maximum)
        self._decoder = Decoder(self._model.trunk, state, self.reply, planner)
        self._telemetry.first_token(request.id, self._timings)
        self.ticket.listener.on_tokens(tokens, None)

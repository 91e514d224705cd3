"""What the engine reports as it works. Recording is cheap; the arithmetic waits for a reader."""

import threading
import time
from collections import Counter, deque

import psutil
import structlog

from mtplxd.schema.events import (
    DecisionEvent,
    RequestFinishedEvent,
    RequestStartedEvent,
    RoundSource,
)
from mtplxd.schema.stats import (
    Acceptance,
    Batch,
    DepthDecision,
    DepthReason,
    FinishedRequest,
    FinishReason,
    Memory,
    RunningRequest,
    Stats,
    Totals,
)
from mtplxd.schema.usage import ContextDrafts, Timings, Usage
from mtplxd.telemetry import figures
from mtplxd.telemetry.feed import Feed

ACCEPTANCE_WINDOW = 200
SPEED_WINDOW = 100
HISTORY = 20
# A working head gets a third or more of its first drafts accepted, even on prose.
MISMATCH_SAMPLES = 32
MISMATCH_ACCEPTANCE = 0.05

log = structlog.get_logger()


class Telemetry:
    """Safe to call from any thread. Every queued request must be finished exactly once."""

    def __init__(self) -> None:
        self.feed = Feed()
        self._lock = threading.Lock()
        self._running: dict[str, RunningRequest] = {}
        self._written: Counter[str] = Counter()
        self._depths: dict[str, dict[str, object]] = {}
        self._batch = (0, 0, 0, 0)
        self._finished: deque[FinishedRequest] = deque(maxlen=HISTORY)
        self._decisions: deque[DepthDecision] = deque(maxlen=HISTORY)
        self._latest_rounds: deque[figures.RawRound] = deque(maxlen=SPEED_WINDOW)
        self._latest_head_rounds: deque[tuple[int, int]] = deque(maxlen=ACCEPTANCE_WINDOW)
        self._rounds: Counter[tuple[RoundSource, int, int]] = Counter()
        self._decode_seconds = 0.0
        self._totals = Totals()
        self._timings: Timings | None = None
        self._memory = (0, 0)
        self._first_drafts = self._first_accepted = 0
        self._warned = False

    def request_queued(self, request_id: str, prompt_tokens: int, priority: int = 0) -> None:
        with self._lock:
            self._running[request_id] = RunningRequest(
                id=request_id, prompt_tokens=prompt_tokens, priority=priority
            )

    def request_started(self, request_id: str, cached_tokens: int) -> None:
        """The request has left the queue, and this much of its prompt was in the prefix cache."""
        request = self._running[request_id]
        request.phase = "prefill"
        request.cached_tokens = request.prefilled_tokens = cached_tokens
        self.feed.append(
            RequestStartedEvent(
                time=time.time(),
                id=request_id,
                prompt_tokens=request.prompt_tokens,
                cached_tokens=cached_tokens,
            )
        )

    def prefilled(self, request_id: str, tokens: int) -> None:
        """This many prompt tokens have been read in all, cached ones included."""
        request = self._running[request_id]
        request.prefilled_tokens = min(tokens, request.prompt_tokens)

    def first_token(self, request_id: str, timings: Timings) -> None:
        """Prefill is over. `timings` has its speed and the time to the first token."""
        with self._lock:
            request = self._running[request_id]
            request.phase, request.prefilled_tokens = "decode", request.prompt_tokens
            self._written[request_id] = 1
            self._timings = timings

    def step(self, requests: int, rows: int, draft_rows: int, prefill_rows: int) -> None:
        self._batch = requests, rows, draft_rows, prefill_rows

    def round(
        self,
        request_id: str,
        source: RoundSource,
        depth: int,
        accepted: int,
        seconds: float,
        batch: int = 1,
        reason: DepthReason = "fixed",
    ) -> None:
        raw = figures.RawRound(request_id, source, depth, accepted, seconds, batch)
        with self._lock:
            self._depths[request_id] = {"depth": depth, "depth_reason": reason}
            self._latest_rounds.append(raw)
            self._rounds[source, depth, accepted] += 1
            self._decode_seconds += seconds
            self._written[request_id] += accepted + 1
            if source == "head" and depth:
                self._latest_head_rounds.append((depth, accepted))
                self._first_drafts += 1
                self._first_accepted += accepted > 0
        self.feed.append(raw)
        if not self._warned and self._mismatched():
            self._warned = True
            log.warning(
                "the head is almost never accepted, so it is probably mismatched with this model; "
                "check it with `mtplxd inspect`",
                drafted=self._first_drafts,
                accepted=self._first_accepted,
            )

    def decision(self, depth: int, reason: str) -> None:
        event = DecisionEvent(time=time.time(), depth=depth, reason=reason)
        with self._lock:
            self._decisions.append(event)
        self.feed.append(event)

    def request_finished(
        self,
        request_id: str,
        finish_reason: FinishReason,
        usage: Usage | None = None,
        timings: Timings | None = None,
    ) -> None:
        """The request is over, from any phase. A failed one may have no usage or timings."""
        usage = usage or Usage()
        event = RequestFinishedEvent(
            id=request_id,
            time=time.time(),
            finish_reason=finish_reason,
            usage=usage,
            timings=timings or Timings(),
        )
        with self._lock:
            self._running.pop(request_id, None)
            self._written.pop(request_id, None)
            self._depths.pop(request_id, None)
            self._finished.append(event)
            totals = self._totals
            totals.requests[finish_reason] = totals.requests.get(finish_reason, 0) + 1
            totals.prompt_tokens += usage.prompt_tokens
            totals.cached_tokens += usage.prompt_tokens_details.cached_tokens
            totals.completion_tokens += usage.completion_tokens
        self.feed.append(event)

    def memory(self, mlx_bytes: int, prefix_cache_bytes: int) -> None:
        self._memory = (mlx_bytes, prefix_cache_bytes)

    def totals(self) -> Totals:
        with self._lock:
            totals = self._totals.model_copy(update={"requests": dict(self._totals.requests)})
            totals.decode_seconds = self._decode_seconds
            rounds = self._rounds.copy()
        totals.context_drafts = ContextDrafts()
        for (source, depth, accepted), count in rounds.items():
            totals.rounds += count
            if source == "head":
                totals.accepted_draft_tokens += count * accepted
                totals.rejected_draft_tokens += count * (depth - accepted)
            elif source == "context":
                totals.context_drafts.drafted += count * depth
                totals.context_drafts.accepted += count * accepted
        return totals

    def fill(self, stats: Stats) -> Stats:
        """Add all that has been recorded to `stats`, which describes the model and its costs."""
        with self._lock:
            latest = list(self._latest_rounds)
            recent = Counter(self._latest_head_rounds)
            total = {key[1:]: count for key, count in self._rounds.items() if key[0] == "head"}
            stats.running_requests = [
                request.model_copy(
                    update={"completion_tokens": self._written[request.id]}
                    | self._depths.get(request.id, {})
                )
                for request in self._running.values()
            ]
            stats.recent_requests = list(self._finished)
            stats.decisions = list(self._decisions)
        max_depth = stats.model.depths.maximum if stats.model else 0
        stats.acceptance = Acceptance(
            recent=figures.acceptance_by_depth(recent, max_depth),
            total=figures.acceptance_by_depth(total, max_depth),
            window_rounds=ACCEPTANCE_WINDOW,
        )
        estimated_plain = stats.costs[0].expected_tokens_per_second if stats.costs else None
        stats.speed = figures.speed(latest, estimated_plain, self._timings)
        stats.queued_requests = sum(r.phase == "queued" for r in stats.running_requests)
        stats.active_requests = len(stats.running_requests) - stats.queued_requests
        if stats.active_requests:
            stats.batch = Batch(**dict(zip(Batch.model_fields, self._batch, strict=True)))
        stats.head_probably_mismatched = self._mismatched()
        stats.totals = self.totals()
        stats.memory = Memory(
            process_bytes=psutil.Process().memory_info().rss,
            mlx_bytes=self._memory[0],
            prefix_cache_bytes=self._memory[1],
        )
        return stats

    def _mismatched(self) -> bool:
        drafts = self._first_drafts
        return drafts >= MISMATCH_SAMPLES and self._first_accepted < MISMATCH_ACCEPTANCE * drafts

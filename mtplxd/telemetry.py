"""Counters, rolling windows and events, written by the engine and read by the API.

Recording is cheap, and the arithmetic waits for a reader.
"""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import psutil
import structlog

from mtplxd.controller.value import accepted_share, expected_tokens
from mtplxd.schema.events import (
    DecisionEvent,
    Event,
    RequestFinishedEvent,
    RequestStartedEvent,
    RoundRecord,
    RoundsEvent,
    RoundSource,
)
from mtplxd.schema.stats import (
    Acceptance,
    Batch,
    DepthAcceptance,
    DepthDecision,
    DepthReason,
    FinishedRequest,
    FinishReason,
    Memory,
    RunningRequest,
    Speed,
    Stats,
    Totals,
)
from mtplxd.schema.usage import Timings, Usage

ACCEPTANCE_WINDOW = 200
SPEED_WINDOW = 100
HISTORY = 20
FEED_CAPACITY = 2048
# Fewer plain rounds than this are the controller's probes, too few to call a measurement.
PLAIN_ROUNDS_TO_MEASURE = 20
# A working drafter gets a third or more of its first drafts accepted, even on prose.
MISMATCH_SAMPLES = 32
MISMATCH_ACCEPTANCE = 0.05

log = structlog.get_logger()


class RawRound(NamedTuple):
    """One round of one request, in a form that is cheap to record."""

    request_id: str
    source: RoundSource
    depth: int
    accepted: int
    seconds: float
    batch: int = 1


class Feed:
    """The latest events, in a bounded ring. A reader that falls behind misses the oldest ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ring: deque[RawRound | Event] = deque(maxlen=FEED_CAPACITY)
        self.position = 0

    def append(self, item: RawRound | Event) -> None:
        with self._lock:
            self._ring.append(item)
            self.position += 1

    def read(self, position: int) -> tuple[list[Event], int]:
        """The events after `position`, with runs of rounds batched, and the next position."""
        with self._lock:
            newest_first = list(itertools.islice(reversed(self._ring), self.position - position))
            position = self.position
        events: list[Event] = []
        for item in reversed(newest_first):
            if not isinstance(item, RawRound):
                events.append(item)
            elif events and isinstance(events[-1], RoundsEvent):
                events[-1].rounds.append(RoundRecord(**item._asdict()))
            else:
                events.append(RoundsEvent(time=time.time(), rounds=[RoundRecord(**item._asdict())]))
        return events, position


class Telemetry:
    """One model's figures, for any thread. Every queued request must be finished exactly once."""

    def __init__(self) -> None:
        self.feed = Feed()
        self._lock = threading.Lock()
        self._running: dict[str, RunningRequest] = {}
        self._batch = (0, 0, 0, 0)
        self._finished: deque[FinishedRequest] = deque(maxlen=HISTORY)
        self._decisions: deque[DepthDecision] = deque(maxlen=HISTORY)
        self._latest_rounds: deque[RawRound] = deque(maxlen=SPEED_WINDOW)
        self._latest_drafter_rounds: deque[tuple[int, int]] = deque(maxlen=ACCEPTANCE_WINDOW)
        self._drafter_rounds: Counter[tuple[int, int]] = Counter()  # by depth and number accepted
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
        """This many prompt tokens have been prefilled in all, cached ones included."""
        request = self._running[request_id]
        request.prefilled_tokens = min(tokens, request.prompt_tokens)

    def first_token(self, request_id: str, timings: Timings) -> None:
        """Prefill is over. `timings` has its speed and the time to the first token."""
        with self._lock:
            request = self._running[request_id]
            request.phase, request.prefilled_tokens = "decode", request.prompt_tokens
            request.completion_tokens = 1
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
        raw = RawRound(request_id, source, depth, accepted, seconds, batch)
        with self._lock:
            if request := self._running.get(request_id):
                request.depth, request.depth_reason = depth, reason
                request.completion_tokens += accepted + 1
            self._latest_rounds.append(raw)
            totals = self._totals
            totals.rounds += 1
            totals.decode_seconds += seconds
            if source == "context":
                totals.context_drafts.drafted += depth
                totals.context_drafts.accepted += accepted
            elif source == "head" and depth:
                totals.accepted_draft_tokens += accepted
                totals.rejected_draft_tokens += depth - accepted
                self._latest_drafter_rounds.append((depth, accepted))
                self._drafter_rounds[depth, accepted] += 1
                self._first_drafts += 1
                self._first_accepted += accepted > 0
        self.feed.append(raw)
        if not self._warned and self._mismatched():
            self._warned = True
            log.warning(
                "the drafter is almost never accepted, so it is probably mismatched with this "
                "model; check it with `mtplxd inspect`",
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
            return self._totals.model_copy(deep=True)

    def fill(self, stats: Stats) -> Stats:
        """Add all that has been recorded to `stats`, which describes the model and its costs."""
        with self._lock:
            latest = list(self._latest_rounds)
            recent, total = Counter(self._latest_drafter_rounds), self._drafter_rounds.copy()
            stats.running_requests = [request.model_copy() for request in self._running.values()]
            stats.recent_requests = list(self._finished)
            stats.decisions = list(self._decisions)
        max_depth = stats.model.depths.maximum if stats.model else 0
        stats.acceptance = Acceptance(
            recent=acceptance_by_depth(recent, max_depth),
            total=acceptance_by_depth(total, max_depth),
            window_rounds=ACCEPTANCE_WINDOW,
        )
        estimated_plain = stats.costs[0].expected_tokens_per_second if stats.costs else None
        stats.speed = _speed(latest, estimated_plain, self._timings)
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


def acceptance_by_depth(
    rounds: Mapping[tuple[int, int], int], max_depth: int
) -> list[DepthAcceptance]:
    """One row a depth, from the number of rounds with each (depth, accepted)."""
    rows = [DepthAcceptance(depth=depth) for depth in range(1, max_depth + 1)]
    for (depth, accepted), count in rounds.items():
        for row in rows[:depth]:
            row.drafted += count
            row.reached += count * (accepted >= row.depth - 1)
            row.accepted += count * (accepted >= row.depth)
            row.position_acceptance = row.accepted / row.reached if row.reached else None
    # Chaining the positions lets rounds of every depth inform each row.
    tokens = expected_tokens(row.position_acceptance or 0.0 for row in rows)
    for row in rows:
        row.acceptance = accepted_share(tokens[row.depth], row.depth) if row.drafted else None
    return rows


def _speed(
    rounds: Sequence[RawRound], estimated_plain: float | None, latest: Timings | None
) -> Speed:
    # A plain round can be compared only with batches of its own size.
    size = (rounds[-1].batch - 1).bit_length() if rounds else 0
    rounds = [round for round in rounds if (round.batch - 1).bit_length() == size]
    plain_rounds = [round for round in rounds if round.depth == 0]
    measured = len(plain_rounds) >= PLAIN_ROUNDS_TO_MEASURE or (
        bool(rounds) and len(plain_rounds) == len(rounds)
    )
    decode = _tokens_per_second(rounds)
    plain = _tokens_per_second(plain_rounds) if measured else estimated_plain
    # No round is cheaper than a plain step, so any gain beyond its tokens is a change of load.
    explained = fmean(round.accepted + 1 for round in rounds) if rounds else 1.0
    if decode and plain and plain < decode / explained:
        plain, measured = decode / explained, False
    return Speed(
        decode_tokens_per_second=decode,
        plain_tokens_per_second=plain,
        plain_is_estimate=not measured,
        speedup=decode / plain if decode and plain else None,
        prefill_tokens_per_second=(latest.prefill_tokens_per_second or None) if latest else None,
        time_to_first_token_seconds=latest.time_to_first_token_seconds if latest else None,
    )


def _tokens_per_second(rounds: Sequence[RawRound]) -> float | None:
    seconds = sum(round.seconds for round in rounds)
    return sum(round.accepted + 1 for round in rounds) / seconds if seconds else None

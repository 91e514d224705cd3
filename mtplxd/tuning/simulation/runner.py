"""A runner that computes nothing. It knows each reply beforehand, and moves a clock."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import exp, log, sqrt
from random import Random
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from mtplxd.controller.cutoff import margin_for
from mtplxd.engine.batch import RunnerOutput, ScheduledBatch, ScheduledRequest
from mtplxd.engine.kv.cache_pool import CachePool
from mtplxd.engine.request import Request, Token
from mtplxd.engine.runner.verify import accept
from mtplxd.models.caches.layers import LayerCaches
from mtplxd.models.protocols import Footprint
from mtplxd.schema.model import MAX_ROUND_TOKENS
from mtplxd.tuning.simulation.machines import Machine, Workload

# The noise of recorded steps, in log seconds: a part that is new in each, and one that lingers.
_FRESH_NOISE, _LINGERING_NOISE, _LINGERING_STEPS = 0.14, 0.11, 30
_STALL_CHANCE, _STALL, _FIRST_USE = 0.005, 5.0, 10.0
_SYNC_MS = 0.1  # for each draft whose margin the host waits for
_REPEAT_CHANCE = 0.05  # at each token
_MARGIN_SHARE = 0.6  # of the spread of a draft's chance that its margin shows


class Text:
    """A prompt with its reply, and how hard each token is to draft."""

    def __init__(self, workload: Workload, number: int, reply_tokens: int, seed: int) -> None:
        random = Random(f"{seed} {workload.name} {number}")
        length = workload.prompt_tokens + reply_tokens + MAX_ROUND_TOKENS
        self.token_ids: list[int] = []
        while len(self.token_ids) < length:
            self.token_ids.append(random.randrange(1, 50_000))
            if random.random() < _REPEAT_CHANCE:
                start = random.randrange(len(self.token_ids))
                stop = start + 2 + int(random.expovariate(1 / workload.repeat_tokens))
                self.token_ids += self.token_ids[start:stop]
        self._chances = workload.acceptance[number % len(workload.acceptance)]
        self._draws = [(random.random(), random.random()) for _ in range(length)]

    def draft(self, position: int, index: int) -> tuple[int, float]:
        """A round's draft for a position, and the log odds that it is right."""
        mean = min(max(self._chances[min(index, len(self._chances) - 1)], 1e-6), 1 - 1e-6)
        ease, luck = self._draws[position]
        chance = mean + _MARGIN_SHARE * (ease ** (1 / mean - 1) - mean)
        return self.token_ids[position] * (luck < chance), log(chance / (1 - chance))


@dataclass
class _Timeline:
    """The host's time, and the times at which the device ends the steps in flight."""

    ends: deque[float]
    now: float = 0.0

    def start(self, host: float, device: float) -> None:
        self.now += host
        self.ends.append(max([self.now, *self.ends]) + device)

    def finish(self) -> None:
        self.now = max(self.now, self.ends.popleft())


class SimulatedRunner(CachePool):
    """A `Runner` and its empty caches. `seen` has noise, and `true` is the same without."""

    images = None

    def __init__(self, machine: Machine, texts: dict[str, Text], seed: int) -> None:
        self.model = _model(machine)
        super().__init__(self.model)
        self.caches, self.seen, self.true = self, _Timeline(deque()), _Timeline(deque())
        self._machine, self._by_id, self._random = machine, texts, Random(seed)
        self._texts: dict[int, Text] = {}
        self._unread: dict[int, int] = {}  # the tokens of each sequence that the drafter lacks
        self._outputs: deque[list[RunnerOutput]] = deque()
        self._lingering, self._used = 0.0, set[int]()
        self._pass_ms = cache(self._on_the_line)

    def open(self, sequence: int, request: Request) -> None:
        self._texts[sequence], self._unread[sequence] = self._by_id.pop(request.id), 0

    def start(self, batch: ScheduledBatch) -> None:
        machine, outputs = self._machine, [self._round(each) for each in batch.requests]
        pairs = list(zip(batch.requests, outputs, strict=True))
        # A prompt counts as one row, since its cost would only blur the comparison.
        rows = sum(1 + out.num_verified for out in outputs)
        ms = self._pass_ms(rows) + _SYNC_MS * sum(len(out.margins) for out in outputs)
        if made := [1 if machine.in_blocks else len(o.drafts) for r, o in pairs if r.depth]:
            ms += machine.draft * max(made) + machine.draft_row * (sum(made) - max(made))
        for each, out in pairs:
            if each.depth:
                unread = self._unread[each.sequence]
                ms += machine.wake * (unread >= 8) + machine.catch_up * max(0, unread - 3)
                self._unread[each.sequence] = -out.num_accepted
        self._outputs.append(outputs)
        self._spend(machine.host, ms, rows)

    def finish(self) -> list[RunnerOutput]:
        self.seen.finish()
        self.true.finish()
        return self._outputs.popleft()

    def commit(self, sequence: int, num_rows: int, output_ids: Sequence[int]) -> None:
        cast(LayerCaches, self[sequence].target).offset += num_rows
        self._unread[sequence] += num_rows

    def backlog(self, sequence: int) -> int:
        return self._unread.get(sequence, 0) if self._machine.catch_up else 0

    def catch_up(self, sequence: int, tokens: int) -> None:
        self._unread[sequence] -= tokens
        self._spend(0.0, tokens * self._machine.catch_up, 0)
        self.seen.finish()
        self.true.finish()

    def close(self, sequence: int) -> None:
        del self._texts[sequence], self._unread[sequence]

    def _round(self, request: ScheduledRequest) -> RunnerOutput:
        text = self._texts[request.sequence]
        first = request.position + (len(request.token_ids) or 1)
        drafts, margins = list(request.ngram_drafts), list[float]()
        for index in range(request.depth):
            token, log_odds = text.draft(first + index, index)
            drafts.append(token)
            if request.cutoff:
                margins.append(margin_for(log_odds))
                if not request.cutoff.goes_on(margins):
                    break
        sampled = list(map(Token, text.token_ids[first : first + len(drafts) + request.samples]))
        return RunnerOutput(sampled, drafts, len(drafts), accept(drafts, sampled), margins)

    def _spend(self, host_ms: float, device_ms: float, rows: int) -> None:
        random, kept = self._random, exp(-1 / _LINGERING_STEPS)
        new = random.gauss(0, _LINGERING_NOISE * sqrt(1 - kept**2))
        self._lingering = kept * self._lingering + new
        factor = exp(self._lingering + random.gauss(0, _FRESH_NOISE))
        factor *= _STALL if random.random() < _STALL_CHANCE else 1
        factor *= 1 if rows in self._used or rows > MAX_ROUND_TOKENS else _FIRST_USE
        self._used.add(rows)
        self.seen.start(factor * host_ms / 1000, factor * device_ms / 1000)
        self.true.start(host_ms / 1000, device_ms / 1000)

    def _on_the_line(self, rows: int) -> float:
        counts, costs = zip(*self._machine.rows.items(), strict=True)
        slope = max(0.0, costs[-1] - costs[0]) / (counts[-1] - counts[0])
        return float(np.interp(rows, counts, costs) + slope * max(0, rows - counts[-1]))


def _model(machine: Machine) -> Any:
    """As much of a `LoadedModel` as a scheduler asks for."""
    return SimpleNamespace(
        backend=SimpleNamespace(native=machine.has_margins, least_chunk=512, most_chunk=2048),
        target=SimpleNamespace(new_cache=lambda: LayerCaches([])),
        drafter=None,
        eos_tokens=frozenset(),
        footprint=Footprint(),
        cache_bytes=lambda tokens: 0,
    )

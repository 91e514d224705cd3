"""Runs steps on MLX: draft, verify in one pass, pick, and repair the caches.

This is the one decode loop. Plain decoding is a segment with no drafts, a prefill chunk is one
with many tokens, and a lone request is a batch of one.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx

from mtplxd.engine.drafting import Drafts
from mtplxd.engine.logprobs import score
from mtplxd.engine.messages import Request, Token
from mtplxd.engine.picking import Picks, Rows
from mtplxd.engine.sampling import Sampler
from mtplxd.engine.states import States
from mtplxd.engine.step import Result, Step
from mtplxd.models.protocols import LoadedModel, Span
from mtplxd.models.rows import take, to_ints


@dataclass
class _Pass:
    """A step that has been queued on the device. Each list has an entry for each segment."""

    step: Step
    drafts: Drafts
    tokens: mx.array
    hidden: mx.array
    rows: list[range]
    picks: Picks
    scores: dict[int, list[Token]]


class Runner:
    def __init__(self, model: LoadedModel) -> None:
        self.states = States(model)
        self._model = model
        self._samplers: dict[int, Sampler] = {}
        self._queued: deque[_Pass] = deque()
        # Each sequence's rows in the step that finished last, until it is told how many to keep.
        self._unsettled: dict[int, tuple[list[int], mx.array, range, bool]] = {}

    def open(self, sequence: int, request: Request) -> None:
        """Begin a sequence. Its state, under the same number, comes and goes by itself."""
        self._samplers[sequence] = Sampler(request, compiled=self._model.backend.on_gpu)

    def close(self, sequence: int) -> None:
        self._samplers.pop(sequence, None)
        self._unsettled.pop(sequence, None)

    def start(self, step: Step) -> None:
        """Queue a step. Only a grammar, a cutoff or a prompt's scores make the host wait here."""
        model, segments = self._model, step.segments
        states = [self.states[segment.sequence] for segment in segments]
        samplers = [self._samplers[segment.sequence] for segment in segments]

        drafts = Drafts(step, model, states, samplers)
        ahead = segments[0].token_ids is None
        tokens = self._queued[-1].picks.ids if ahead else drafts.packed()
        counts = [
            len(each.token_ids or [0]) + n
            for each, n in zip(segments, drafts.verified, strict=True)
        ]
        rows = [range(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True)]

        spans = zip(states, counts, drafts.verified, strict=True)
        hidden = model.trunk.forward(tokens, [Span(s.cache, n, bool(v)) for s, n, v in spans])

        wanted = [
            Rows(sampler, own[-1 - verified :], pending=1 if ahead else verified)
            for segment, sampler, own, verified in zip(
                segments, samplers, rows, drafts.verified, strict=True
            )
            if segment.picks
        ]
        picks = Picks(model, tokens, hidden, wanted)
        # MLX holds an evaluation's outputs until it ends. If a decoding trunk's cache were one, a
        # step queued behind this one could not write in place, and would copy the keys and values.
        mx.async_eval(
            picks.arrays(),
            [state.drafter.arrays() for state in states if state.drafter],
            [
                state.cache.arrays()
                for state, each in zip(states, segments, strict=True)
                if not each.picks
            ],
        )
        scores = {
            index: score(
                model, take(hidden, rows[index]), segment.scored, samplers[index].top_logprobs
            )
            for index, segment in enumerate(segments)
            if segment.scored
        }
        self._queued.append(_Pass(step, drafts, tokens, hidden, rows, picks, scores))

    def finish(self) -> list[Result]:
        """Wait for the oldest step. This is its one host sync."""
        current = self._queued.popleft()
        segments, drafts = current.step.segments, current.drafts
        if current.picks.arrays():
            mx.eval(current.tokens, current.picks.arrays())
        else:
            mx.synchronize()
        token_ids, picked, results = to_ints(current.tokens), iter(current.picks.read()), []
        for index, (segment, rows) in enumerate(zip(segments, current.rows, strict=True)):
            own, verified = token_ids[rows.start : rows.stop], drafts.verified[index]
            self._unsettled[segment.sequence] = own, current.hidden, rows, bool(verified)
            picks, error = next(picked) if segment.picks else ((), None)
            made, margins = drafts.on_host.get(index) or (own[len(own) - verified :], ())
            scores = current.scores.get(index, ())
            results.append(Result(picks, made, verified, margins, scores, error))
        return results

    def keep(self, sequence: int, rows: int, written: Sequence[int]) -> None:
        """Keep a sequence's first rows of the finished step, and drop those of rejected drafts."""
        token_ids, hidden, place, reversible = self._unsettled.pop(sequence)
        state = self.states[sequence]
        if reversible:
            state.cache.rollback(len(token_ids) - rows)
        if state.drafter:
            own = take(hidden, place[:rows])
            # Contiguous, so that a few rows do not keep another sequence's chunk alive.
            own = mx.contiguous(own) if len(hidden) > len(place) else own
            state.drafter.observe(token_ids[:rows], own)
        self._samplers[sequence].commit(written)

    def abandon(self) -> None:
        """Forget the steps in flight, after a failure. Their sequences' states are unusable."""
        self._queued.clear()
        self._unsettled.clear()
        with suppress(Exception):  # more of the same failure
            mx.synchronize()

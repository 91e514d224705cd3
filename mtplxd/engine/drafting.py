"""The drafts of one step. The drafter makes one for every sequence in each of its passes."""

from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from mtplxd.controller import margin_for
from mtplxd.engine.sampling import Sampler
from mtplxd.engine.states import State
from mtplxd.engine.step import Step
from mtplxd.models.protocols import LoadedModel
from mtplxd.models.rows import join, split, take, to_ints


class Drafts:
    """Drafts stay on the device, unless a cutoff has to see them. Indices are those of segments."""

    def __init__(
        self, step: Step, model: LoadedModel, states: Sequence[State], samplers: Sequence[Sampler]
    ) -> None:
        self.verified = [len(segment.copied) for segment in step.segments]
        self.on_host: dict[int, tuple[list[int], list[float]]] = {}  # with their margins
        self._step, self._samplers = step, samplers
        self._sample = model.backend.operations.sample
        self._going = [index for index, segment in enumerate(step.segments) if segment.depth]
        self._watched = any(step.segments[index].cutoff for index in self._going)
        # Each pass's drafts, and for each segment the places of its own among all of those.
        self._passes: list[mx.array] = []
        self._places: dict[int, list[int]] = {index: [] for index in self._going}
        if self._going:
            assert model.drafter
            own = [states[index] for index in self._going]
            last_tokens = [(step.segments[index].token_ids or ())[-1] for index in self._going]
            drafters, caches = [each.drafter for each in own], [each.cache for each in own]
            model.drafter.draft(drafters, last_tokens, caches, self._choose)

    def packed(self) -> mx.array:
        """The trunk's input: each segment's tokens, then its drafts that are to be verified."""
        known: list[int] = []
        order: list[int] = []
        drafted = sum(map(len, self._passes))
        for index, segment in enumerate(self._step.segments):
            verified, start = self.verified[index], len(known)
            known += [*(segment.token_ids or ()), *segment.copied]
            known += self.on_host[index][0][:verified] if index in self.on_host else ()
            order += range(drafted + start, drafted + len(known))
            order += self._places.get(index, ())
        tokens = mx.array(known, mx.int32)
        if self.on_host or not self._passes:
            return tokens
        tokens = mx.concatenate([*self._passes, tokens])[mx.array(order)]
        mx.async_eval(tokens)  # The drafter runs while the trunk's graph is built.
        return tokens

    def _choose(
        self, logits: mx.array, confidence: mx.array | None = None
    ) -> tuple[list[int], mx.array]:
        going, made, segments = self._going, len(self._passes), self._step.segments
        samplers = [self._samplers[index] for index in going]
        if any(sampler.penalties for sampler in samplers):
            parts = zip(going, split(logits, [1] * len(going)), strict=True)
            logits = join([self._penalized(index, row) for index, row in parts])
        draws = [sampler.draw(made, self._step.draft_top_p) for sampler in samplers]
        tokens, margins = self._sample(logits, draws)
        for place, index in enumerate(going, sum(map(len, self._passes))):
            self._places[index].append(place)
            self.verified[index] = made + 1
        self._passes.append(tokens)

        stopped = set()
        if self._watched and margins is not None:
            stopped = self._judge(tokens, margins, confidence)
        more = [n for n, i in enumerate(going) if segments[i].depth > made + 1 and i not in stopped]
        self._going = [going[place] for place in more]
        return more, take(tokens, more) if more else tokens

    def _judge(self, tokens: mx.array, margins: mx.array, confidence: mx.array | None) -> set[int]:
        """Bring a pass's drafts to the host. Returns the segments that are to draft no more."""
        mx.eval(tokens, margins, confidence)
        if confidence is None:
            leads = cast(list[float], margins.tolist())
        else:
            leads = [margin_for(odds) for odds in cast(list[float], confidence.tolist())]
        stopped = set()
        for index, token, margin in zip(self._going, to_ints(tokens), leads, strict=True):
            drafts, own_margins = self.on_host.setdefault(index, ([], []))
            drafts.append(token)
            own_margins.append(margin)
            if cutoff := self._step.segments[index].cutoff:
                self.verified[index], goes_on = cutoff.judge(own_margins)
                if not goes_on:
                    stopped.add(index)
        return stopped

    def _penalized(self, index: int, logits: mx.array) -> mx.array:
        penalties, places = self._samplers[index].penalties, self._places[index]
        if not penalties:
            return logits
        return penalties.apply(logits, take(join(self._passes), places) if places else None)

"""The drafts of one step. Each pass of the drafter makes one draft for every sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import mlx.core as mx

from mtplxd.controller.cutoff import margin_for
from mtplxd.engine.batch import ScheduledBatch, ScheduledRequest
from mtplxd.engine.kv.cache_pool import SequenceCache
from mtplxd.engine.runner.sampling import Sampler
from mtplxd.models.protocols import LoadedModel
from mtplxd.models.rows import join, split, take, to_ints


@dataclass
class Drafts:
    """A step's drafts, by each request's index in the batch.

    Drafts stay on the device unless a cutoff has to see them.
    """

    num_verified: list[int]  # how many of each request's drafts go through the target
    passes: list[mx.array] = field(default_factory=list)  # the drafts of each of the drafter's
    places: dict[int, list[int]] = field(default_factory=dict)  # a request's, in all the passes
    on_host: dict[int, tuple[list[int], list[float]]] = field(default_factory=dict)  # and margins

    def pack(self, requests: Sequence[ScheduledRequest]) -> mx.array:
        """The target's input: each request's tokens, then its drafts that are to be verified."""
        known: list[int] = []
        order: list[int] = []
        drafted = sum(map(len, self.passes))
        for index, request in enumerate(requests):
            start = len(known)
            known += [*request.token_ids, *request.ngram_drafts]
            if index in self.on_host:
                known += self.on_host[index][0][: self.num_verified[index]]
            order += range(drafted + start, drafted + len(known))
            order += self.places.get(index, ())
        tokens = mx.array(known, mx.int32)
        if self.on_host or not self.passes:
            return tokens
        tokens = mx.concatenate([*self.passes, tokens])[mx.array(order)]
        mx.async_eval(tokens)  # The drafter runs while the target's graph is built.
        return tokens


def draft(
    model: LoadedModel,
    batch: ScheduledBatch,
    caches: Sequence[SequenceCache],
    samplers: Sequence[Sampler],
) -> Drafts:
    """Sample each request's drafts from the drafter, with the noise that the target will use."""
    requests = batch.requests
    drafts = Drafts([len(request.ngram_drafts) for request in requests])
    active = [index for index, request in enumerate(requests) if request.depth]
    if not active:
        return drafts
    assert model.drafter
    has_cutoff = any(requests[index].cutoff for index in active)
    passes = model.drafter.draft(
        [caches[index].drafter for index in active],
        [requests[index].token_ids[-1] for index in active],
        [caches[index].target for index in active],
    )
    logits, confidence = next(passes)
    while True:
        depth = len(drafts.passes) + 1
        rows = [samplers[index].row(depth - 1, batch.draft_top_p) for index in active]
        logits = _penalize(logits, drafts, active, samplers)
        tokens, margins = model.backend.operations.sample(logits, rows)
        for place, index in enumerate(active, sum(map(len, drafts.passes))):
            drafts.places.setdefault(index, []).append(place)
            drafts.num_verified[index] = depth
        drafts.passes.append(tokens)

        stopped = set[int]()
        if has_cutoff and margins is not None:
            stopped = _apply_cutoffs(drafts, requests, active, margins, confidence)
        kept = [n for n, i in enumerate(active) if requests[i].depth > depth and i not in stopped]
        if not kept:
            return drafts
        active = [active[place] for place in kept]
        logits, confidence = passes.send((kept, take(tokens, kept)))


def _penalize(
    logits: mx.array, drafts: Drafts, active: list[int], samplers: Sequence[Sampler]
) -> mx.array:
    """Apply each request's penalties, which count its earlier drafts too."""
    if not any(samplers[index].penalties for index in active):
        return logits
    rows = split(logits, [1] * len(active))
    for place, index in enumerate(active):
        if penalties := samplers[index].penalties:
            earlier = take(join(drafts.passes), drafts.places[index]) if drafts.passes else None
            rows[place] = penalties.apply(rows[place], earlier)
    return join(rows)


def _apply_cutoffs(
    drafts: Drafts,
    requests: Sequence[ScheduledRequest],
    active: list[int],
    margins: mx.array,
    confidence: mx.array | None,
) -> set[int]:
    """Bring the last pass's drafts to the host. Returns the requests that are to draft no more."""
    tokens, stopped = drafts.passes[-1], set()
    mx.eval(tokens, margins, confidence)
    if confidence is None:
        leads = cast(list[float], margins.tolist())
    else:
        leads = [margin_for(odds) for odds in cast(list[float], confidence.tolist())]
    for index, token, margin in zip(active, to_ints(tokens), leads, strict=True):
        token_ids, own_margins = drafts.on_host.setdefault(index, ([], []))
        token_ids.append(token)
        own_margins.append(margin)
        if cutoff := requests[index].cutoff:
            drafts.num_verified[index], goes_on = cutoff.judge(own_margins)
            if not goes_on:
                stopped.add(index)
    return stopped

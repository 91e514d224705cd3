"""The drafts of one step. Each pass of the drafter makes one draft for every sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import mlx.core as mx

from mtplxd.controller.cutoff import margin_for
from mtplxd.engine.batch import ScheduledBatch, ScheduledRequest
from mtplxd.engine.kv.cache_pool import SequenceCache
from mtplxd.engine.runner.sampling import Sampler
from mtplxd.models.protocols import LoadedModel
from mtplxd.models.rows import join, split, take, to_ints
from mtplxd.schema.model import MAX_DRAFTS


@dataclass
class Drafts:
    """A step's drafts, by each request's index in the batch.

    Drafts stay on the device unless a cutoff or a tokenizer has to see them.
    """

    num_verified: list[int]  # how many of each request's drafts go through the target
    passes: list[mx.array] = field(default_factory=list)  # the drafts of each of the drafter's
    places: dict[int, list[int]] = field(default_factory=dict)  # a request's, in all the passes
    on_host: dict[int, tuple[list[int], list[float]]] = field(default_factory=dict)  # and margins

    def count(self, index: int) -> int:
        """The number of drafts that a request has so far."""
        return len(self.on_host[index][0]) if index in self.on_host else len(self.passes)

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
        return mx.concatenate([*self.passes, tokens])[mx.array(order)]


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
    retokenize = model.drafter.retokenize
    on_host = retokenize is not None or any(requests[index].cutoff for index in active)
    sampled = {index: (list[int](), list[float]()) for index in active}
    passes = model.drafter.draft(
        [caches[index].drafter for index in active],
        [requests[index].token_ids[-1] for index in active],
        [caches[index].target for index in active],
    )
    logits, confidence = next(passes)
    while True:
        rows = [samplers[index].row(drafts.count(index), batch.draft_top_p) for index in active]
        logits = _penalize(logits, drafts, active, samplers)
        tokens, margins = model.backend.operations.sample(logits, rows)
        for place, index in enumerate(active, sum(map(len, drafts.passes))):
            drafts.places.setdefault(index, []).append(place)
        drafts.passes.append(tokens)
        mx.async_eval(tokens)  # The device runs this pass while the next graph is built.

        if on_host:
            kept = []
            for place, (index, token, margin) in enumerate(
                zip(active, *_to_host(tokens, margins, confidence), strict=True)
            ):
                sampled[index][0].append(token)
                sampled[index][1].append(margin)
                so_far = retokenize(*sampled[index]) if retokenize else sampled[index]
                if _judge(drafts, index, requests[index], *so_far):
                    kept.append(place)
        else:
            for index in active:
                drafts.num_verified[index] = len(drafts.passes)
            kept = [n for n, i in enumerate(active) if requests[i].depth > len(drafts.passes)]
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


def _to_host(
    tokens: mx.array, margins: mx.array | None, confidence: mx.array | None
) -> tuple[list[int], list[float]]:
    """One pass's drafts and their margins, which are 0 on a back end that gives none."""
    mx.eval(tokens, margins, confidence)
    if confidence is not None:
        return to_ints(tokens), list(map(margin_for, cast(list[float], confidence.tolist())))
    return to_ints(tokens), [0.0] * len(tokens) if margins is None else cast(Any, margins.tolist())


def _judge(
    drafts: Drafts,
    index: int,
    request: ScheduledRequest,
    token_ids: list[int],
    margins: list[float],
) -> bool:
    """Note a request's drafts so far. Returns whether to draft more."""
    token_ids, margins = token_ids[: request.depth], margins[: request.depth]
    goes_on = request.cutoff.goes_on(margins) if request.cutoff else len(token_ids) < request.depth
    drafts.on_host[index] = token_ids, margins if any(margins) else []
    drafts.num_verified[index] = len(token_ids)
    # In another vocabulary, a draft may take several passes.
    return goes_on and len(drafts.passes) < min(2 * request.depth, MAX_DRAFTS)

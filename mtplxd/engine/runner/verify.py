"""The target's pass over a step's rows, its own token after each, and which drafts those accept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mtplxd.engine.batch import ScheduledBatch
from mtplxd.engine.kv.cache_pool import SequenceCache
from mtplxd.engine.request import Token
from mtplxd.engine.runner.logprobs import LogProbs, prompt_logprobs, token_logprobs
from mtplxd.engine.runner.sampling import Sampler
from mtplxd.errors import RequestError
from mtplxd.models.protocols import ForwardBatch, LoadedModel, Span
from mtplxd.models.rows import join, split, take, to_ints

# A request's sampled tokens, or the failure of its own grammar or penalties.
Samples = dict[int, tuple[Sequence[Token], Exception | None]]

_IDLE_DRAFTER_STEPS = 16  # In plain steps, a drafter's state is evaluated only this often.


@dataclass
class _Sampling:
    """The rows of the pass after which one request samples."""

    sampler: Sampler
    rows: range
    num_pending: int  # the last tokens among those rows that the sampler has not committed
    num_usable: int  # fewer than the rows if a grammar forbids a draft
    logprobs: LogProbs | None = None
    error: Exception | None = None


@dataclass
class _Sampled:
    """The tokens sampled in one pass, still on the device."""

    ids: mx.array
    requests: dict[int, _Sampling] = field(default_factory=dict)

    def arrays(self) -> list[mx.array]:
        return [self.ids, *(a for each in self.requests.values() for a in each.logprobs or ())]


class Verification(NamedTuple):
    """A pass of the target that is queued on the device. Keys are indices in the batch."""

    tokens: mx.array
    hidden: mx.array
    rows: list[range]  # of each request
    sampled: _Sampled
    logprobs: dict[int, list[Token]]  # of prompts

    def wait(self) -> tuple[list[int], Samples]:
        """The pass's input tokens, and what each request sampled."""
        mx.eval(self.tokens, self.sampled.arrays()) if self.sampled.requests else mx.synchronize()
        ids, samples = to_ints(self.sampled.ids), Samples()
        for index, each in self.sampled.requests.items():
            own, ids = ids[: len(each.rows)], ids[len(each.rows) :]
            tokens = each.logprobs.tokens() if each.logprobs else list(map(Token, own))
            samples[index] = tokens[: each.num_usable], each.error
        return to_ints(self.tokens), samples


def verify(
    model: LoadedModel,
    batch: ScheduledBatch,
    tokens: mx.array,
    num_drafts: Sequence[int],
    caches: Sequence[SequenceCache],
    samplers: Sequence[Sampler],
    splice_images: Callable[[ForwardBatch], ForwardBatch] | None = None,
) -> Verification:
    """Run the target over all requests' `tokens` in one pass, and sample after each draft."""
    spans, rows, positions, sampling = [], [], list[int](), {}
    for index, (request, drafts) in enumerate(zip(batch.requests, num_drafts, strict=True)):
        count = 1 if batch.overlapped else len(request.token_ids) + drafts
        spans.append(Span(caches[index].target, count, reversible=drafts > 0))
        rows.append(range(len(positions), len(positions) + count))
        positions += range(request.position, request.position + count)
        if request.samples:
            pending = 1 if batch.overlapped else drafts
            sampling[index] = _Sampling(
                samplers[index], rows[-1][-1 - drafts :], pending, drafts + 1
            )

    eager = model.backend.on_gpu and not batch.overlapped and len(sampling) == len(spans)
    is_read = any(each.samples or each.scored_ids for each in batch.requests)
    is_read |= any(cache.drafter and not cache.drafter.can_catch_up for cache in caches)
    inputs = ForwardBatch(spans, positions, tokens, eager=eager, fills_only=not is_read)
    hidden = model.target.forward(splice_images(inputs) if splice_images else inputs)
    sampled = _sample(model, tokens, hidden, sampling)
    # MLX holds an evaluation's outputs until it ends. If a decoding target's cache were one, a
    # step queued behind this one could not write in place, and would copy the keys and values.
    mx.async_eval(
        sampled.arrays(),
        [
            cache.drafter.arrays()
            for cache, request in zip(caches, batch.requests, strict=True)
            if cache.drafter and not (batch.overlapped and request.position % _IDLE_DRAFTER_STEPS)
        ],
        [cache.target.arrays() for index, cache in enumerate(caches) if index not in sampling],
    )
    logprobs = {
        index: prompt_logprobs(
            model, take(hidden, rows[index]), request.scored_ids, samplers[index].top_logprobs
        )
        for index, request in enumerate(batch.requests)
        if request.scored_ids
    }
    return Verification(tokens, hidden, rows, sampled, logprobs)


def accept(drafts: Sequence[int], sampled: Sequence[Token]) -> int:
    """The number of leading drafts that the target sampled too. Only its own tokens are sent."""
    for count, (draft, token) in enumerate(zip(drafts, sampled, strict=False)):
        if draft != token.id:
            return count
    return min(len(drafts), len(sampled))


def _sample(
    model: LoadedModel, tokens: mx.array, hidden: mx.array, requests: dict[int, _Sampling]
) -> _Sampled:
    wanted = list(requests.values())
    if not wanted:
        return _Sampled(mx.array([], mx.int32))
    counts = [len(each.rows) for each in wanted]
    logits = model.target.logits(take(hidden, [row for each in wanted for row in each.rows]))
    allowed = logits
    if any(each.sampler.grammar for each in wanted):
        mx.async_eval(logits)  # The target runs while the masks are computed.
    if any(each.sampler.grammar or each.sampler.penalties for each in wanted):
        parts = zip(wanted, split(logits, counts), strict=True)
        allowed = join([_constrain(each, part, tokens) for each, part in parts])
    rows = [
        each.sampler.row(each.num_pending - later)
        for each in wanted
        for later in reversed(range(len(each.rows)))
    ]
    ids, _ = model.backend.operations.sample(allowed, rows)

    first = 0
    for each, count in zip(wanted, counts, strict=True):
        if (top := each.sampler.top_logprobs) is not None:
            own = range(first, first + count)
            each.logprobs = token_logprobs(model, take(logits, own), take(ids, own), top)
        first += count
    return _Sampled(ids, requests)


def _constrain(request: _Sampling, logits: mx.array, tokens: mx.array) -> mx.array:
    """Apply one request's grammar and penalties. A failure is that request's alone."""
    sampler, count = request.sampler, request.num_pending
    pending = slice(request.rows.stop - count, request.rows.stop)
    try:
        if sampler.grammar:
            # The grammar must see the drafts, so this costs a second host sync.
            masks = sampler.grammar.masks(to_ints(tokens)[pending])
            # Rows past a forbidden draft have no mask, and could never be accepted.
            request.num_usable = rows = [*(mask.any() for mask in masks), False].index(False)
            if not rows:
                raise RequestError("the schema allows no token at this point; simplify it")
            masked = mx.where(mx.array(masks[:rows]), logits[:rows], -mx.inf)  # type: ignore[arg-type]
            logits = masked if rows == len(logits) else mx.concatenate([masked, logits[rows:]])
        if sampler.penalties:
            logits = sampler.penalties.apply(logits, tokens[pending] if count else None)
    except Exception as error:
        request.error = error
    return logits

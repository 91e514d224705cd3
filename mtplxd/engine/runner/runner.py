"""The one decode loop: draft, verify in one pass, accept, and roll the caches back.

Plain decoding is a round with no drafts, a prefill chunk is a request with many tokens, and a lone
request is a batch of one.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from mtplxd.engine.batch import RunnerOutput, ScheduledBatch, ScheduledRequest
from mtplxd.engine.kv.cache_pool import CachePool
from mtplxd.engine.request import Request, SamplingParams
from mtplxd.engine.runner.draft import Drafts, draft
from mtplxd.engine.runner.images import ImageEncoder
from mtplxd.engine.runner.sampling import Sampler
from mtplxd.engine.runner.verify import Verification, accept, verify
from mtplxd.models.protocols import LoadedModel
from mtplxd.models.rows import take


class _InFlight(NamedTuple):
    """A step that is queued on the device."""

    batch: ScheduledBatch
    drafts: Drafts
    verification: Verification


class _Uncommitted(NamedTuple):
    """One sequence's rows in the step that finished last."""

    token_ids: list[int]
    hidden: mx.array  # of the whole batch
    rows: range
    has_drafts: bool
    beside_prompt: bool


class Runner:
    """The half of the engine that owns the arrays. It decides nothing that a batch does not say."""

    def __init__(self, model: LoadedModel) -> None:
        self.caches = CachePool(model)
        self.images = ImageEncoder(model.vision, model.footprint) if model.vision else None
        self._model = model
        self._with_images: dict[int, Request] = {}
        self._samplers: dict[int, Sampler] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._uncommitted: dict[int, _Uncommitted] = {}

    def open(self, sequence: int, request: Request) -> None:
        """Begin a sequence. Its cache has the same number, and a life of its own in the pool."""
        self._samplers[sequence] = Sampler(request, compiled=self._model.backend.on_gpu)
        if request.images:
            self._with_images[sequence] = request

    def close(self, sequence: int) -> None:
        self._samplers.pop(sequence, None)
        self._with_images.pop(sequence, None)
        self._uncommitted.pop(sequence, None)

    def start(self, batch: ScheduledBatch) -> None:
        """Queue a step. Only a grammar, a cutoff or prompt log probabilities make the host wait."""
        caches = [self.caches[request.sequence] for request in batch.requests]
        samplers = [self._samplers[request.sequence] for request in batch.requests]
        drafts = draft(self._model, batch, caches, samplers)
        if batch.overlapped:
            tokens = self._in_flight[-1].verification.sampled.ids
        else:
            tokens = drafts.pack(batch.requests)
        splice = None
        if self.images and self._with_images:
            splice = partial(self.images.splice, batch.requests, self._with_images)
        verification = verify(
            self._model, batch, tokens, drafts.num_verified, caches, samplers, splice
        )
        self._in_flight.append(_InFlight(batch, drafts, verification))

    def finish(self) -> list[RunnerOutput]:
        """Wait for the oldest step in flight. This is a step's one host sync."""
        batch, drafts, verification = self._in_flight.popleft()
        token_ids, samples = verification.wait()
        outputs, has_prompt = [], any(len(each.token_ids) > 1 for each in batch.requests)
        for index, (request, rows) in enumerate(
            zip(batch.requests, verification.rows, strict=True)
        ):
            own, verified = token_ids[rows.start : rows.stop], drafts.num_verified[index]
            self._uncommitted[request.sequence] = _Uncommitted(
                own, verification.hidden, rows, verified > 0, has_prompt
            )
            sampled, error = samples.get(index, ((), None))
            drafted, margins = drafts.on_host.get(index) or (own[len(own) - verified :], ())
            accepted, logprobs = accept(drafted, sampled), verification.logprobs.get(index, ())
            outputs.append(
                RunnerOutput(sampled, drafted, verified, accepted, margins, logprobs, error)
            )
        return outputs

    def commit(self, sequence: int, num_rows: int, output_ids: Sequence[int]) -> None:
        """Keep a sequence's first rows of the finished step, and roll back the rejected drafts."""
        token_ids, hidden, rows, has_drafts, beside_prompt = self._uncommitted.pop(sequence)
        cache = self.caches[sequence]
        if has_drafts:
            cache.target.rollback(len(token_ids) - num_rows)
        if cache.drafter:
            own = take(hidden, rows[:num_rows])
            # Contiguous, so that a few rows do not keep another sequence's chunk alive.
            own = mx.contiguous(own) if beside_prompt and len(hidden) > len(rows) else own
            cache.drafter.observe(token_ids[:num_rows], own)
        self._samplers[sequence].commit(output_ids)

    def abandon(self) -> None:
        """Forget the steps in flight, after a failure. Their sequences' caches are unusable."""
        self._in_flight.clear()
        self._uncommitted.clear()
        with suppress(Exception):  # more of the same failure
            mx.synchronize()


def warm_up(model: LoadedModel) -> None:
    """Pay for first use, such as compiling kernels, with a prefill and a step or two."""
    runner, position, token_ids = Runner(model), 0, [0, 1]
    sampling = SamplingParams(temperature=1.0, top_p=0.9, top_k=20, seed=0)
    runner.open(0, Request("warm-up", token_ids, sampling=sampling))
    runner.caches.create(0)
    # Only a GPU has other kernels for one row, and elsewhere a step costs a reading of the weights.
    plain = (0, 0) if model.backend.on_gpu else (0,)
    for depth in (*plain, min(2, model.info.depths.maximum)):
        runner.start(ScheduledBatch([ScheduledRequest(0, position, token_ids, depth=depth)]))
        (output,) = runner.finish()
        rows, token_ids = len(token_ids), [output.sampled[0].id]
        runner.commit(0, rows, token_ids)
        position += rows

"""One greedy sequence on the real runner, a step at a time, with its logits kept for checking."""

from dataclasses import replace

import mlx.core as mx

from mtplxd.engine.batch import ScheduledBatch, ScheduledRequest
from mtplxd.engine.request import Request
from mtplxd.engine.runner.runner import Runner
from mtplxd.models.protocols import ForwardBatch, Span


def forward(model, tokens, cache, reversible=False):
    spans = [Span(cache, len(tokens), reversible)]
    return model.target.forward(ForwardBatch.appending(spans, mx.array(tokens)))


class _Recording:
    """A target or a drafter that notes the logits that the runner gets from it."""

    def __init__(self, inner):
        self._inner, self.seen = inner, []

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def logits(self, hidden):
        self.seen = [self._inner.logits(hidden)]
        return self.seen[0]

    def draft(self, *arguments):
        passes, self.seen, sent = self._inner.draft(*arguments), [], None
        while True:
            self.seen.append(passes.send(sent))
            sent = yield self.seen[-1]


class Driver:
    def __init__(self, model, prompt):
        self.model, self._round = model, None
        self._target, self._drafter = _Recording(model.target), _Recording(model.drafter)
        self._runner = Runner(
            replace(model, target=self._target, drafter=model.drafter and self._drafter)
        )
        self._runner.open(0, Request("driven", prompt))
        self._runner.caches.create(0)
        self.tokens = [self.prefill(prompt)]

    @property
    def cache(self):
        self._drop_round()
        return self._runner.caches[0].target

    @property
    def state(self):
        return self._runner.caches[0].drafter

    def go_on_from(self, other, length=None):
        """Take a copy of another's caches, as a hit in the prefix cache does."""
        pool = self._runner.caches
        pool._caches[1] = other._runner.caches[0]
        pool.fork(1, 0, other.cache.offset if length is None else length)
        pool.free(1)
        return self

    def prefill(self, tokens) -> int:
        """Returns the token sampled after these."""
        output = self._run(list(tokens))
        self._runner.commit(0, len(tokens), ())
        self.logits = self._target.seen[0]
        return output.sampled[0].id

    def step(self) -> int:
        self.tokens.append(self.prefill(self.tokens[-1:]))
        return self.tokens[-1]

    def draft(self, depth) -> tuple[list[int], mx.array]:
        """Run a drafted round. `verify` with its drafts commits it, and all else drops it."""
        self._round = self._run(self.tokens[-1:], depth=depth)
        logits, self.confidences = map(list, zip(*self._drafter.seen, strict=True))
        return list(self._round.drafts), mx.concatenate(logits)

    def verify(self, drafts) -> int:
        """Returns the number accepted, and leaves the logits of the rows that stay."""
        if not (self._round and list(self._round.drafts) == drafts):
            self._round = self._run(self.tokens[-1:], ngram_drafts=drafts)
        output, self._round = self._round, None
        new = [token.id for token in output.sampled[: output.num_accepted + 1]]
        self._runner.commit(0, len(new), new)
        self.tokens += new
        self.logits = self._target.seen[0][: len(new)]
        return output.num_accepted

    def _run(self, token_ids, **drafts):
        request = ScheduledRequest(0, self.cache.offset, token_ids, **drafts)
        self._runner.start(ScheduledBatch([request]))
        return self._runner.finish()[0]

    def _drop_round(self):
        if self._round:
            self._runner.caches[0].target.rollback(self._round.num_verified + 1)
            self._round = None


def assert_close(found, expected, tolerance=1e-3):
    """Equal within `tolerance`, with -inf in the same places."""
    assert found.shape == expected.shape
    error = mx.where(found == expected, 0, mx.abs(found - expected)).max().item()
    assert error <= tolerance, f"off by {error:.3g}"

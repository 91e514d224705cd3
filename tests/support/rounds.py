"""The bare steps of greedy decoding, to drive a trunk and head without the engine."""

import mlx.core as mx

from mtplxd.models.protocols import Span


def forward(model, tokens, cache, reversible=False):
    return model.trunk.forward(mx.array(tokens), [Span(cache, len(tokens), reversible)])


class Sequence:
    def __init__(self, model, prompt):
        self.model = model
        self.cache = model.trunk.new_cache()
        self.state = model.drafter.new_state() if model.drafter else None
        self.tokens = [self.read(prompt)]

    def read(self, tokens) -> int:
        """Read tokens for good, and return the pick after them."""
        hidden = forward(self.model, tokens, self.cache)
        if self.state:
            self.state.observe(list(tokens), hidden)
        self.logits = self.model.trunk.logits(hidden[-1:])
        return self.logits.argmax().item()

    def step(self) -> int:
        self.tokens.append(self.read(self.tokens[-1:]))
        return self.tokens[-1]

    def draft(self, depth) -> tuple[list[int], mx.array]:
        """The next call must be `read`, `step` or `verify`."""
        seen, self.confidences = [], []

        def choose(logits, confidence=None):
            seen.append(logits)
            self.confidences.append(confidence)
            return [0] * (len(seen) < depth), logits.argmax(axis=-1).astype(mx.int32)

        self.model.drafter.draft([self.state], self.tokens[-1:], [self.cache], choose)
        logits = mx.concatenate(seen)
        return logits.argmax(axis=-1).tolist(), logits

    def verify(self, drafts) -> int:
        """One round. Returns the number accepted, and leaves the logits of the rows that stay."""
        block = [self.tokens[-1], *drafts]
        hidden = forward(self.model, block, self.cache, reversible=True)
        logits = self.model.trunk.logits(hidden)
        picks = logits.argmax(axis=-1).tolist()
        accepted = next((i for i, draft in enumerate(drafts) if draft != picks[i]), len(drafts))
        self.cache.rollback(len(drafts) - accepted)
        if self.state:
            self.state.observe(block[: accepted + 1], hidden[: accepted + 1])
        self.tokens += picks[: accepted + 1]
        self.logits = logits[: accepted + 1]
        return accepted


def assert_close(found, expected, tolerance=1e-3):
    """Equal within `tolerance`, with -inf in the same places."""
    assert found.shape == expected.shape
    error = mx.where(found == expected, 0, mx.abs(found - expected)).max().item()
    assert error <= tolerance, f"off by {error:.3g}"

"""A model's own code, cut in two where the hidden states end and the logits begin."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.models.aux_hidden import AuxHiddenStates
from mtplxd.models.parts import ModelParts, intercept, module_at, projection


class Halves:
    """Either half calls the whole model, so whatever it does around its body still happens.

    The half that is never evaluated costs nothing.
    """

    def __init__(self, model: nn.Module, parts: ModelParts) -> None:
        self.model, self.parts = model, parts
        self.aux = AuxHiddenStates(getattr(model, "layers", []))
        self._project = projection(model, parts) if parts.has_plain_logits else None
        self._cut = _Cut()
        intercept(module_at(model, parts.body), self._cut)

    def hidden(self, tokens: mx.array, caches: Any) -> mx.array:
        """Tokens [B, L] to hidden states [B, L, H], with any auxiliary ones after them."""
        self.model(tokens, cache=caches)
        return self.aux.append_to(self._cut.seen.pop())

    def logits(self, hidden: mx.array) -> mx.array:
        if hidden.shape[-1] != self.parts.hidden_size:  # The auxiliary states follow.
            hidden = hidden[..., : self.parts.hidden_size]
        if self._project:
            return self._project(hidden).astype(mx.float32)
        self._cut.given = hidden[None]
        try:
            logits: mx.array = self.model(mx.zeros((1, len(hidden)), mx.int32), cache=None)
        finally:
            self._cut.given = None
        return logits.squeeze(0).astype(mx.float32)


class _Cut:
    """A stand-in for a model's body, which notes the hidden states or returns the given ones."""

    def __init__(self) -> None:
        self.given: mx.array | None = None
        self.seen: list[mx.array] = []

    def __call__(self, body: Callable[..., mx.array], *args: Any, **kwargs: Any) -> mx.array:
        if self.given is not None:
            return self.given
        self.seen = [body(*args, **kwargs)]
        return self.seen[0]

"""The fallback model: any other model of mlx-lm, run as it is, with a pass for each sequence."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mtplxd.errors import ModelError
from mtplxd.models.aux_hidden import AuxHiddenStates, is_chain, without_aux
from mtplxd.models.backend import Backend
from mtplxd.models.caches.mlx_lm import TRIAL_TOKENS, MlxLmCache, mlx_lm_cache_bytes
from mtplxd.models.parts import ModelParts, intercept, module_at
from mtplxd.models.protocols import ForwardBatch
from mtplxd.models.rows import join, split


class FallbackModel:
    """A `LanguageModel` that calls the whole model for the hidden states and for the logits.

    The half that is never evaluated costs nothing.
    """

    def __init__(
        self, model: nn.Module, parts: ModelParts, backend: Backend, cache_format: str
    ) -> None:
        self.cache_format = cache_format
        self._model, self._chunk = model, backend.most_chunk
        self._cut = _Cut()
        intercept(module_at(model, parts.body), self._cut)
        self._aux = AuxHiddenStates(getattr(model, "layers", []))
        self._sample = make_prompt_cache(model)
        self._width = self._trial(self._sample).shape[-1]

    def capture(self, layers: Sequence[int]) -> None:
        self._aux.choose([])
        if layers and not is_chain(
            self._aux.layers, lambda: self._trial(self.new_cache().layers)[None]
        ):
            raise ModelError(
                "it reads the model's inner states, and this model's layers do not pass on one "
                "residual stream"
            )
        self._aux.choose(layers)

    def new_cache(self) -> "MlxLmCache":
        return MlxLmCache(make_prompt_cache(self._model), self._hidden, self._sample)

    def forward(self, batch: ForwardBatch) -> mx.array:
        """mlx-lm's layers count positions themselves, and may compute a token again."""
        spans = batch.spans
        if batch.tokens is None or batch.embeddings is not None:
            raise ModelError("this model runs as mlx-lm wrote it, and takes only tokens")
        if list(batch.positions) != ForwardBatch.appending(spans).positions:
            raise ModelError(
                "this model runs as mlx-lm wrote it, and takes only positions in order"
            )
        parts = zip(spans, split(batch.tokens, [span.rows for span in spans]), strict=True)
        return join([span.cache.forward(own, reversible=span.reversible) for span, own in parts])

    def logits(self, hidden: mx.array) -> mx.array:
        self._cut.given = without_aux(hidden, self._width)[None]
        try:
            logits: mx.array = self._model(mx.zeros((1, len(hidden)), mx.int32), cache=None)
        finally:
            self._cut.given = None
        return logits.squeeze(0).astype(mx.float32)

    def cache_bytes(self, tokens: int) -> int:
        # mlx-lm grows every layer by a copy, and all in the same pass.
        return 2 * mlx_lm_cache_bytes(self._sample, tokens, self._chunk)

    def _hidden(self, tokens: mx.array, layers: list[Any]) -> mx.array:
        self._model(tokens[None], cache=layers)
        return self._aux.append_to(self._cut.seen.pop()).squeeze(0)

    def _trial(self, layers: list[Any]) -> mx.array:
        """Never evaluated: it only tells the shapes."""
        return self._hidden(mx.zeros((TRIAL_TOKENS,), mx.int32), layers)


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

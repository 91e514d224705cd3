"""The frozen model that a head learns from, run on whole batches."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.utils import dequantize_model

from mtplxd.checkpoints.checkpoint import Checkpoint
from mtplxd.checkpoints.config import text_config
from mtplxd.errors import ModelError
from mtplxd.loader.loading import read_weights
from mtplxd.models import mlx_lm_loader
from mtplxd.models.backend import current_backend
from mtplxd.models.caches.mlx_lm import mlx_lm_cache_bytes
from mtplxd.models.language_model import build_model
from mtplxd.models.parts import find_parts, module_at
from mtplxd.models.protocols import ForwardBatch, LanguageModel, Span


class Teacher:
    """The target, with the few things that training needs of it."""

    def __init__(self, target: Checkpoint, *, trust_remote_code: bool = False) -> None:
        self._model = model = mlx_lm_loader.open_model(target, trust_remote_code=trust_remote_code)
        self.tokenizer = mlx_lm_loader.open_tokenizer(target, trust_remote_code=trust_remote_code)
        parts, cache = find_parts(model), make_prompt_cache(model)
        is_recurrent = any(type(layer) not in (KVCache, RotatingKVCache) for layer in cache)
        has_experts = any("Switch" in type(module).__name__ for module in model.modules())
        if is_recurrent or has_experts or parts.embedding is None or parts.projection is None:
            raise ModelError(
                f"Cannot train a head for {target.name}: train-head needs a dense attention model, "
                "such as Llama or Qwen3. `mtplxd inspect` says whether this one has its own head."
            )

        backend = current_backend()
        self.dtype = mx.bfloat16 if backend.on_gpu else mx.float32
        # With native kernels the target is quantized as for serving: over twice float32's speed.
        _, nbytes = read_weights(target, model, backend.target_bits)
        model(mx.zeros((1, 2), mx.int32), cache=cache)
        self.cache_bytes_per_token = mlx_lm_cache_bytes(cache, KVCache.step) // KVCache.step
        self.cache_bytes_per_token *= self.dtype.size // parts.dtype.size or 1
        self._target: LanguageModel | None = None
        if backend.native:
            self._target = build_model(model, parts, backend)
        else:
            # Batches run faster on plain weights, which take up to eight times the memory.
            if 8 * nbytes < backend.capacity():
                dequantize_model(model)
            model.set_dtype(self.dtype)
            mx.eval(model.parameters())

        self.max_positions = int(text_config(target.config).get("max_position_embeddings") or 2048)
        self._body = module_at(model, parts.body)
        self.embed: Callable[[mx.array], mx.array] = module_at(model, parts.embedding)
        self._output = module_at(model, parts.projection)
        self._probe(target.name)

    def _probe(self, name: str) -> None:
        """Measure the model instead of reading a config whose keys differ by family."""
        tokens = mx.arange(8)[None]
        states = self.states(tokens)
        logits = (
            self._target.logits(states) if self._target else self._model(tokens).astype(mx.float32)
        )
        self.hidden_size, self.vocab_size = states.shape[-1], logits.shape[-1]
        self.state_size = float(states[:, 1:].astype(mx.float32).square().mean().sqrt())
        self._scale = 1.0
        plain = self.logits(states)
        # Some families scale their logits.
        self._scale = float((plain * logits).sum() / plain.square().sum())
        if not float((plain * self._scale - logits).square().sum() / logits.square().sum()) < 0.1:
            raise ModelError(
                f"Cannot train a head for {name}: its logits are not a projection of its last "
                "hidden state. Choose a model such as Llama or Qwen3."
            )

    def new_cache(self, rows: int, length: int) -> list[Any]:
        if self._target:
            return [self._target.new_cache() for _ in range(rows)]
        cache: list[Any] = make_prompt_cache(self._model)
        for layer in cache:
            layer.step = length  # allocate once
        return cache

    def states(self, tokens: mx.array, cache: list[Any] | None = None) -> mx.array:
        """Hidden states after the final norm: [B, L] -> [B, L, H]."""
        rows, length = tokens.shape
        if self._target:
            spans = [Span(each, length) for each in cache or self.new_cache(rows, length)]
            batch = ForwardBatch.appending(spans, tokens.flatten())
            return self._target.forward(batch).reshape(rows, length, -1)
        # All rows are at one position, so a GPU can attend for them in one call.
        states: mx.array = self._body(tokens, cache=cache)
        return states

    def logits(self, states: mx.array) -> mx.array:
        logits: mx.array = getattr(self._output, "as_linear", self._output)(states)
        return logits.astype(mx.float32) * self._scale

    def output_rows(self, vocabulary: mx.array) -> mx.array:
        """The matrix that turns a state into the logits of these tokens."""
        layer = self._output
        rows: mx.array = layer.weight[vocabulary]
        if "scales" in layer:
            biases = layer.biases[vocabulary] if layer.get("biases") is not None else None
            rows = mx.dequantize(
                rows, layer.scales[vocabulary], biases, layer.group_size, layer.bits, layer.mode
            )
        return rows.astype(mx.float32) * self._scale

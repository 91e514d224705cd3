"""The frozen model that a head learns from, run on whole batches."""

from typing import Any

import mlx.core as mx
import psutil
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.utils import dequantize_model

from mtplxd import cpu
from mtplxd.errors import ModelError
from mtplxd.models import stock, weights
from mtplxd.models.anatomy import dissect, part
from mtplxd.models.discovery import StoredTrunk


def on_gpu() -> bool:
    return mx.default_device().type == mx.DeviceType.gpu


def memory_bytes() -> int:
    """The memory of the device that trains."""
    info = mx.device_info()
    size = info.get("max_recommended_working_set_size") or info.get("total_memory")
    return int(size or psutil.virtual_memory().total)


class Teacher:
    def __init__(self, trunk: StoredTrunk, *, trust_remote_code: bool = False) -> None:
        self._model = model = stock.open_model(trunk, trust_remote_code=trust_remote_code)
        self.tokenizer = stock.open_tokenizer(trunk, trust_remote_code=trust_remote_code)
        refusal = ModelError(
            f"Cannot train a head for {trunk.name}: train-head needs a dense attention model, "
            "such as Llama or Qwen3. `mtplxd inspect` says whether this one has its own head."
        )
        if any(type(layer) not in (KVCache, RotatingKVCache) for layer in self.new_cache(1)):
            raise refusal
        if any("Switch" in type(module).__name__ for module in model.modules()):
            raise refusal
        anatomy = dissect(model)
        if anatomy.embedding is None or anatomy.projection is None:
            raise refusal

        self.dtype = mx.bfloat16 if on_gpu() else mx.float32
        if cpu.active():
            # As it will be served, which is also more than twice as fast as float32.
            with cpu.operations():
                weights.quantize(model, 8)
            cpu.accelerate(model)
        # Elsewhere batches run faster on plain weights, which take up to eight times the room.
        elif 8 * sum(p.nbytes for _, p in tree_flatten(model.parameters())) < memory_bytes():
            dequantize_model(model)
        model.set_dtype(self.dtype)
        mx.eval(model.parameters())

        config = trunk.config.get("text_config") or trunk.config
        self.max_positions = int(config.get("max_position_embeddings") or 2048)
        self._body, self._embedding = part(model, anatomy.body), part(model, anatomy.embedding)
        self._output = part(model, anatomy.projection)
        self._probe(trunk.name)

    def _probe(self, name: str) -> None:
        """Measure the model instead of reading a config whose keys differ by family."""
        tokens, cache = mx.arange(8)[None], self.new_cache(8)
        logits = self._model(tokens).astype(mx.float32)
        states = self.states(tokens, cache)
        self.hidden_size, self.vocab_size = states.shape[-1], logits.shape[-1]
        self.cache_bytes_per_token = sum(layer.nbytes for layer in cache) // 8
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

    def new_cache(self, length: int) -> list[Any]:
        cache: list[Any] = make_prompt_cache(self._model)
        for layer in cache:
            layer.step = length  # allocate once
        return cache

    def states(self, tokens: mx.array, cache: list[Any] | None = None) -> mx.array:
        """Hidden states after the final norm: [B, L] -> [B, L, H]."""
        with cpu.operations():
            states: mx.array = self._body(tokens, cache=cache)
        return states

    def embed(self, tokens: mx.array) -> mx.array:
        embeddings: mx.array = self._embedding(tokens)
        return embeddings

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

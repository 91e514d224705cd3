"""BERT and RoBERTa encoders, whose passes take several texts' rows end to end."""

import re
from collections.abc import Iterator, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mtplxd.checkpoints.checkpoint import Checkpoint
from mtplxd.checkpoints.config import AGAIN, Config
from mtplxd.checkpoints.pooling import first_position
from mtplxd.errors import ModelError
from mtplxd.models import weights
from mtplxd.models.backend import current_backend
from mtplxd.models.protocols import PoolingInput

# From the names that transformers saves. Any other tensor is for training.
_NAMES = {
    r"embeddings\.(word|position|token_type)_embeddings": r"\1s",
    r"embeddings\.LayerNorm": "norm",
    r"encoder\.layer\.(\d+)\.attention\.self\.(query|key|value)": r"layers.\1.\2",
    r"encoder\.layer\.(\d+)\.attention\.output\.dense": r"layers.\1.output",
    r"encoder\.layer\.(\d+)\.attention\.output\.LayerNorm": r"layers.\1.attention_norm",
    r"encoder\.layer\.(\d+)\.intermediate\.dense": r"layers.\1.up",
    r"encoder\.layer\.(\d+)\.output\.dense": r"layers.\1.down",
    r"encoder\.layer\.(\d+)\.output\.LayerNorm": r"layers.\1.mlp_norm",
}
_HEAD_NAMES = {r"(pooler|classifier)\.dense": "head.layers.0", r"classifier.*": "head.layers.2"}


class _Norm(nn.Module):
    """A layer norm on the back end's own operation."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.weight = self.bias = mx.zeros(config["hidden_size"])
        self._eps = float(config.get("layer_norm_eps", 1e-12))

    def __call__(self, x: mx.array) -> mx.array:
        return current_backend().operations.layer_norm(x, self.weight, self.bias, self._eps)


class _Layer(nn.Module):
    """Attention within each text, and an MLP. A norm follows each."""

    def __init__(self, config: Config, *, scores: bool) -> None:
        super().__init__()
        # GELU's tanh form is faster and hardly moves a vector, but would reorder close scores.
        is_exact = scores and config.get("hidden_act", "gelu") == "gelu"
        self._gelu = _exact_gelu if is_exact else current_backend().operations.gelu
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)
        self.attention_norm, self.mlp_norm = _Norm(config), _Norm(config)
        self._heads = int(config["num_attention_heads"])
        if self._heads < 1 or width % self._heads:
            raise ModelError("its heads do not divide its width")

    def __call__(self, x: mx.array, lengths: Sequence[int]) -> mx.array:
        operations, shape = current_backend().operations, (len(x), self._heads, -1)
        queries, keys, values = (f(x).reshape(shape) for f in (self.query, self.key, self.value))
        attended = operations.attention_within(queries, keys, values, lengths).reshape(x.shape)
        x = self.attention_norm(x + self.output(attended))
        return self.mlp_norm(x + self.down(self._gelu(self.up(x))))


class Encoder(nn.Module):
    """The embeddings, the layers, and for a reranker the head that scores a pair."""

    def __init__(self, config: Config, *, scores: bool) -> None:
        super().__init__()
        width, self._first = config["hidden_size"], first_position(config)
        self._types = config.get("type_vocab_size", 2)
        self.words = nn.Embedding(config["vocab_size"], width)
        self.positions = nn.Embedding(config.get("max_position_embeddings", 512), width)
        self.token_types = nn.Embedding(self._types, width)
        self.norm = _Norm(config)
        self.layers = [_Layer(config, scores=scores) for _ in range(config["num_hidden_layers"])]
        if scores:
            self.head = nn.Sequential(nn.Linear(width, width), mx.tanh, nn.Linear(width, 1))

    def quant_predicate(self, path: str, leaf: nn.Module) -> bool:
        """The rest is small, and its errors would reach every text."""
        return path.startswith(("layers", "words"))

    def states(self, inputs: Sequence[PoolingInput]) -> Iterator[mx.array]:
        """The rows [R, H] after each layer."""
        tokens, types = np.concatenate(inputs, axis=1)
        positions = np.concatenate([self._positions(each[0]) for each in inputs])
        x = self.words(mx.array(tokens)) + self.positions(mx.array(positions))
        x = self.norm(x + self.token_types(mx.array(np.minimum(types, self._types - 1))))
        lengths = [each.shape[1] for each in inputs]
        for layer in self.layers:
            yield (x := layer(x, lengths))

    def _positions(self, tokens: PoolingInput) -> PoolingInput:
        """RoBERTa does not count its padding token, even within a text."""
        counted = tokens != self._first - 1
        return np.array(np.cumsum(counted) * counted + self._first - 1, np.int32)


def _exact_gelu(x: mx.array) -> mx.array:
    return 0.5 * x * (1 + mx.erf(x * 0.5**0.5))


def open_encoder(stored: Checkpoint, *, scores: bool) -> Encoder:
    """An encoder with its weights still on disk."""
    names, own = _NAMES | (_HEAD_NAMES if scores else {}), {}
    for name, array in weights.read(stored.tensors).items():
        module, _, part = re.sub(r"^(bert|roberta)\.", "", name).rpartition(".")
        part = {"gamma": "weight", "beta": "bias"}.get(part, part)
        if pattern := next((each for each in names if re.fullmatch(each, module)), None):
            own[f"{re.sub(pattern, names[pattern], module)}.{part}"] = array
    try:
        weights.fill(encoder := Encoder(stored.config, scores=scores), own)
    except (ModelError, KeyError, TypeError, ValueError, ArithmeticError) as error:
        kind = stored.config["model_type"]
        raise ModelError(
            f"Cannot load {stored.name}: its config and weights do not make a {kind} model "
            f"({error}). {AGAIN}"
        ) from error
    return encoder

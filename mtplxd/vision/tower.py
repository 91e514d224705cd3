"""What the vision towers share: layers that are read on first use, and encoding in pieces."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from mtplxd import cpu
from mtplxd.checkpoints.checkpoint import Checkpoint, file_stamps
from mtplxd.checkpoints.config import AGAIN, text_config
from mtplxd.errors import ModelError
from mtplxd.models import weights
from mtplxd.models.adapters import text_model
from mtplxd.models.backend import Backend
from mtplxd.models.protocols import ForwardBatch, ImageRows, Vision
from mtplxd.models.rows import join, padded
from mtplxd.vision.processor import ImageProcessor, Patches

Places = NDArray[np.int64]

# A piece is a prefill chunk's worth of patches. Past this many, attention makes each dearer.
_USUAL_PATCHES = 4096
_COPIES = 12  # of each patch's state: queries, keys and values, joined and laid out, and pixels
_PIECE_COPIES = 48  # the same within a piece, through the MLP


class Tower(Vision, ABC):
    """A vision transformer, and its projection to the target's embeddings.

    An image's pieces depend on its size alone, and share no pass. So its rows have the same bits
    whatever else the engine does.
    """

    processor_class: ClassVar[type[ImageProcessor]]
    prefixes: ClassVar[tuple[str, ...]]  # of its tensors, after any `model.`

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, target: nn.Module, *, quantize: bool
    ) -> None:
        """`target` is mlx-lm's model, whose layers have been adapted."""
        self.processor = self.processor_class(checkpoint.folder, checkpoint.config)
        self.operations, self.target = backend.operations, target
        self._name, self._backend, self._quantize = checkpoint.name, backend, quantize
        self._tensors = {n: t for n, t in checkpoint.tensors.items() if self.own_name(n)}
        self._files = {tensor.file for tensor in self._tensors.values()}
        self._stamps = file_stamps(self._files)
        self.width: int = text_config(checkpoint.config)["hidden_size"]  # of the target's rows
        self.unload()

    @classmethod
    def own_name(cls, tensor: str) -> str | None:
        """A tensor's name within the tower, or None if it is the language model's."""
        tensor = tensor.removeprefix("model.")
        return next((tensor[len(p) :] for p in cls.prefixes if tensor.startswith(p)), None)

    @property
    def config(self) -> Any:
        return self.processor.config

    @property
    def shape(self) -> tuple[int, int]:
        """The number of layers, and of heads."""
        return self.config.num_hidden_layers, self.config.num_attention_heads

    @abstractmethod
    def embed(self, values: mx.array, places: Places, grid: Places) -> mx.array:
        """Some patches of a grid of so many rows and columns, to their states [n, D]."""

    @abstractmethod
    def project(self, layer: int, x: mx.array, places: Places) -> Sequence[mx.array]:
        """A layer's queries, keys and values, each as `heads` gives them."""

    @abstractmethod
    def finish(self, layer: int, x: mx.array, attended: mx.array) -> mx.array:
        """The rest of the layer."""

    @abstractmethod
    def merge(self, x: mx.array) -> mx.array:
        """The last states of whole tokens' patches, to the target's embeddings."""

    def scale(self, head_size: int) -> float:
        return float(head_size**-0.5)

    @property
    def nbytes(self) -> int:
        stored = sum(tensor.nbytes for tensor in self._tensors.values())
        return stored if self._backend.on_gpu or self._backend.native else 2 * stored

    def rows_bytes(self, rows: int) -> int:
        return 4 * rows * self.width

    def working_bytes(self, rows: int) -> int:
        patches = rows * self.processor.merge**2
        piece = min(self._piece(patches), patches)
        scores = 0 if self._backend.native else 2 * self.shape[1] * piece * patches
        return int(
            4 * ((_COPIES * patches + _PIECE_COPIES * piece) * self.config.hidden_size + scores)
        )

    def unload(self) -> None:
        self._stored: weights.Weights = {}
        self._layers: dict[str, Callable[[mx.array], mx.array]] = {}
        self._arrays: dict[str, mx.array] = {}

    def encode(self, pixels: Sequence[Patches]) -> Iterator[mx.array | None]:
        if not self._stored:
            self._open()
        rows: list[mx.array] = []
        for patches in pixels:
            for arrays in self._pieces(patches, rows):
                mx.eval(arrays)
                yield None
        mx.eval(whole := join(rows))
        yield whole

    def splice(self, batch: ForwardBatch, images: Sequence[ImageRows]) -> ForwardBatch:
        x = text_model(self.target).model.embed_tokens(batch.tokens)
        for _, first, embeddings, _ in images:
            x[first : first + len(embeddings)] = embeddings.astype(x.dtype)
        return batch._replace(embeddings=x)

    def _pieces(self, patches: Patches, rows: list[mx.array]) -> Iterator[Any]:
        """Yields the arrays of each piece, to be evaluated, and adds the results to `rows`."""
        size, multiple = self._piece(len(patches.values)), self.operations.channel_multiple
        cuts = range(size, len(patches.values), size)
        places, grid, states = np.split(patches.places, cuts), patches.places[-1] + 1, []
        for pixels, own in zip(np.split(patches.values, cuts), places, strict=True):
            states.append(self.embed(mx.array(pixels).astype(self.dtype), own, grid))
            yield states[-1]
        for layer in range(self.shape[0]):
            projected = []
            for x, own in zip(states, places, strict=True):
                heads = self.project(layer, x, own)
                projected.append([padded(each, multiple) for each in heads])
                yield projected[-1]
            queries, keys, values = zip(*projected, strict=True)
            width = heads[0].shape[-1]
            attend = self.operations.attention_to(join(keys, 2), join(values, 2), self.scale(width))
            for index, (x, own_queries) in enumerate(zip(states, queries, strict=True)):
                attended = attend(own_queries)[0, ..., :width].swapaxes(0, 1).reshape(len(x), -1)
                states[index] = self.finish(layer, x, attended)
                yield states[index]
        for x in states:
            rows.append(self.merge(x))
            yield rows[-1]

    def _piece(self, patches: int) -> int:
        """How many patches go into a piece: those of whole tokens."""
        most, token = self._backend.most_chunk, self.processor.merge**2
        return max(min(most, most * _USUAL_PATCHES // patches) // token, 1) * token

    def heads(self, x: mx.array, count: int) -> mx.array:
        """Rows [n, channels] as [1, heads, n, channels of a head]."""
        return x.reshape(1, len(x), count, -1).swapaxes(1, 2)

    def linear(self, name: str, x: mx.array) -> mx.array:
        if name not in self._layers:
            outputs, has_bias = len(self._read(f"{name}.weight")), f"{name}.bias" in self._stored
            self._load(name, nn.Linear(x.shape[-1], outputs, bias=has_bias))
        return self._layers[name](x)

    def look_up(self, name: str, indices: Places) -> mx.array:
        if name not in self._layers:
            count = len(self._read(f"{name}.weight"))
            self._load(name, nn.Embedding(count, self.config.hidden_size))
        return self._layers[name](mx.array(indices.astype(np.int32)))

    def layer_norm(self, name: str, x: mx.array, eps: float) -> mx.array:
        gain, bias = self.array(f"{name}.weight"), self.array(f"{name}.bias")
        return self.operations.layer_norm(x, gain, bias, eps)

    def array(self, name: str) -> mx.array:
        if name not in self._arrays:
            self._arrays[name] = self._read(name).astype(self.dtype)
        return self._arrays[name]

    def _open(self) -> None:
        self._require_unchanged()
        stored = {str(self.own_name(n)): w for n, w in weights.read(self._tensors).items()}
        kinds = [each.dtype for each in stored.values() if mx.issubdtype(each.dtype, mx.floating)]
        self.dtype = max(kinds, key=kinds.count) if self._backend.on_gpu else mx.float32
        self._stored = stored

    def _require_unchanged(self) -> None:
        if (
            not all(file.exists() for file in self._files)
            or file_stamps(self._files) != self._stamps
        ):
            raise ModelError(
                f"The files of {self._name} have changed since it loaded. Load it again."
            )

    def _read(self, name: str) -> mx.array:
        self._require_unchanged()
        if name not in self._stored:
            raise ModelError(f"The vision tower of {self._name} lacks the tensor {name}. {AGAIN}")
        return self._stored[name]

    def _load(self, name: str, layer: nn.Module) -> None:
        names = [n for n in ("weight", "scales", "biases", "bias") if f"{name}.{n}" in self._stored]
        own = {part: self._stored[f"{name}.{part}"] for part in names}
        if is_convolution := (weight := own["weight"]).ndim > 2:  # MLX's has its colours last.
            weight = weight if weight.shape[1] == 3 else mx.moveaxis(weight, -1, 1)
            own["weight"] = weight.reshape(len(weight), -1)
        holder = nn.Sequential(layer)
        try:
            weights.fill(holder, {f"layers.0.{part}": array for part, array in own.items()})
        except ModelError:
            problem = f"has a tensor {name} that does not fit its config"
            raise ModelError(f"The vision tower of {self._name} {problem}. {AGAIN}") from None
        if self._quantize and isinstance(layer, nn.Linear) and not is_convolution:
            weights.quantize(holder, 8)
        if self._backend.native:
            cpu.accelerate(holder)
        else:
            weights.cast(holder, self.dtype)
        self._layers[name] = holder.layers[0]
        for part in names:
            del self._stored[f"{name}.{part}"]


def grid_angles(places: Places, head_size: int, base: float) -> NDArray[np.float64]:
    """The rotary angles [n, 2, head_size / 4] of each patch's row and column."""
    return places[..., None] * base ** (-np.arange(head_size // 4) * 4 / head_size)

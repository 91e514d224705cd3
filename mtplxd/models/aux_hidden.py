"""Auxiliary hidden states: the residual stream between layers, which some drafters read."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.errors import ModelError
from mtplxd.models.parts import intercept, intercepted


def check_aux_layers(chosen: Sequence[int], layers: int) -> list[int]:
    if outside := [layer for layer in chosen if not -1 <= layer < layers]:
        raise ModelError(
            f"it reads layer {outside[0]} of a model whose layers are 0 to {layers - 1}, so it "
            "was made for another model"
        )
    return list(chosen)


class AuxHiddenStates:
    """Captures what chosen layers of an mlx-lm model return. -1 is the input of layer 0."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.layers = layers
        self._chosen: list[int] = []
        self._watched: set[int] = set()
        self._seen: dict[int, mx.array] = {}

    def choose(self, chosen: Sequence[int], run: Callable[[], mx.array]) -> None:
        """`run` builds a pass, which must show that the layers hand on one residual stream."""
        self._chosen = []
        if chosen and not _is_chain(self.layers, run):
            raise ModelError(
                "it reads the model's inner states, and this model's layers do not pass on one "
                "residual stream"
            )
        self._chosen = check_aux_layers(chosen, len(self.layers))
        for index in {max(layer, 0) for layer in chosen} - self._watched:
            intercept(self.layers[index], partial(self._watch, index))
            self._watched.add(index)

    def append_to(self, hidden: mx.array) -> mx.array:
        """The last pass's hidden states [B, L, H], with the captured ones after them."""
        seen, self._seen = self._seen, {}
        if not self._chosen:
            return hidden
        return mx.concatenate(
            [hidden, *(seen[layer].astype(hidden.dtype) for layer in self._chosen)], -1
        )

    def _watch(
        self, index: int, layer: Callable[..., Any], x: mx.array, *args: Any, **kwargs: Any
    ) -> Any:
        output = layer(x, *args, **kwargs)
        self._seen[index] = _stream(output)
        if index == 0:
            self._seen[-1] = x
        return output


def _is_chain(layers: Sequence[nn.Module], run: Callable[[], mx.array]) -> bool:
    """Whether, in the pass that `run` builds, each layer hands the next one the whole stream.

    Other models keep a second stream, add to it between layers, or run a layer twice.
    """
    calls: list[tuple[nn.Module, Any, Any]] = []

    def record(method: Any, *args: Any, **kwargs: Any) -> Any:
        output = method(*args, **kwargs)
        calls.append((method.__self__, args[0] if args else None, _stream(output)))
        return output

    with intercepted(layers, record):
        shape = run().shape
    return (
        [id(layer) for layer, _, _ in calls] == list(map(id, layers))
        and all(isinstance(x, mx.array) and x.shape == shape for _, *both in calls for x in both)
        and all(before[2] is after[1] for before, after in pairwise(calls))
    )


def _stream(output: Any) -> Any:
    """Gemma 4's layers return their keys and values too."""
    return output[0] if isinstance(output, tuple) else output

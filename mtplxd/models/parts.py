"""Finds, in any mlx-lm model, where the hidden states end and the logits begin.

Model types name their parts as they please. So the parts are found by watching one pass being
built, which is never evaluated.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mtplxd.models.protocols import ForwardBatch

_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
_MATRICES = (nn.Linear, nn.QuantizedLinear, *_EMBEDDINGS)


@dataclass(frozen=True)
class ModelParts:
    """Where a model's parts are, by path, since quantizing and packing replace the modules."""

    body: str  # The last module to finish before the projection. It returns the hidden states.
    embedding: str | None
    projection: str | None  # The embedding again, if the two are tied.
    dtype: mx.Dtype  # Of the hidden states, as the model is stored.
    hidden_size: int
    vocab_size: int
    has_plain_logits: bool  # the hidden states times the projection, with no scale and no cap

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("mlx.core.")


class _Call(NamedTuple):
    """One module's call in a traced pass."""

    path: str
    module: nn.Module
    input: Any
    output: mx.array


def find_parts(model: nn.Module) -> ModelParts:
    calls = _trace(model)
    logits = calls[-1].output
    projection, product = None, None
    while projection is None and calls[-1].output.shape == logits.shape:
        call = calls.pop()
        if isinstance(call.module, _MATRICES):
            projection, product = call.path, call
    embedding = next((call.path for call in calls if isinstance(call.module, _EMBEDDINGS)), None)
    path, _, _, hidden = calls[-1]
    is_plain = product is not None and product.input is hidden and product.output is logits
    sizes = hidden.shape[-1], logits.shape[-1]
    return ModelParts(path, embedding, projection, hidden.dtype, *sizes, is_plain)


def module_at(model: nn.Module, path: str) -> Any:
    for name in path.split("."):
        model = model[int(name) if isinstance(model, list) else name]
    return model


def intercept(module: nn.Module, handler: Callable[..., Any]) -> None:
    """Send calls of this one module to `handler(method, *args, **kwargs)`."""
    base = type(module)

    def route(name: str) -> Callable[..., Any]:
        method = getattr(base, name)
        return lambda self, *args, **kwargs: handler(method.__get__(self), *args, **kwargs)

    names = [name for name in ("__call__", "as_linear") if name in dir(base)]
    routes = {name: route(name) for name in names} | {"__module__": base.__module__}
    module.__class__ = type(base.__name__, (base,), routes)


@contextmanager
def intercepted(modules: Sequence[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """`intercept` these modules until the block ends."""
    # The classes wait for the garbage collector, and must not hold the handler's arrays so long.
    classes, held = [type(module) for module in modules], [handler]
    try:
        for module in modules:
            intercept(module, lambda *args, **kwargs: held[0](*args, **kwargs))
        yield
    finally:
        held.clear()
        for module, original in zip(modules, classes, strict=True):
            module.__class__ = original


@contextmanager
def model_input(model: nn.Module, parts: ModelParts, batch: ForwardBatch) -> Iterator[mx.array]:
    """The tokens [R] to call `model` with. In the block, its embedding gives the batch's own."""
    tokens = mx.zeros((len(batch.positions),), mx.int32) if batch.tokens is None else batch.tokens
    if (embeddings := batch.embeddings) is None:
        yield tokens
        return

    def embed(method: Any, x: mx.array) -> Any:
        return embeddings.reshape(*x.shape, -1) if method.__name__ == "__call__" else method(x)

    assert parts.embedding
    with intercepted([module_at(model, parts.embedding)], embed):
        yield tokens


def _trace(model: nn.Module) -> list[_Call]:
    """The calls of one pass that return a row for each token, in the order of their return."""
    calls, tokens = list[_Call](), mx.zeros((1, 3), mx.int32)
    modules = {id(module): (path, module) for path, module in model.named_modules()}

    def record(method: Any, *args: Any, **kwargs: Any) -> Any:
        output = method(*args, **kwargs)
        if isinstance(output, mx.array) and output.shape[:-1] == tokens.shape:
            calls.append(_Call(*modules[id(method.__self__)], args[0] if args else None, output))
        return output

    with intercepted([module for _, module in modules.values()], record):
        model(tokens, cache=make_prompt_cache(model))
    return calls


def projection(model: nn.Module, parts: ModelParts) -> Callable[[mx.array], mx.array]:
    """The output matrix, without any scale or cap that the model applies after it."""
    assert parts.projection is not None
    matrix = module_at(model, parts.projection)
    layer: Callable[[mx.array], mx.array] = getattr(matrix, "as_linear", matrix)
    return layer

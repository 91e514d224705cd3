"""A batch's positions and embeddings reach the model, on every path."""

from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model as load_stock

from mtplxd import cpu
from mtplxd.errors import ModelError
from mtplxd.loader.loading import load_model
from mtplxd.models.protocols import ForwardBatch, Span
from tests.support.driver import assert_close
from tests.support.models import MAMBA, golden_copy, keep_last_layers, tiny_model

TOKENS = [5, 9, 200, 31, 7, 7, 90]
POSITIONS = [3, 4, 4, 4, 20, 21, 50]  # with repeats and gaps, as around an image


class Placed:
    """mlx-lm's cache, but at a position of our choice."""

    def __init__(self, cache):
        self.cache, self.offset = cache, 0

    def __getattr__(self, name):
        return getattr(self.cache, name)


def expected_logits(stock):
    """mlx-lm's own model, a token at a time."""
    caches = [Placed(c) if hasattr(c, "offset") else c for c in make_prompt_cache(stock)]
    rows = []
    for token, position in zip(TOKENS, POSITIONS, strict=True):
        for cache in caches:
            cache.offset = position
        rows.append(stock(mx.array([[token]]), cache=caches)[0])
    return mx.concatenate(rows)


@pytest.fixture(params=["llama", "qwen3_5_hf", "gemma4_dense", "deepseek_v3"])
def folder(request, tmp_path):
    if request.param == "llama":
        return tiny_model(tmp_path).settings()
    settings = golden_copy(request.param, tmp_path, dtype=mx.float32, head="none")
    if request.param == "deepseek_v3":
        keep_last_layers(tmp_path / "target")
    return settings


@pytest.mark.parametrize("native", [True, False])
def test_positions_and_embeddings(folder, native, monkeypatch):
    monkeypatch.setattr(cpu, "active", lambda active=cpu.active(): active and native)  # noqa: B008
    target, (stock, _) = load_model(folder).target, load_stock(Path(folder.model), strict=False)
    expected, count = expected_logits(stock), len(TOKENS)

    def logits(tokens, embeddings=None):
        """Beside another sequence."""
        spans = [Span(target.new_cache(), 2), Span(target.new_cache(), count)]
        batch = ForwardBatch(spans, [0, 1, *POSITIONS], tokens, embeddings)
        return target.logits(target.forward(batch))[2:]

    tokens = mx.array([1, 2, *TOKENS])
    assert_close(logits(tokens), expected)
    embeddings = stock.get("language_model", stock).model.embed_tokens(tokens)
    assert_close(logits(None, embeddings), expected)


def test_the_fallback_model_refuses_positions_that_it_would_ignore(tmp_path):
    target = load_model(tiny_model(tmp_path, **MAMBA).settings()).target
    with pytest.raises(ModelError, match="positions in order"):
        target.forward(ForwardBatch([Span(target.new_cache(), 2)], [0, 5], mx.array([1, 2])))

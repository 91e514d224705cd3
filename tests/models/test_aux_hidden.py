"""A target's inner states, against mlx-lm's own model cut short."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.base import create_causal_mask
from mlx_lm.utils import load_model as load_stock

from mtplxd.errors import ModelError
from mtplxd.loader.loading import load_model
from mtplxd.models.aux_hidden import _is_chain
from mtplxd.models.protocols import ForwardBatch, Span
from tests.support.driver import assert_close, forward
from tests.support.models import tiny_model

TEXT = [token * 7 % 251 for token in range(12)]
KINDS = {
    "fused": {},
    "packed": {"model_type": "olmo2"},
    "fallback": {"model_type": "gemma2", "query_pre_attn_scalar": 144},
}


@pytest.mark.parametrize("kind", KINDS)
def test_taps_follow_the_hidden_state_in_the_order_asked_for(tmp_path, kind):
    tiny = tiny_model(tmp_path, num_hidden_layers=3, **KINDS[kind])
    body = load_stock(tiny.folder)[0].model
    streams = [body.embed_tokens(mx.array([TEXT])) * (8 if kind == "fallback" else 1)]
    for layer in body.layers:
        streams.append(layer(streams[-1], create_causal_mask(len(TEXT))))
    model = load_model(tiny.settings())
    target, plain = model.target, forward(model, TEXT, model.target.new_cache())
    target.capture([2, -1, 0])
    spans = [Span(target.new_cache(), 12), Span(target.new_cache(), 5)]
    found = target.forward(ForwardBatch.appending(spans, mx.array(TEXT + TEXT[:5])))
    expected = mx.concatenate([plain, streams[3][0], streams[0][0], streams[1][0]], axis=-1)
    assert_close(found, mx.concatenate([expected, expected[:5]]))
    assert_close(target.logits(found[:12]), target.logits(plain))

    with pytest.raises(ModelError, match="layer 3 of a model whose layers are 0 to 2"):
        target.capture([0, 3])
    target.capture([])
    assert mx.array_equal(forward(model, TEXT, target.new_cache()), plain)


def test_a_stream_that_changes_between_layers_cannot_be_tapped():
    first, second = layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
    x = mx.zeros((1, 2, 4))
    assert _is_chain(layers, lambda: second(first(x)))
    assert not _is_chain(layers, lambda: second(first(x) + x))
    assert not _is_chain(layers, lambda: second(first(second(first(x)))))

"""A trunk's inner states, against mlx-lm's own model cut short."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.utils import load_model as load_stock

from mtplxd.errors import ModelError
from mtplxd.models.loading import load_model
from mtplxd.models.protocols import Span
from mtplxd.models.taps import is_chain
from tests.support.models import tiny_model
from tests.support.rounds import assert_close, forward

TEXT = [token * 7 % 251 for token in range(12)]
KINDS = {
    "fused": {},
    "adapted": {"rope_traditional": True},
    "traced": {"model_type": "olmo2"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_taps_follow_the_hidden_state_in_the_order_asked_for(tmp_path, kind):
    tiny = tiny_model(tmp_path, num_hidden_layers=3, **KINDS[kind])
    body = load_stock(tiny.folder)[0].model
    streams = [body.embed_tokens(mx.array([TEXT]))]
    for layer in body.layers:
        streams.append(layer(streams[-1], "causal"))
    model = load_model(tiny.settings())
    trunk, plain = model.trunk, forward(model, TEXT, model.trunk.new_cache())
    trunk.tap([2, -1, 0])
    spans = [Span(trunk.new_cache(), 12), Span(trunk.new_cache(), 5)]
    found = trunk.forward(mx.array(TEXT + TEXT[:5]), spans)
    expected = mx.concatenate([plain, streams[3][0], streams[0][0], streams[1][0]], axis=-1)
    assert_close(found, mx.concatenate([expected, expected[:5]]))
    assert_close(trunk.logits(found[:12]), trunk.logits(plain))

    with pytest.raises(ModelError, match="layer 3 of a model whose layers are 0 to 2"):
        trunk.tap([0, 3])
    trunk.tap([])
    assert mx.array_equal(forward(model, TEXT, trunk.new_cache()), plain)


def test_a_stream_that_changes_between_layers_cannot_be_tapped():
    first, second = layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
    x = mx.zeros((1, 2, 4))
    assert is_chain(layers, lambda: second(first(x)))
    assert not is_chain(layers, lambda: second(first(x) + x))
    assert not is_chain(layers, lambda: second(first(second(first(x)))))

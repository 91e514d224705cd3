import mlx.core as mx
import pytest

from mtplxd.training.unroll import sigmoid, softmax


def stock_softmax(x):
    return mx.softmax(x, axis=-1), mx.logsumexp(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [(softmax, stock_softmax), (lambda x: [sigmoid(x)], lambda x: [mx.sigmoid(x)])],
)
def test_values_and_gradients_equal_mlx(ours, stock):
    x, weights = mx.random.normal((2, 3, 21), key=mx.random.key(0))

    def judged(function):
        return mx.value_and_grad(lambda x: sum((y * weights).sum() for y in function(x)))(x)

    for found, expected in zip(judged(ours), judged(stock), strict=True):
        assert mx.allclose(found, expected, atol=1e-5)

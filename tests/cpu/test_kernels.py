"""Each kernel against MLX's own operation, over random shapes."""

import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models import gated_delta
from mlx_lm.models.switch_layers import SwitchLinear
from structlog.testing import capture_logs

from mtplxd import cpu
from mtplxd.cpu import library
from mtplxd.cpu.layers import PackedEmbedding, PackedExperts, PackedLinear
from mtplxd.models.operations import AttentionOptions, Operations

few = settings(max_examples=20)
stored_types = st.sampled_from([mx.float32, mx.bfloat16, mx.float16])
packings = st.none() | st.tuples(st.sampled_from([32, 64, 128]), st.sampled_from([4, 8]))


def normal(*shape):
    return mx.array(np.random.default_rng(shape).standard_normal(shape, np.float32))


def assert_close(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    assert mx.abs(found - expected).max() <= tolerance * max(mx.abs(expected).max().item(), 1)


def stored(layer, dtype, packing):
    layer.set_dtype(dtype)
    return layer.to_quantized(*packing) if packing else layer


def width(packing, count):
    return count * packing[0] if packing else count * 13


@few
@given(
    st.integers(1, 50), st.integers(1, 70), st.integers(1, 4), packings, stored_types, st.booleans()
)
def test_matmul(kernels, rows, outputs, groups, packing, dtype, bias):
    layer = stored(nn.Linear(width(packing, groups), outputs, bias=bias), dtype, packing)
    packed, x = PackedLinear(layer), normal(1, rows, width(packing, groups))
    layer.set_dtype(mx.float32)
    assert_close(packed(x), layer(x), 1e-4)


@few
@given(st.integers(1, 70), st.integers(1, 4), packings, stored_types)
def test_embedding(kernels, size, groups, packing, dtype):
    layer = stored(nn.Embedding(size, width(packing, groups)), dtype, packing)
    packed, tokens = PackedEmbedding(layer), mx.arange(size)[None, ::-1]
    layer.set_dtype(mx.float32)
    assert_close(packed(tokens), layer(tokens))
    assert_close(packed.weight, layer(mx.arange(size)))
    assert packed.weight is packed.weight


@few
@given(
    st.integers(1, 30), st.integers(1, 40), st.integers(1, 6), packings, stored_types, st.booleans()
)
def test_experts(kernels, rows, outputs, experts, packing, dtype, bias):
    layer = stored(SwitchLinear(width(packing, 2), outputs, experts, bias=bias), dtype, packing)
    packed, x = PackedExperts(layer), normal(1, rows, 1, 1, width(packing, 2))
    choices = mx.array(np.random.default_rng(rows).integers(experts, size=(1, rows, 3)), mx.uint32)
    layer.set_dtype(mx.float32)
    assert_close(packed(x, choices), layer(x, choices), 1e-4)


@pytest.mark.parametrize("packing", [None, (64, 8), (32, 4)])
def test_a_rows_bits_do_not_depend_on_the_other_rows(kernels, packing):
    packed, x = PackedLinear(stored(nn.Linear(192, 50), mx.bfloat16, packing)), normal(90, 192)
    alone = mx.concatenate([packed(x[row : row + 1]) for row in range(90)])
    for rows in [*range(2, 19), 90]:
        assert mx.array_equal(packed(x[:rows]), alone[:rows])


@pytest.mark.parametrize("packing", [(64, 8), (32, 8), (64, 4), (32, 4), (128, 4)])
@pytest.mark.parametrize("outputs", [40, 50])
def test_wide_matrices_round_their_inputs_little_and_row_by_row(kernels, packing, outputs):
    layer = stored(nn.Linear(640, outputs), mx.bfloat16, packing)
    packed, x = PackedLinear(layer), normal(20, 640)
    layer.set_dtype(mx.float32)
    whole, expected = packed(x), layer(x)
    assert (whole - expected).square().mean().sqrt() < 0.01 * expected.square().mean().sqrt()
    for rows in range(1, 14):
        assert mx.array_equal(packed(x[-rows:]), whole[-rows:])
    assert mx.array_equal(packed(mx.tile(x, (30, 1)))[-40:], mx.tile(whole, (2, 1)))  # two bands


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "pattern",
    [
        *([1.0], [-1.0], [1.0, 0.0], [1.0, 1.0, 0.0, 0.0], [1.0, -1.0], [1.0] + [0.0] * 15),
    ],
)
def test_the_largest_weights_and_inputs_saturate_no_sum(kernels, bits, pattern):
    layer = nn.Linear(512, 16, bias=False)
    layer.weight = mx.tile(mx.ones(64).at[63].add(-1), (16, 8))
    layer, x = layer.to_quantized(64, bits), mx.tile(mx.array(pattern), (1, 512 // len(pattern)))
    assert mx.allclose(PackedLinear(layer)(x), layer(x), rtol=0.01)


def test_no_rounding_of_inputs_overflows_beside_the_largest_weights(kernels):
    layer = nn.Linear(512, 16, bias=False)
    layer.weight = mx.tile(mx.ones(64).at[63].add(-1), (16, 8))
    layer, x = layer.to_quantized(64, 8), mx.abs(normal(500, 512))
    for rows in (x, -x):
        assert mx.allclose(PackedLinear(layer)(rows), layer(rows), rtol=0.004)


def test_a_huge_input_leaves_the_others_their_precision(kernels):
    layer, x = nn.Linear(1024, 64, bias=False), normal(3, 1024)
    layer.weight[:, :64], x[:, 5] = 0, 3000
    layer = layer.to_quantized(64, 8)
    assert_close(PackedLinear(layer)(x), layer(x), 0.015)


@pytest.mark.parametrize("value", [0.0, 1e-38, mx.inf, mx.nan])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_of_nothing_or_of_no_number_gives_the_same(kernels, value, bits):
    packed = PackedLinear(nn.Linear(512, 16, bias=False).to_quantized(64, bits))
    found = packed(mx.zeros((1, 512)).at[0, 70].add(value))
    assert (mx.abs(found) < 1e-20).all() if value < 1 else not mx.isfinite(found).any()


@few
@given(st.integers(1, 40), st.integers(1, 3), packings.filter(bool), stored_types)
def test_a_tiled_layer_still_has_its_own_arrays(outputs, experts, packing, dtype):
    layer = stored(SwitchLinear(width(packing, 3), outputs, experts), dtype, packing)
    before = layer.parameters()
    cpu.tile(layer)
    for name, array in before.items():
        assert layer[name].dtype == array.dtype and mx.array_equal(layer[name], array)


def test_the_layout_of_tiles_is_that_of_the_files_on_disk():
    """If this must change, so must `weight_cache.FORMAT_VERSION`."""
    layer = stored(nn.Linear(128, 32), mx.bfloat16, (64, 8))
    pairs = mx.stack([layer.scales, layer.biases], axis=-1).view(mx.uint32)
    groups = mx.concatenate([layer.weight.reshape(32, 2, 16), pairs], axis=-1)
    expected = np.array(groups.reshape(2, 16, 34).swapaxes(1, 2))
    assert bytes(cpu.tile(layer).view()) == expected.tobytes()


def test_a_variant_that_computes_wrongly_is_passed_over():
    real, chosen = cpu.native(), []

    class Faulty:
        def __getattr__(self, name):
            return getattr(real, name)

        def variants(self):
            return ["faulty", *real.variants()]

        def configure(self, name, threads):
            chosen.append(name)
            real.configure("portable" if name == "faulty" else name, threads)

        def silu(self, x):
            return real.silu(x) * (1.1 if chosen[-1] == "faulty" else 1)

    try:
        with capture_logs() as lines:
            assert library._proven_variant(Faulty()) == real.variants()[0] == cpu.variant()
    finally:
        real.configure(cpu.variant(), library.threads())
    assert [line["event"].split()[1] for line in lines] == ["faulty"]


def test_a_shortlist_is_exact_at_the_top_and_rough_below(kernels):
    exact, rough, rows = nn.Linear(64, 90), nn.Linear(64, 30), mx.arange(0, 90, 3)
    rough.update({"weight": exact.weight[rows], "bias": exact.bias[rows]})
    rough, x = rough.to_quantized(64, 4), normal(1, 64)
    expected = mx.full((90,), -mx.inf)
    expected[rows] = rough(x)[0]
    best = mx.argsort(expected)[-4:]
    expected[best] = exact(x)[0, best]
    found = cpu.shortlist(PackedLinear(rough), rows, PackedLinear(exact))(x)
    assert mx.allclose(found[0], expected, atol=1e-3)
    assert cpu.shortlist(rough, rows, exact) is None


def test_matmul_survives_extreme_rows(kernels):
    layer = nn.Linear(128, 16, bias=False)
    layer.weight = mx.ones((16, 128)).at[:, 0].add(-1)
    layer = layer.to_quantized(128, 8)
    for size in (0.0, 1e-12, 1e12):
        x = mx.full((1, 128), size)
        assert mx.allclose(PackedLinear(layer)(x), layer(x), rtol=1e-4, atol=1e-20)


@few
@given(st.integers(1, 9), st.integers(1, 5000), st.booleans())
def test_norm_and_activations(kernels, rows, size, has_gain):
    x, gain = 30 * normal(size, rows).T, normal(size) if has_gain else None
    assert_close(kernels.rms_norm(x, gain, 1e-5), mx.fast.rms_norm(x, gain, 1e-5))
    assert_close(kernels.softmax(x)[0], mx.softmax(x, axis=-1))
    assert_close(kernels.softmax(x)[1], mx.logsumexp(x, axis=-1, keepdims=True))
    assert_close(kernels.sigmoid(x), mx.sigmoid(x))
    assert_close(kernels.silu(x), nn.silu(x))
    assert_close(kernels.gelu(x), nn.gelu_approx(x))


@few
@given(
    st.integers(1, 9),
    st.integers(1, 20),
    st.integers(0, 9),
    st.integers(0, 300),
    st.booleans(),
)
def test_rope(kernels, rows, pairs, unturned, offset, traditional):
    x = normal(1, rows, 3, 2 * pairs + unturned).swapaxes(1, 2)
    periods = 1 + normal(pairs) ** 2
    options = {"traditional": traditional, "scale": 1.0, "offset": offset, "base": None}
    expected = mx.fast.rope(x, 2 * pairs, freqs=periods, **options)
    assert_close(
        kernels.rope(x, (1 / periods).tolist(), traditional, mx.array(offset)), expected, 1e-4
    )


@few
@given(
    st.integers(1, 12),
    st.integers(0, 150),
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(1, 3),
    st.none() | st.integers(1, 100),
)
def test_attention(kernels, rows, past, key_heads, sharing, tiles, window):
    length, heads = past + rows, key_heads * sharing
    q = normal(1, rows, heads, 16 * tiles).swapaxes(1, 2)
    k = normal(1, key_heads, length + 5, 16 * tiles)[:, :, :length]
    v = normal(1, key_heads, 32, length).swapaxes(2, 3)
    distance = mx.arange(past, length)[:, None] - mx.arange(length)
    mask = (distance >= 0) & (distance < (window or length))
    expected = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3, mask=mask)
    assert_close(kernels.attention(q, k, v, 0.3, window), expected)
    assert_close(Operations().attention(q, k, v, AttentionOptions(0.3, window)), expected)


def widened(levels, scales):
    return levels * mx.repeat(scales.astype(mx.float32), 32, axis=-1)[..., : levels.shape[-1]]


@few
@given(st.integers(1, 9), st.integers(0, 150), st.integers(1, 5), st.none() | st.integers(1, 100))
def test_attention_on_int8(kernels, rows, past, tiles, window):
    length, size = past + rows, 16 * tiles
    q, x = normal(1, 4, rows, size), normal(1, 2, length + 5, size)
    x *= mx.exp(normal(1, 2, length + 5, 1)) * (mx.arange(size) // 32 + 1)
    (k, k_scales), (v, v_scales) = (
        [part[:, :, :length] for part in kernels.to_int8(each)] for each in (x, -x[..., ::-1])
    )
    steps = widened(mx.ones(k.shape), k_scales)
    assert (mx.abs(widened(k, k_scales) - x[:, :, :length]) <= 0.501 * steps).all()
    assert mx.abs(k[..., :32]).max(axis=-1).min() >= 126
    expected = kernels.attention(q, widened(k, k_scales), widened(v, v_scales), 0.1, window)
    assert_close(kernels.attention(q, k, v, 0.1, window, None, [k_scales, v_scales]), expected)
    for scales in [], [k_scales], [k_scales, v_scales[:, :1]]:
        with pytest.raises(ValueError, match="int8 with its scales"):
            kernels.attention(q, k, v, 0.1, window, None, scales)


@few
@given(st.integers(1, 9), st.integers(0, 70), st.integers(1, 5))
def test_attention_on_float16(kernels, rows, past, tiles):
    q = normal(1, 4, rows, 16 * tiles)
    k, v = (normal(1, 2, past + rows + 5, 16 * tiles).astype(mx.float16)[:, :, :-5] for _ in "kv")
    expected = kernels.attention(q, k.astype(mx.float32), v.astype(mx.float32), 0.1, None)
    assert_close(kernels.attention(q, k, v, 0.1, None), expected)


@few
@given(st.integers(1, 9), st.integers(1, 1200), st.integers(1, 4))
def test_depthwise_convolution(kernels, rows, channels, taps):
    x, weight = normal(1, rows + taps - 1, channels), normal(channels, taps, 1)
    expected = mx.conv1d(x, weight, groups=channels)
    assert_close(kernels.depthwise_conv(x, weight), expected)


@few
@given(
    st.integers(1, 6), st.integers(1, 3), st.integers(1, 2), st.integers(1, 70), st.integers(1, 70)
)
def test_gated_delta(kernels, steps, key_heads, sharing, key_size, value_size):
    heads = key_heads * sharing
    q = normal(1, steps, key_heads, key_size) / key_size**0.5
    gate = mx.sigmoid(normal(1, steps, heads))
    state = normal(1, heads, value_size, key_size)
    inputs = q, q[..., ::-1], normal(1, steps, heads, value_size), gate, 1 - gate, state
    expected = gated_delta.gated_delta_ops(*inputs)
    for found, wanted in zip(kernels.gated_delta(*inputs), expected, strict=True):
        assert_close(found, wanted)


@few
@given(packings.filter(bool), st.sampled_from([mx.float32, mx.bfloat16]))
def test_quantize_is_as_accurate_as_mlx(kernels, packing, dtype):
    weight = normal(40, 256).astype(dtype)

    def error(words, scales, biases):
        found = mx.dequantize(words, scales.astype(mx.float32), biases.astype(mx.float32), *packing)
        return mx.square(found - weight).mean().item()

    usual = error(*mx.quantize(weight, *packing))
    assert error(*kernels.quantize(weight, *packing, False)) < 1.05 * usual
    assert (
        error(*kernels.quantize(weight, *packing, True))
        < (0.9 if packing[1] == 4 else 1.05) * usual
    )


def test_wrong_shapes_never_reach_a_kernel(kernels):
    q = normal(1, 2, 3, 16)
    for call in (
        lambda: PackedLinear(nn.Linear(32, 4))(normal(2, 31)),
        lambda: kernels.Weights(mx.zeros((4, 8), mx.uint32), normal(3, 1), normal(3, 1), None, 4),
        lambda: kernels.rms_norm(normal(2, 8), normal(9), 1e-5),
        lambda: kernels.attention(q, q[:, :, :2], q[:, :, :2], 1.0, None),
        lambda: kernels.sample(normal(2, 8), [(0, 1.0, 0, 1.0, 0.0)] * 3),
        lambda: kernels.rope(q, [1.0] * 9, False, mx.array(0)),
    ):
        with pytest.raises(ValueError, match="native kernel needs"):
            call()


def test_running_out_of_memory_on_a_kernels_thread_is_an_error_and_not_the_end():
    script = """
import resource, mlx.core as mx, psutil
from mtplxd import cpu
kernels = cpu.native()
kernels.configure(kernels.variants()[0], 4)
keys = mx.broadcast_to(mx.ones((1, 1, 1, 16)), (1, 4, 2**28, 16))
mx.eval(keys, kernels.silu(mx.ones(2**20)))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
try:
    mx.eval(kernels.attention(mx.ones((1, 4, 1, 16)), keys, keys, 1.0, None))
except (MemoryError, RuntimeError) as error:
    print(kernels.sigmoid(mx.zeros(2**20)).mean().item(), error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout[:3]) == (0, "0.5"), done.stderr
    assert "bad_alloc" in done.stdout


@few
@given(st.lists(st.integers(1, 140), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 70))
def test_attention_within_texts(kernels, lengths, heads, size):
    inputs = list(normal(3, sum(lengths), heads, size))
    found = kernels.attend_within(*inputs, lengths)
    assert_close(found, Operations().attention_within(*inputs, lengths))
    last = [each[-lengths[-1] :] for each in inputs]
    assert mx.array_equal(kernels.attend_within(*last, lengths[-1:]), found[-lengths[-1] :])
    with pytest.raises(ValueError, match="each text's rows"):
        kernels.attend_within(*inputs, [*lengths, 1])


@few
@given(st.integers(1, 40), st.integers(2, 400))
def test_layer_norm(kernels, rows, size):
    x, (gain, bias) = normal(rows, size) + 3, normal(2, size)
    assert_close(kernels.layer_norm(x, gain, bias, 1e-2), mx.fast.layer_norm(x, gain, bias, 1e-2))

"""Every family and layout, through the real loader, against values from PyTorch."""

import mlx.core as mx
import pytest

from mtplxd import cpu
from mtplxd.loader.loading import load_model
from mtplxd.models.backend import current_backend
from tests.support.driver import Driver, assert_close, forward
from tests.support.models import CASES, PUBLISHED, golden, golden_case, golden_copy, golden_tensors


@pytest.fixture(scope="module", params=CASES + PUBLISHED)
def exact(request, tmp_path_factory):
    """A case in float32 on MLX's own operations, and its expected values."""
    settings = golden_copy(request.param, tmp_path_factory.mktemp("case"), dtype=mx.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "active", lambda: False)
        return load_model(settings), golden_case(request.param), golden_tensors(request.param)


@pytest.mark.parametrize("rows", [24, 1000], ids=["short passes", "one pass"])
def test_target_logits(exact, rows):
    model, case, expected = exact
    # mlx-lm sorts a long pass by expert, and CUDA multiplies sorted rows in TF32 whatever
    # MLX_ENABLE_TF32 says. Rounded so on a CPU, hidden states move by up to 0.014.
    sorts = rows > 24 and any(kind in model.info.family for kind in ("moe", "next", "deepseek"))
    tolerance = 3e-2 if sorts and current_backend().name == "cuda" else 1e-3
    tokens, cache = (
        mx.array(case["input_ids"] + case["greedy_tokens"][:-1]),
        model.target.new_cache(),
    )
    hidden = mx.concatenate(
        [forward(model, tokens[i : i + rows], cache) for i in range(0, len(tokens), rows)]
    )
    states = [expected[name] for name in ("trunk_hidden", "trunk_taps") if name in expected]
    assert_close(hidden, mx.concatenate(states, axis=-1), tolerance)
    assert_close(model.target.logits(hidden), expected["trunk_logits"], tolerance)


def test_drafts_and_their_logits_in_every_round(exact):
    model, case, expected = exact
    sequence = Driver(model, case["input_ids"])
    for index, accepted in enumerate(case["round_accepted"]):
        position = sequence.cache.offset
        drafts, logits = sequence.draft(3)
        assert drafts == case["round_drafts"][index]
        assert_close(logits, expected["round_logits"][index])
        if "draft_logits" in expected:
            assert_close(logits[0], expected["draft_logits"][position - 1])
        if "round_confidence" in expected:
            assert_close(mx.concatenate(sequence.confidences), expected["round_confidence"][index])
        assert sequence.verify(drafts) == accepted
    assert sequence.tokens[:24] == case["greedy_tokens"]


def test_a_rejection_at_each_position_leaves_no_trace(exact):
    model, case, expected = exact
    truth, start = case["greedy_tokens"], len(case["input_ids"])
    sequence = Driver(model, case["input_ids"])
    for wrong in (0, 1, 2, 3, 2, 1, 0, 3):
        done = len(sequence.tokens)
        drafts = [token ^ (i == wrong) for i, token in enumerate(truth[done : done + 3])]
        assert sequence.verify(drafts) == wrong
        assert_close(sequence.logits, expected["trunk_logits"][start + done - 1 :][: wrong + 1])
    assert sequence.tokens == truth[:21]


def assert_same_rounds(model, case):
    sequence = Driver(model, case["input_ids"])
    for expected in case["round_drafts"]:
        drafts, _ = sequence.draft(3)
        assert drafts == expected
        sequence.verify(drafts)
    assert sequence.tokens[:24] == case["greedy_tokens"]


@pytest.mark.parametrize("name", CASES + PUBLISHED)
def test_bfloat16(name, stock_kernels):
    model = load_model(golden(name))
    assert forward(model, [1], model.target.new_cache()).dtype == mx.bfloat16
    # One float32 weight or constant would dequantize all that follows it, the head's keys too.
    sequence = Driver(model, golden_case(name)["input_ids"])
    sequence.draft(2)
    assert {each.dtype for each in sequence.state.arrays()} <= {mx.bfloat16}
    assert_same_rounds(model, golden_case(name))


@pytest.mark.skipif(not cpu.active(), reason="needs the native CPU kernels")
@pytest.mark.parametrize("name", CASES + PUBLISHED)
def test_native_kernels(name):
    model = load_model(golden(name))
    assert model.info.backend == "cpu-native"
    assert_same_rounds(model, golden_case(name))
    sequence, expected = Driver(model, golden_case(name)["input_ids"]), golden_tensors(name)
    # The kernels round the inputs of quantized weights to 16 bits.
    tolerance = 1e-3 if model.info.quantization == "bfloat16" else 1e-2
    assert_close(sequence.logits[0], expected["last_logits"], tolerance)
    assert_close(sequence.draft(3)[1], expected["round_logits"][0], tolerance)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_next", "gemma4_centroid", "deepseek_v3"])
def test_a_head_quantized_at_load_still_drafts_well(name):
    case = golden_case(name)
    model = load_model(golden(name, quantize="auto"))
    sequence = Driver(model, case["input_ids"])
    assert sum(sequence.verify(sequence.draft(3)[0]) for _ in range(6)) >= 5
    assert model.info.weight_bytes < load_model(golden(name)).info.weight_bytes

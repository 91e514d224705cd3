"""The graphs that only a GPU gets, run on whatever device there is."""

import gc
from dataclasses import replace

import mlx.core as mx
import pytest

from mtplxd import cpu
from mtplxd.engine.request import Request, SamplingParams
from mtplxd.loader.loading import load_model
from mtplxd.models import backend
from mtplxd.models.operations import AttentionOptions, GpuOperations, NativeOperations, Operations
from tests.support.driver import Driver, assert_close
from tests.support.engines import engine_for, together
from tests.support.models import golden_case, golden_copy, golden_tensors, tiny_model


class OnACpu(GpuOperations):
    """With fewer kernels to compile, and the native recurrence in place of Metal's."""

    silu, decay = Operations.silu, Operations.decay
    if cpu.active():
        gated_delta = NativeOperations.gated_delta


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(cpu, "active", lambda: False)
    monkeypatch.setattr(backend, "CPU_STOCK", replace(backend.CPU_STOCK, operations=OnACpu()))


@pytest.fixture
def uncompiled():
    """On a CPU, each fused kernel takes a run of g++."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def assert_golden_rounds(name, folder):
    model = load_model(golden_copy(name, folder, dtype=mx.float32))
    case, expected = golden_case(name), golden_tensors(name)
    sequence = Driver(model, case["input_ids"])
    for index, accepted in enumerate(case["round_accepted"]):
        drafts, logits = sequence.draft(3)
        assert_close(logits, expected["round_logits"][index])
        assert sequence.verify(drafts) == accepted
    assert sequence.tokens[:24] == case["greedy_tokens"]


def test_compiled_drafts_and_rollbacks_are_right_and_keep_no_weights_alive(tmp_path):
    gc.collect()
    before = mx.get_active_memory()
    assert_golden_rounds("qwen3_5_hf", tmp_path)
    gc.collect()
    mx.synchronize()
    assert mx.get_active_memory() - before < 50_000


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe"])
def test_other_families(name, tmp_path, uncompiled):
    assert_golden_rounds(name, tmp_path)


def test_a_batch_with_penalties_drafts_as_its_requests_do_alone(tmp_path, uncompiled):
    settings = golden_copy("qwen3_5_hf", tmp_path, dtype=mx.float32)
    prompt = golden_case("qwen3_5_hf")["input_ids"]
    sampling = SamplingParams(0.5, top_k=20, presence_penalty=0.3, frequency_penalty=0.2, seed=1)
    requests = [
        Request(str(n), prompt[n : n + 9], 12, sampling, n + 1, ignore_eos=True) for n in range(3)
    ]
    with engine_for(settings, context_drafts=False) as engine:
        alone = [engine.run(request) for request in requests]
        batched = [each.result() for each in together(engine, requests)]
        plain = engine.run(replace(requests[2], draft_block_size=0))
    assert plain.tokens == alone[2].tokens
    for one, other in zip(alone, batched, strict=True):
        assert one.tokens == other.tokens
        assert one.outcome.usage.accepted_by_depth == other.outcome.usage.accepted_by_depth


def test_drafts_leave_out_rare_tokens_unless_the_text_is_full_of_them(tmp_path, uncompiled):
    large, small = (
        tiny_model(tmp_path / str(n), vocab_size=100_000, hidden_size=32, num_hidden_layers=n)
        for n in (2, 1)
    )
    model = load_model(large.settings(head=str(small.folder)))

    def draftable(prompt):
        sequence = Driver(model, prompt)
        sequence.state.catch_up(sequence.state.backlog)
        return mx.isfinite(sequence.draft(1)[1][0])

    kept = draftable([*range(60), 70_000, 80_000])
    assert kept[:65_536].all()
    assert kept[-1024:].all()
    assert kept.sum().item() == 65_536 + 1024
    assert draftable([7, 70_000] * 15).all()


@pytest.mark.parametrize("window", [None, 5, 24])
@pytest.mark.parametrize(("rows", "heads", "calls"), [(8, 8, 1), (16, 8, 2), (9, 2, 2), (7, 20, 3)])
def test_a_round_stays_within_metals_vector_attention(rows, heads, calls, window, monkeypatch):
    def attend(queries, keys, *others, **options):
        sizes.append(queries.shape[2])
        return real(queries, keys, *others, **options)

    mx.random.seed(0)
    inputs = [mx.random.normal((1, *shape, 64)) for shape in ((heads, rows), (2, 30), (2, 30))]
    inputs += [AttentionOptions(0.2, window, mx.random.normal((heads,)))]
    whole, real, sizes = Operations().attention(*inputs), mx.fast.scaled_dot_product_attention, []
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attend)
    assert mx.allclose(backend.METAL.operations.attention(*inputs), whole, atol=1e-5)
    assert (len(sizes), max(sizes) <= 8, max(sizes) * heads // 2 <= 32) == (calls, True, True)

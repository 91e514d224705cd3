"""DFlash, DFlash2, DSpark and EAGLE-3. test_golden.py checks their rounds against PyTorch's."""

import io
import json
from dataclasses import replace
from random import Random

import mlx.core as mx
import pytest

from mtplxd import cpu
from mtplxd.drafters import layers
from mtplxd.drafters.config import LayerConfig, parse
from mtplxd.errors import ModelError
from mtplxd.loader.inspection import inspect
from mtplxd.loader.loading import load_model
from mtplxd.models import backend
from mtplxd.models.operations import GpuOperations
from mtplxd.settings import Settings
from tests.support.drafters import CONFIGS, LAYERS, random_pair
from tests.support.driver import Driver, assert_close, forward
from tests.support.models import (
    GOLDEN,
    edit_json,
    golden,
    golden_case,
    golden_copy,
    golden_tensors,
    rewrite,
)

DFLASH, DFLASH2 = "published/dflash_qwen3", "published/dflash2_qwen3_5"
DSPARK, EAGLE3 = "published/dspark_qwen3", "published/eagle3_llama"
TEXT = Random(0).choices(range(256), k=700)
WINDOW = 40
WINDOWED_TARGET = {
    "layer_types": ["sliding_attention", *["full_attention"] * 4],
    "sliding_window": 16,
}


@pytest.mark.parametrize(("name", "most"), [(DFLASH, 7), (DFLASH2, 7), (DSPARK, 7)])
def test_a_whole_block(name, most, tmp_path):
    model, expected = (
        load_model(golden_copy(name, tmp_path, dtype=mx.float32)),
        golden_tensors(name),
    )
    assert (model.info.depths.maximum, model.info.drafts_in_blocks) == (most, True)
    sequence = Driver(model, golden_case(name)["input_ids"])
    drafts, scores = sequence.draft(most)
    assert drafts == golden_case(name)["block_tokens"]
    assert_close(scores, expected["block_scores"])
    if name == DSPARK:
        assert_close(mx.concatenate(sequence.confidences), expected["block_confidence"])


def load(settings, *, native=True):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layers, "TRAINED_CONTEXT", WINDOW)
        if not native:
            patch.setattr(cpu, "active", lambda: False)
        return load_model(settings)


@pytest.fixture(scope="module", params=CONFIGS)
def settings(request, tmp_path_factory):
    return random_pair(tmp_path_factory.mktemp("pair"), request.param)


@pytest.fixture(scope="module")
def model(settings):
    return load(settings)


def after(model, *pieces):
    """A sequence that has read these, and is about to read token 9."""
    sequence = Driver(model, pieces[0])
    for piece in pieces[1:]:
        sequence.prefill(piece)
    sequence.tokens = [9]
    return sequence


def scores(sequence):
    return sequence.draft(sequence.model.info.depths.maximum)[1]


def test_the_native_kernels_agree_with_mlx_at_odd_sizes(settings, model):
    stock = load(settings, native=False)
    assert model.info.depths.maximum == len(scores(after(model, TEXT[:3]))) >= 6
    for length in (3, 90):
        assert_close(*(scores(after(each, TEXT[:length])) for each in (model, stock)), 1e-2)


def test_drafts_do_not_depend_on_how_the_text_was_read(model):
    sequence = after(model, TEXT[:70], *([token] for token in TEXT[70:75]))
    for start, count in [(75, 1), (76, 4), (80, 70)]:
        sequence.tokens = [TEXT[start]]
        scores(sequence)
        sequence.prefill(TEXT[start : start + count])
    sequence.tokens = [9]
    assert_close(scores(sequence), scores(after(model, TEXT[:150])))


def test_sequences_that_share_a_pass_draft_as_they_do_alone(model):
    lengths, depths = (5, 70, 33, 1), [2, model.info.depths.maximum, 1, 5]
    sequences, going, seen = (
        [after(model, TEXT[:n]) for n in lengths],
        [0, 1, 2, 3],
        [[], [], [], []],
    )

    passes = model.drafter.draft([each.state for each in sequences], [9] * 4, [None] * 4)
    sent = None
    while going:
        logits, _ = passes.send(sent)
        for index, row in zip(going, logits, strict=True):
            seen[index].append(row)
        places = [place for place, i in enumerate(going) if len(seen[i]) < depths[i]]
        going = [going[place] for place in places]
        sent = places, logits.argmax(axis=-1).astype(mx.int32)[mx.array(places, mx.int32)]
    for length, depth, rows in zip(lengths, depths, seen, strict=True):
        assert_close(mx.stack(rows), after(model, TEXT[:length]).draft(depth)[1])


@pytest.mark.parametrize("length", [None, 333, 20])
def test_a_copy_can_be_cut_far_behind_the_window(model, length):
    source = after(model, TEXT[:200], TEXT[200:330], TEXT[330:340])
    twin = after(model, [0]).go_on_from(source, length)
    end = (length or 340) + 2
    twin.prefill(TEXT[end - 2 : end])
    assert_close(scores(twin), scores(after(model, TEXT[:end])))
    assert_close(scores(source), scores(after(model, TEXT[:340])))


def test_a_drafter_sees_only_as_far_back_as_it_was_trained_to(model):
    hidden = forward(model, TEXT[:100], model.target.new_cache())

    def with_row_spoiled(row):
        state = model.drafter.new_state()
        state.observe(TEXT[:100], mx.where(mx.arange(100)[:, None] == row, -hidden, hidden))
        return next(model.drafter.draft([state], [9], [None]))[0]

    assert mx.array_equal(with_row_spoiled(100 - WINDOW - 1), with_row_spoiled(-1))
    assert not mx.array_equal(with_row_spoiled(100 - WINDOW + 1), with_row_spoiled(-1))


def test_a_gpus_draft_never_waits_for_the_device(settings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(backend, "CPU_STOCK", replace(backend.CPU_STOCK, operations=GpuOperations()))
        model = load(settings, native=False)
    sequence, drafts = after(model, TEXT[:70], TEXT[70:72]), []

    monkeypatch.setattr(mx, "eval", lambda *arrays: pytest.fail("a host sync"))
    passes = model.drafter.draft([sequence.state], [9], [sequence.cache])
    for _ in range(5):
        logits, _ = passes.send(([0], drafts[-1]) if drafts else None)
        drafts.append(logits.argmax(axis=-1).astype(mx.int32))
    assert graph_size(drafts[:1]) > 20  # Not even the first has been computed.


def graph_size(arrays):
    dot = io.StringIO()
    mx.export_to_dot(dot, *arrays)
    return dot.getvalue().count("shape=rectangle")


def test_nothing_piles_up_while_a_sequence_drafts_nothing(model):
    sequence, nodes = after(model, TEXT[:180]), []
    for token in TEXT[180:330]:
        sequence.prefill([token])
        mx.eval(sequence.logits)
        nodes.append(graph_size(sequence.state.arrays()))
        mx.eval(sequence.state.arrays())  # as the runner does in each step
        assert sequence.state.nbytes <= model.drafter.cache_bytes(sequence.cache.offset)
    assert max(nodes[75:]) <= max(nodes[:75]) + 10 < 100


@pytest.mark.parametrize("kind", ["dflash2", "eagle3"])
def test_beside_a_target_that_cannot_be_cut_the_cache_is_only_a_window(kind, tmp_path):
    model = load(random_pair(tmp_path, kind, **WINDOWED_TARGET))
    sequence, most = after(model, TEXT[:1]), model.drafter.cache_bytes(10**5)
    assert most == model.drafter.cache_bytes(10**4)
    for start in range(1, 700, model.backend.most_chunk):
        sequence.prefill(TEXT[start : start + model.backend.most_chunk])
        assert sequence.state.nbytes <= most
    sequence.tokens = [9]
    assert_close(scores(sequence), scores(after(model, TEXT)))


@pytest.mark.parametrize("native", [True, False], ids=["native", "stock"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_quantized_drafter_beside_a_quantized_target(kind, native, tmp_path):
    dense, packed = (random_pair(tmp_path / str(bits), kind, bits=bits) for bits in (None, 8))
    exact = load(dense, native=native)
    expected = after(exact, TEXT[:9]).draft(1)[1]
    for settings in dense, packed:
        model = load(
            settings.model_copy(update={"quantize": "8", "draft_lm_head": "full"}), native=native
        )
        assert model.info.weight_bytes < exact.info.weight_bytes / 2
        found = after(model, TEXT[:9]).draft(1)[1]
        offered = mx.isfinite(found + expected)  # DFlash2's weakest candidate may change.
        assert offered.sum() >= 4
        assert_close(mx.where(offered, found, 0), mx.where(offered, expected, 0), 0.3)


def test_a_target_with_no_adapter_can_be_tapped_too(tmp_path):
    gpt_oss = {
        "model_type": "gpt_oss",
        "num_hidden_layers": 6,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 16,
    }
    model = load(random_pair(tmp_path, "dflash", **gpt_oss))
    assert_close(scores(after(model, TEXT[:30], TEXT[30:33])), scores(after(model, TEXT[:33])))


def test_yarns_ramp_is_rounded_only_if_the_config_says_so():
    yarn = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}
    configs = (
        LAYERS | {"rope_theta": 150_000, "rope_scaling": yarn | {"truncate": each}}
        for each in (True, False)
    )
    rounded, exact = (parse(LayerConfig, each).rotation().frequencies(64) for each in configs)
    # It runs from pair 8.09 to pair 17.40, and not from 8 to 18.
    slowed = (12 - 8.0928) / (17.3980 - 8.0928)
    assert 1 / exact[12] == pytest.approx(150_000 ** (12 / 32) / (1 - slowed * 31 / 32), 1e-3)
    assert [i for i in range(32) if abs(exact[i] / rounded[i] - 1) > 1e-4] == [*range(9, 18)]


def test_eagle3_with_one_norm_over_all_the_auxiliary_states(tmp_path):
    """As gpt-oss's has. It drafts what the head without it does from states normed beforehand."""
    settings = golden_copy(EAGLE3, tmp_path, dtype=mx.float32)
    plain = load_model(settings)
    config = json.loads((tmp_path / "head/config.json").read_text())["transformer_layer_config"]
    width, hidden = config["hidden_size"], forward(plain, TEXT[:9], plain.target.new_cache())
    aux, gain = hidden[:, width:], mx.linspace(0.5, 2, 3 * width)
    normed = gain * aux / mx.sqrt((aux**2).mean(axis=-1, keepdims=True) + config["rms_norm_eps"])
    edit_json(tmp_path / "head/config.json", norm_before_fc=True)
    rewrite(tmp_path / "head/model.safetensors", lambda each: each | {"input_norm.weight": gain})

    def first_draft(model, states):
        state = model.drafter.new_state()
        state.observe(TEXT[:9], mx.concatenate([hidden[:, :width], states], axis=-1))
        return next(model.drafter.draft([state], [9], [None]))[0]

    assert_close(first_draft(load_model(settings), aux), first_draft(plain, normed))


def change(config, key, value):
    section, _, name = key.rpartition(".")
    (config[section] if section else config)[name] = value


@pytest.mark.parametrize(
    ("name", "key", "value", "reason"),
    [
        (DFLASH, "dflash_config.input_embedding_scale", 2.0, "input_embedding_scale to 2.0"),
        (DFLASH, "dflash_config.output_multiplier", 0.5, "output_multiplier to 0.5"),
        (DFLASH, "final_logit_softcapping", 30.0, "final_logit_softcapping to 30.0"),
        (DFLASH, "dflash_config.projector_type", "domino", "projector_type to 'domino'"),
        (DFLASH, "dflash_config.is_causal", True, "dflash_config.is_causal to True"),
        (DFLASH, "rope_is_neox_style", False, "rope_is_neox_style to False"),
        (DFLASH, "rope_scaling", {"rope_type": "longrope"}, "rope_type to 'longrope'"),
        (DFLASH, "hidden_act", "gelu", "hidden_act to 'gelu'"),
        (DFLASH, "speculators_model_type", "dflash", "dflash drafters in the speculators layout"),
        (DFLASH, "sliding_window", None, "no sliding_window is in use"),
        (DFLASH, "block_size", "many", "cannot have 'many' as block_size"),
        (DFLASH, "dflash_config.mask_token_id", None, "lacks mask_token_id"),
        (DFLASH, "dflash_config.mask_token_id", 320, "not in the vocabulary"),
        (DFLASH, "dflash_config.target_layer_ids", [1, 3, 8], "layer 8 .* another model"),
        (DFLASH, "num_target_layers", 36, "num_hidden_layers of 36 .* another model"),
        (DFLASH2, "architectures", ["DFlashDraftModel"], "dflash_config.conv_group_size to 16"),
        (DFLASH2, "rope_parameters.partial_rotary_factor", 0.25, "partial_rotary_factor"),
        (DFLASH2, "hidden_size", 128, "hidden_size of 128 .* another model"),
        (DSPARK, "markov_head_type", "gated", "markov_head_type to 'gated'"),
        (DSPARK, "markov_head_type", "rnn", "markov_head_type to 'rnn'"),
        (DSPARK, "sample_from_anchor", False, "sample_from_anchor to False"),
        (DSPARK, "architectures", ["Gemma4DSparkModel"], "architecture Gemma4DSparkModel"),
        (DSPARK, "enable_confidence_head", False, "the tensor confidence_head.proj"),
        (EAGLE3, "norm_before_fc", True, "lacks the tensor input_norm"),
        (EAGLE3, "fc_norm", True, "fc_norm to True"),
        (EAGLE3, "norm_output", True, "norm_output to True"),
        (EAGLE3, "target_hidden_size", 128, "target_hidden_size"),
        (EAGLE3, "transformer_layer_config.num_hidden_layers", 2, "num_hidden_layers to 2"),
        (EAGLE3, "transformer_layer_config.vocab_size", 999, "vocab_size of 999 .* another model"),
    ],
)
def test_a_variant_is_refused_by_name(name, key, value, reason, tmp_path):
    config = json.loads((GOLDEN / name / "head/config.json").read_text())
    change(config, key, value)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(GOLDEN / name / "head/model.safetensors")
    with pytest.raises(ModelError, match=f"Cannot use the head in .*{reason}"):
        load_model(golden(name, head=str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        (DFLASH, lambda t: t | {"layers.0.self_attn.sinks": mx.zeros(6)}, "self_attn.sinks"),
        (DSPARK, lambda t: t | {"embed_tokens.weight": t["lm_head.weight"]}, "another model"),
        (DSPARK, lambda t: t | {"lm_head.weight": t["embed_tokens.weight"]}, "its lm_head is not"),
        (EAGLE3, lambda t: {k.replace("layers.0", "midlayer"): t[k] for k in t}, "midlayer"),
        (EAGLE3, lambda t: t | {"d2t": t["d2t"] + 300}, "tokens that this model lacks"),
        (EAGLE3, lambda t: {k: t[k] for k in t if k != "d2t"}, "lacks a d2t"),
    ],
)
def test_tensors_that_do_not_belong_are_refused(name, damage, reason, tmp_path):
    settings = golden_copy(name, tmp_path)
    rewrite(tmp_path / "head/model.safetensors", damage)
    with pytest.raises(ModelError, match=reason):
        load_model(settings)


def test_a_model_that_describes_its_drafter_is_still_a_model(tmp_path):
    settings = golden_copy(DFLASH, tmp_path)
    edit_json(tmp_path / "target/config.json", dflash_config={"block_size": 8}, draft_vocab_size=9)
    assert inspect(settings.model, settings).head_status == "usable"


def test_the_layout_of_eagles_authors_is_not_taken_for_a_small_llama(tmp_path):
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "draft_vocab_size": 9,
        "num_hidden_layers": 1,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="EAGLE-3 in its authors' layout"):
        load_model(golden(EAGLE3, head=str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "off"),
    [
        (
            EAGLE3,
            {"fc_norm": False, "norm_output": False, "eagle_aux_hidden_state_layer_ids": None},
        ),
        (DSPARK, {"dflash_config": {"output_multiplier": 1.0}, "draft_vocab_size": 320}),
    ],
)
def test_a_variant_that_is_switched_off_is_no_variant(name, off, tmp_path):
    settings = golden_copy(name, tmp_path)
    edit_json(tmp_path / "head/config.json", **off, transformers_version="5.1", dtype="bfloat16")
    sequence = Driver(load_model(settings), golden_case(name)["input_ids"])
    assert sequence.draft(3)[0] == golden_case(name)["round_drafts"][0]


@pytest.mark.parametrize(
    ("name", "layout", "most"),
    [(DFLASH, "DFlash", 7), (DFLASH2, "DFlash2", 7), (DSPARK, "DSpark", 7), (EAGLE3, "EAGLE-3", 6)],
)
def test_inspect_knows_them_and_that_they_are_no_models(name, layout, most):
    settings = golden(name)
    report = inspect(settings.model, settings)
    assert (report.head_status, report.head_layout, report.depths.maximum) == (
        "usable",
        layout,
        most,
    )
    with pytest.raises(ModelError, match="is a head, not a model"):
        inspect(settings.head, Settings())

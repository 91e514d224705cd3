"""Which way a model is split, and why it is not."""

from dataclasses import dataclass

import mlx.core as mx
import pytest

from mtplxd import cpu
from mtplxd.distributed.splitting import split
from mtplxd.errors import ModelError
from mtplxd.loader.loading import load_model
from mtplxd.models.protocols import ForwardBatch, Span
from tests.support.models import golden, tiny_model


@dataclass(frozen=True)
class Ranks:
    """Stands in for MLX's group, up to the first collective call."""

    count: int

    def size(self):
        return self.count

    def rank(self):
        return 0


def share(settings, ranks, wanted="auto"):
    """Its name. The load is broken off there."""

    def cut(model):
        raise StopIteration(split(model, Ranks(ranks), wanted))

    with pytest.raises(StopIteration) as stopped:
        load_model(settings, cut)
    return stopped.value.value


@pytest.mark.parametrize(
    ("case", "ranks", "expected"),
    [
        ("glm4_moe", 2, "tensor 1/2"),
        ("glm4_moe", 3, "pipeline 1/3"),
        ("qwen3_next", 2, "pipeline 1/2"),
    ],
)
def test_auto_is_tensor_parallel_where_that_can_be(case, ranks, expected):
    assert share(golden(case), ranks) == expected


@pytest.mark.parametrize(
    ("case", "ranks", "wanted", "reason"),
    [
        ("glm4_moe", 3, "tensor", "4 heads of attention do not divide by 3. Try --split pipeline"),
        ("glm4_moe", 5, "auto", "do not divide by 5, and it has only 3 layers"),
        ("gemma4_dense", 2, "auto", "cannot shard its matrices, and mlx-lm has no pipeline"),
        ("qwen3_5_split_4bit", 2, "auto", "do not divide evenly .*Try --split pipeline"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_with_the_reason(case, ranks, wanted, reason):
    with pytest.raises(ModelError, match=f"cannot be split among {ranks} ranks: .*{reason}"):
        share(golden(case), ranks, wanted)


def test_a_model_of_another_type_is_refused(tmp_path):
    with pytest.raises(ModelError, match="cannot split its type"):
        share(tiny_model(tmp_path, model_type="phi3").settings(), 2)


def test_a_pipeline_refuses_a_drafter_that_reads_inner_layers(monkeypatch):
    for name in ("recv_like", "all_gather"):  # Loading builds one pass, and never runs it.
        monkeypatch.setattr(mx.distributed, name, lambda x, *_: x)
    with pytest.raises(ModelError, match="a pipeline keeps on other ranks"):
        load_model(golden("published/dflash2_qwen3_5"), lambda m: split(m, Ranks(2), "pipeline"))


@pytest.mark.skipif(not cpu.active(), reason="only the native kernels widen their activations")
@pytest.mark.parametrize("case", ["glm4_moe", "deepseek_v3"])
def test_a_quantized_share_halves_its_cache(case):
    settings, tokens = golden(case, quantize="8", head="none"), mx.arange(20)
    whole, halved = (load_model(settings, cut).target for cut in (None, lambda model: "all"))
    assert 2 * halved.cache_bytes(1000) == whole.cache_bytes(1000)
    one, other = (
        each.forward(ForwardBatch([Span(each.new_cache(), 20)], range(20), tokens))
        for each in (whole, halved)
    )
    assert 0 < mx.abs(one - other).max() < 0.05

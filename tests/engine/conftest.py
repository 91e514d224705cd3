import mlx.core as mx
import pytest

from tests.support.models import golden_copy, tiny_model


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Settings for three tiny float32 models with heads, one for each kind of cache."""
    folder = tmp_path_factory.mktemp("engine")
    return {
        "dense": tiny_model(folder / "dense", head=True).settings(),
        "hybrid": golden_copy("qwen3_next", folder / "hybrid", dtype=mx.float32),
        "window": golden_copy("gemma4_dense", folder / "window", dtype=mx.float32),
    }

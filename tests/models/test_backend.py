import os

from mtplxd.models.backend import CUDA, METAL


def test_cuda_gets_its_variables_unless_the_user_set_them(home, monkeypatch):
    chosen = {"MTPLX_HOME": str(home), "MLX_CUDA_USE_CUDNN_SDPA": "1"}
    monkeypatch.setattr(os, "environ", dict(chosen))
    METAL.prepare()
    assert os.environ == chosen
    CUDA.prepare()
    assert os.environ["MLX_CUDA_USE_CUDNN_SDPA"] == "1"
    assert os.environ["MLX_ENABLE_CACHE_THRASHING_CHECK"] == "0"
    assert os.environ["MLX_PTX_CACHE_DIR"].startswith(f"{home}/kernels/")
    del os.environ["MLX_CUDA_USE_CUDNN_SDPA"]
    CUDA.prepare()
    assert os.environ["MLX_CUDA_USE_CUDNN_SDPA"] == "0"

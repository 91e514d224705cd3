import mlx.core as mx
import pytest

from mtplxd import cpu


@pytest.fixture
def stock_kernels(monkeypatch):
    """Run on MLX's own operations and in the stored dtype, as on a Mac."""
    monkeypatch.setattr(cpu, "active", lambda: False)


@pytest.fixture(scope="module", autouse=True)
def no_compilation():
    # On a CPU each new compiled function costs a run of the C++ compiler.
    mx.disable_compile()
    yield
    mx.enable_compile()

import mlx.core as mx
import pytest

from mtplxd import cpu
from mtplxd.cpu.library import native, threads


@pytest.fixture(autouse=True)
def needs_kernels():
    if not cpu.active():
        pytest.skip("the native CPU kernels are not in use")
    mx.random.seed(0)  # for the weights of new layers


@pytest.fixture(scope="module", params=["avx512", "avxvnni", "avx2", "dotprod", "neon", "portable"])
def kernels(request):
    """The extension, set in turn to each variant that this processor runs."""
    if not cpu.active() or request.param not in native().variants():
        pytest.skip(f"the {request.param} kernels do not run here")
    native().configure(request.param, 2)
    yield native()
    native().configure(cpu.variant(), threads())

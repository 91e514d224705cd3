import pytest

from mtplxd import cpu


@pytest.fixture(params=["native", "mlx"])
def kernels(request, monkeypatch):
    if request.param == "mlx":
        monkeypatch.setattr(cpu, "active", lambda: False)
    elif not cpu.active():
        pytest.skip("the native CPU kernels are not in use")
    return request.param

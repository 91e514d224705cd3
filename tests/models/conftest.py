import pytest

from mtplxd import cpu
from tests.support.hub import local_hub


@pytest.fixture
def stock_kernels(monkeypatch):
    """Run on MLX's own operations and in the stored dtype, as on a Mac."""
    monkeypatch.setattr(cpu, "active", lambda: False)


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path / "hub-cache") as server:
        yield server

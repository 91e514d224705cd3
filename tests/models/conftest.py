import pytest

from mtplxd import cpu


@pytest.fixture
def stock_kernels(monkeypatch):
    """Run on MLX's own operations and in the stored dtype, as on a Mac."""
    monkeypatch.setattr(cpu, "active", lambda: False)

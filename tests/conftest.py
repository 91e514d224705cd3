import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# GPUs may multiply float32 with ten bits of mantissa, which the exactness tests would notice.
os.environ["MLX_ENABLE_TF32"] = "0"
# Each test has a home of its own, and must not compile CUDA's kernels anew there.
os.environ.setdefault("MLX_PTX_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "ptx"))

# The user's own settings must not reach any test, module-scoped fixtures included.
for name in [name for name in os.environ if name.upper().startswith("MTPLX_")]:
    del os.environ[name]


def _private_home():
    # A socket path holds about 100 bytes, which tmp_path can exceed.
    folder = Path(tempfile.mkdtemp(prefix="mtplx", dir="/tmp"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MTPLX_HOME", str(folder))
        yield folder
    shutil.rmtree(folder, ignore_errors=True)


shared_home = pytest.fixture(_private_home, scope="session", autouse=True, name="shared_home")
home = pytest.fixture(_private_home, autouse=True, name="home")

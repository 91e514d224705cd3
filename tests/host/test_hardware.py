import mlx.core as mx
import psutil
import pytest

from mtplxd.host.hardware import Hardware, detect, free_memory, total_memory


def test_memory_is_the_lowest_limit_of_the_processs_cgroups(tmp_path):
    assert total_memory(tmp_path) == psutil.virtual_memory().total
    files = {
        "proc/self/cgroup": "0::/user/service\n",
        "sys/fs/cgroup/user/memory.max": "4096\n",
        "sys/fs/cgroup/user/service/memory.max": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert total_memory(tmp_path) == 4096


@pytest.mark.parametrize(("backend", "key"), [("metal", "memory_size"), ("cuda", "total_memory")])
def test_a_gpu_is_named_by_mlx(monkeypatch, backend, key):
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": "Chip", key: 2**36})
    assert str(detect(backend)) == f"Chip, 64 GiB, {backend}"


def test_free_memory_leaves_out_the_weights():
    assert free_memory(Hardware("cpu-native", "Chip", 1000), 400) == 600
    assert free_memory(Hardware("cuda", "Chip", 1000), 4000) == 0

"""What this machine computes on, and the cores and memory that this process may use."""

import math
import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from mtplxd.schema.model import Backend

# The files with a cgroup's limit and use, in versions 2 and 1.
_CGROUP_FILES = {"memory.max": "memory.current", "memory.limit_in_bytes": "memory.usage_in_bytes"}


@dataclass(frozen=True)
class Hardware:
    """The device that runs the model."""

    backend: Backend
    chip: str  # such as "Apple M4 Pro" or "NVIDIA H100"
    memory_bytes: int

    def __str__(self) -> str:
        return f"{self.chip}, {self.memory_bytes / 2**30:.0f} GiB, {self.backend}"


def detect(backend: Backend) -> Hardware:
    if backend in ("metal", "cuda"):
        import mlx.core as mx

        device = mx.device_info()
        memory = device.get("memory_size") or device.get("total_memory") or total_memory()
        return Hardware(backend, str(device.get("device_name", "unknown GPU")), int(memory))
    cores = usable_cores() if sys.platform == "linux" else psutil.cpu_count(logical=False)
    return Hardware(backend, f"{_processor()} with {cores} cores", total_memory())


def total_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or its container's or service's limit if that is lower."""
    folders = _cgroup_folders(root, "memory")
    limits = [_read(folder / name) for folder in folders for name in _CGROUP_FILES]
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))])


def available_memory(root: Path = Path("/")) -> int:
    """What this process could still take, within the machine and within every limit on it."""
    available = psutil.virtual_memory().available
    for folder in _cgroup_folders(root, "memory"):
        for limit, used in _CGROUP_FILES.items():
            with suppress(OSError, ValueError):  # no such file, or "max"
                unused = int(_read(folder / limit)) - int(_read(folder / used))
                available = min(available, unused + _file_cache(folder))
    # The system counts mapped weights as cache that it may drop, but every step reads them.
    return max(0, available - _own_bytes(root / "proc/self/status", "RssFile"))


def huge_file_bytes() -> int:
    """How much of the files that this process has mapped is in huge pages."""
    return _own_bytes(Path("/proc/self/smaps_rollup"), "FilePmdMapped")


def _own_bytes(file: Path, name: str) -> int:
    return 1024 * sum(map(int, re.findall(rf"{name}:\s*(\d+) kB", _read(file))))


def free_memory(hardware: Hardware, weight_bytes: int) -> int:
    """The bytes that the loaded weights and other programs leave on the device."""
    free = max(0, hardware.memory_bytes - weight_bytes)
    return free if hardware.backend == "cuda" else min(free, available_memory())


def _file_cache(cgroup: Path) -> int:
    """The part of a cgroup's use that the kernel drops when memory is short."""
    counts = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    names = "active_file", "inactive_file"
    return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in names)


def _processor() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return " ".join(line.partition(":")[2].split())
    return platform.machine()


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores in this process's affinity, and no more than its cgroup's CPU quota."""
    siblings = root / "sys/devices/system/cpu"
    cores = {
        _read(siblings / f"cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: Path) -> list[int]:
    quotas = []
    for folder in _cgroup_folders(root, "cpu"):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(folder / "cpu.max") or version_1).partition(" ")
        if quota.isdigit() and period.isdigit():
            quotas.append(math.floor(int(quota) / int(period) + 0.25))
    return quotas


def _cgroup_folders(root: Path, controller: str) -> list[Path]:
    """This process's cgroups and their ancestors, whose limits all apply."""
    mount = root / "sys/fs/cgroup"
    folders = [mount, mount / controller]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            base = mount / controller if controllers else mount
            folders += [base / part for part in (path, *path.parents)]
    return folders


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""

"""What this machine computes on, and how much memory it has."""

import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from mtplxd.host.cores import cgroup_folders, usable_cores
from mtplxd.schema.model import Backend

# The files with a cgroup's limit and use, in versions 2 and 1.
_CGROUP_FILES = {"memory.max": "memory.current", "memory.limit_in_bytes": "memory.usage_in_bytes"}


@dataclass(frozen=True)
class Hardware:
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
    return min([psutil.virtual_memory().total, *_cgroup_limits(root)])


def available_memory(root: Path = Path("/")) -> int:
    """What this process could still take, within the machine and within every limit on it."""
    available = psutil.virtual_memory().available
    for folder in cgroup_folders(root, "memory"):
        for limit, used in _CGROUP_FILES.items():
            with suppress(OSError, ValueError):  # no such file, or "max"
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                available = min(available, room + _file_cache(folder))
    return available


def free_memory(hardware: Hardware, weight_bytes: int) -> int:
    """The bytes that the loaded weights and other programs leave on the device."""
    free = max(0, hardware.memory_bytes - weight_bytes)
    return free if hardware.backend == "cuda" else min(free, available_memory())


def _cgroup_limits(root: Path) -> list[int]:
    files = [folder / name for folder in cgroup_folders(root, "memory") for name in _CGROUP_FILES]
    limits = []
    for file in files:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(file.read_text()))
    return limits


def _file_cache(cgroup: Path) -> int:
    """The part of a cgroup's use that the kernel drops when it needs the room."""
    counts = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    names = "active_file", "inactive_file"
    return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in names)


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return platform.machine()

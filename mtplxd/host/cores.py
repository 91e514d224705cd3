"""How many threads can compute at once on Linux."""

import math
import os
from pathlib import Path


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
    for folder in cgroup_folders(root, "cpu"):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(folder / "cpu.max") or version_1).partition(" ")
        if quota.isdigit() and period.isdigit():
            quotas.append(math.floor(int(quota) / int(period) + 0.25))
    return quotas


def cgroup_folders(root: Path, controller: str) -> list[Path]:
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

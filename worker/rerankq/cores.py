"""The number of cores that this process can keep busy."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the controller's folder, and the files that hold a quota and then its period.
QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def usable_cores() -> int:
    """OMP_NUM_THREADS if that is set, or else what the process's affinity and CPU quota allow."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal() and int(chosen) > 0:
        return int(chosen)
    if not MEMBERSHIP.exists():
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas())])


def _quotas() -> Iterator[float]:
    """In cores, from the process's cgroup and those above it. A container sees only the top one."""
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in QUOTA_FILES.keys() & controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError):
                    files = [CGROUPS / controller / folder / name for name in QUOTA_FILES[controller]]
                    quota, period = " ".join(file.read_text() for file in files).split()
                    if quota.isdecimal():  # No limit is "max" or -1.
                        yield int(quota) / int(period)

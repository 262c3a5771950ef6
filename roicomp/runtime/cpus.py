"""How many CPUs this process is meant to use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cpus(root: Path = Path("/")) -> int:
    """The least of the process's CPUs, its cgroups' quotas and OMP_NUM_THREADS. `root` holds /proc."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(ValueError):  # a list has one number for each level of nesting
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    with suppress(OSError, ValueError):  # not Linux, or no /proc
        limits += map(_quota, _cgroups(root))
    return min(limit for limit in limits if limit > 0)


def _cgroups(root: Path) -> Iterator[Path]:
    """The folders of the process's CPU cgroups, and of those of their ancestors that it can see."""
    groups = {}
    for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in os.fsdecode((root / "proc/self/mountinfo").read_bytes()).splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind in groups and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container often mounts only its own part of the hierarchy. The kernel escapes \ and spaces.
            top, folder = (
                field.replace(r"\040", " ").replace(r"\134", "\\") for field in mount.split(" ")[3:5]
            )
            if groups[kind].is_relative_to(top):
                own = groups[kind].relative_to(top)
                yield from (root / folder.lstrip("/") / group for group in (own, *own.parents))


def _quota(cgroup: Path) -> int:
    """In CPUs, rounded up; not positive if there is none."""
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
        with suppress(OSError, ValueError):  # no quota is "max" in version 2, and -1 in version 1
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
            return math.ceil(int(quota) / int(period))
    return 0

"""The memory that this process may use."""

import math
import sys
from functools import cache
from pathlib import Path, PurePosixPath

import psutil


def usable_memory() -> int:
    """The least, in bytes, of the machine's memory and the limits set on this process."""
    return int(min(_physical_memory(), _free_address_space()))


@cache
def _physical_memory() -> float:
    return min(psutil.virtual_memory().total, cgroup_limit(Path("/")))


def cgroup_limit(root: Path) -> float:
    """The tightest limit of this process's control groups, as containers and schedulers set.

    Args:
        root: The folder that holds `proc` and `sys`.
    """
    limit = math.inf
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # A parent's limit binds too, and a container sees its own group at the mount's top.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            value = _text(mount / folder / name).strip()
            if value.isdigit():
                limit = min(limit, int(value))
    return limit


def _free_address_space() -> float:
    """What `ulimit -v` leaves. Libraries count against it, and torch maps gigabytes of them."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return math.inf
    return max(limit - psutil.Process().memory_info().vms, 0)


def _text(path: Path) -> str:
    """A file's content; empty if this system has no such file."""
    try:
        return path.read_text()
    except OSError:
        return ""

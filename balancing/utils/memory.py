"""Checks of available memory, so that a job that is too large fails before it allocates."""

import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from balancing.errors import InputError, Text

_UNCHECKED_BYTES = 2**26
_MAX_CACHE_BYTES = 2.6e9
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The controller's directory, the suffixes of its limit and usage files, and the prefix of the
# keys in memory.stat that include descendant cgroups.
_CGROUP_V2 = ".", "max", "current", ""
_CGROUP_V1 = "memory", "limit_in_bytes", "usage_in_bytes", "total_"


def get_available_bytes() -> float:
    """Return 80% of the free memory, under any resource limit and container limit."""
    import psutil

    free_bytes = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free_bytes.append(limit - used)
        free_bytes += _read_cgroup_free_bytes(usage.rss)
    return 0.8 * max(0, min(free_bytes))


def _read_cgroup_free_bytes(resident_bytes: int) -> Iterator[int]:
    """Yield the container's limit less the usage of all its processes, page cache excluded.

    The usage is at least this process's `resident_bytes`, even if the cgroup does not report it.
    """
    for directory, *names, prefix in (_CGROUP_V2, _CGROUP_V1):
        paths = (_CGROUP_ROOT / directory / f"memory.{name}" for name in (*names, "stat"))
        limit, usage, statistics = (path.read_text() if path.exists() else "" for path in paths)
        if limit.strip().isdigit():
            # The file LRU lists hold the reclaimable cache. They exclude shared memory and tmpfs.
            cache = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", statistics, re.MULTILINE)
            yield int(limit) - max(resident_bytes, int(usage or 0) - sum(map(int, cache)))


def fits_in_memory(byte_count: float) -> bool:
    return byte_count <= _UNCHECKED_BYTES or byte_count <= get_available_bytes()


def should_cache(byte_count: float) -> bool:
    """Return whether to store an array of this size rather than recompute it block by block."""
    return byte_count <= _MAX_CACHE_BYTES and fits_in_memory(byte_count)


def count_cacheable_items(count: int, compute_bytes: Callable[[int], float]) -> int:
    """Return `count`, or a smaller number of items whose bytes satisfy `should_cache`."""
    while count and not should_cache(compute_bytes(count)):
        count = 49 * count // 50
    return count


def check_memory(byte_count: float, job: Text, remedy: Text) -> None:
    """Raise an `InputError` that names `job` and ends with `remedy` if the bytes do not fit."""
    if not fits_in_memory(byte_count):
        raise InputError(
            t"{job} needs about {byte_count / 1e9:,.1f} GB of memory, but "
            t"{get_available_bytes() / 1e9:,.1f} GB is available. {remedy}"
        )

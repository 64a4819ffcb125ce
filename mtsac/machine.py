"""Finds out how many CPUs and how much memory this process may use, and which packages are installed."""

import ctypes
import os
import platform
import resource
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# The environment variables that set the size of the numerical libraries' thread pools.
THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def usable_cpus() -> int:
    """Return the smallest of the CPU affinity, the container's quota, the Slurm allocation and a sweep's share."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += [quota // period for quota, period in _cgroup_limits("", "cpu.max")]
    for name in ("MTSAC_CPUS", "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        if (allocated := os.environ.get(name, "")).isdecimal():
            limits.append(int(allocated))
    return max(1, min(limits))


def usable_memory() -> int:
    """Return the bytes of memory that the machine, this process's cgroups and `ulimit -v` and `-d` all allow."""
    limits = [int(psutil.virtual_memory().total)]
    limits += [
        limit for (limit,) in _cgroup_limits("", "memory.max") + _cgroup_limits("memory", "memory.limit_in_bytes")
    ]
    taken = psutil.Process().memory_info()
    for kind, used in ((resource.RLIMIT_AS, taken.vms), (resource.RLIMIT_DATA, getattr(taken, "data", 0))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(max(limit - used, 0))
    return min(limits)


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse.

    Otherwise glibc returns an update's large temporary arrays to the system, and every update pays for page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD in malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 256 * 2**20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)


def package_version(name: str) -> str:
    try:
        return metadata.version(name)
    except (metadata.PackageNotFoundError, ValueError):
        return "not installed"


def package_versions(*more: str) -> dict[str, str]:
    """Return the versions of Python, of mtsac's main dependencies and of `more` packages."""
    names = ("mtsac", "torch", "numpy", "gymnasium", *more)
    return {"python": platform.python_version()} | {name: package_version(name) for name in names}


def _cgroup_limits(controller: str, file: str) -> list[list[int]]:
    """Read the numbers in a limit file of this process's cgroup, and of each cgroup above it.

    In cgroups version 2, `controller` is "".
    """
    limits = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # the file is missing, or it says "max"
                    limits.append([int(word) for word in (CGROUPS / controller / group / file).read_text().split()])
    return limits


def state_folder() -> Path:
    """Return the folder for the files that this user's commands keep outside any run."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "mtsac")

"""What this process may use, and what it runs on."""

import os
import platform
from importlib import metadata
from pathlib import Path

import psutil

SIMULATORS = ("metaworld", "mujoco")
THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def usable_cpus() -> int:
    """The least of the CPU affinity, the container's quota and the Slurm allocation."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if len(quota := _cgroup_numbers("cpu.max")) == 2:
        limits.append(quota[0] // quota[1])
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        if (allocated := os.environ.get(name, "")).isdecimal():
            limits.append(int(allocated))
    return max(1, min(limits))


def usable_memory() -> int:
    """In bytes."""
    return min([int(psutil.virtual_memory().total), *_cgroup_numbers("memory.max")])


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("mtsac", "torch", "numpy", "gymnasium", *SIMULATORS):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return versions


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # no such limit, or "max"
        return []

"""This machine's CPUs, memory and GPUs, found without importing Ray or torch."""

import ctypes
import math
import os
import sys
from pathlib import Path
from typing import Any

from shardwork.inference.backends.base import Backend
from shardwork.jobs.executors.sizing import Node

_CGROUP = Path("/sys/fs/cgroup")
# The rest is for the driver, the shards and the system.
_MEMORY_SHARE = 0.7


def this_machine(cgroup: Path = _CGROUP) -> Node:
    """The CPUs and the memory that workers may use, within a container's limits."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _numbers(cgroup, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    allowed = max(quota[0] // quota[1], 1) if len(quota) == 2 else math.inf
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = min([physical, *_numbers(cgroup, "memory.max", "memory/memory.limit_in_bytes")])
    return Node(cpus=min(cpus or 1, allowed), memory=_MEMORY_SHARE * memory)


def has_visible_gpu() -> bool:
    """Whether there is an NVIDIA GPU that this process may use. Ray asks the same library."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles"):
        return False
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    if nvml.nvmlInit_v2() != 0:
        return False
    count = ctypes.c_uint()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    nvml.nvmlShutdown()
    return count.value > 0


def why_no_gpu(backend: Backend[Any]) -> str | None:
    """What keeps a backend from this machine's GPUs, although Ray would count them."""
    return "Apple's GPU is not supported" if sys.platform == "darwin" else backend.why_no_gpu()


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """The numbers in those files that exist. No limit is written as `max`, or as -1."""
    files = [cgroup / name for name in names if os.access(cgroup / name, os.R_OK)]
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]

"""Memory and device handling: out-of-memory errors, overflow, malloc tuning and GPU faults."""

import ctypes
import importlib.util
import logging
import os
import platform
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

NOT_FINITE = "the model's output is not finite; try backend.dtype: float32"

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MALLOC_THRESHOLD_BYTES = 512 << 20

# The libraries below torch report it in their own ways.
_OUT_OF_MEMORY = re.compile(
    r"CUDA.*out of memory|cudaErrorMemoryAllocation|CU[A-Z_]+_ALLOC(ATION)?_FAILED"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory"
)
_BATCHES_TO_GROW = 8
_GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg", "/dev/dri/")

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")

_log = logging.getLogger(__name__)


class AdaptiveBatcher:
    """A batch runner that halves its batch size when memory runs out, and later grows it back.

    It waits twice as long each time that growing has failed.
    """

    def __init__(self, size: int) -> None:
        self.size = self._max_size = size
        self._patience = _BATCHES_TO_GROW
        self._batches = 0
        """At this size."""
        self._has_grown = False

    def map(
        self, model: Callable[[Sequence[_Input]], list[_Output]], items: Sequence[_Input]
    ) -> list[_Output]:
        """Call `model` on the items in batches, and return its outputs in order."""
        outputs: list[_Output] = []
        while batch := items[len(outputs) : len(outputs) + self.size]:
            try:
                outputs += model(batch)
            except Exception as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                self._shrink(len(batch))
            else:
                self._count_success()
        return outputs

    def _shrink(self, failed_size: int) -> None:
        if self._has_grown and self._batches < self._patience:
            self._patience *= 2
        self.size, self._batches, self._has_grown = failed_size // 2, 0, False
        _log.warning(
            "Memory ran out. For now, the model gets %d inputs in place of %d.",
            self.size,
            failed_size,
        )

    def _count_success(self) -> None:
        self._batches += 1
        if self._batches >= self._patience and self.size < self._max_size:
            self.size, self._batches, self._has_grown = min(2 * self.size, self._max_size), 0, True


def open_gpu() -> None:
    """Set torch up for a GPU."""
    import torch

    # cuDNN's attention builds a plan for each new shape, and lengths vary from batch to batch.
    torch.backends.cuda.enable_cudnn_sdp(False)


@cache
def why_torch_has_no_gpu() -> str | None:
    """What keeps the installed torch from any GPU, found without importing it."""
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin):
        return None
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if build.get("cuda") or build.get("hip"):
        return None
    return f"torch {build['__version__']} is built without CUDA"


def has_left_gpu_closed() -> bool:
    """Whether this process is known to have opened no GPU's device, in any framework."""
    descriptors = list(Path("/proc/self/fd").glob("*"))
    targets = (os.path.realpath(descriptor) for descriptor in descriptors)
    return bool(descriptors) and not any(target.startswith(_GPU_DEVICES) for target in targets)


def keep_freed_memory() -> None:
    """Stop glibc from handing each large activation back to the system.

    The next layer would fault the pages in again, which costs a convolutional model on a CPU
    over a tenth of its time.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, _MALLOC_THRESHOLD_BYTES)


def require_finite(values: "Tensor") -> "Tensor":
    """Return `values`, or raise FloatingPointError if any is NaN or infinite."""
    if not values.isfinite().all():
        raise FloatingPointError(NOT_FINITE)
    return values


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether host or GPU memory ran out, without importing torch."""
    if isinstance(error, MemoryError):
        return True
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def gpu_is_broken() -> bool:
    """Return whether this process's CUDA context is unusable.

    After a device-side assert every CUDA call fails, until the process ends.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False

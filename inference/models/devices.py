"""Memory and device handling: out-of-memory errors, overflow, malloc tuning and GPU faults."""

import ctypes
import platform
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

NOT_FINITE = "the model's output is not finite; try backend.dtype: float32"

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MALLOC_THRESHOLD_BYTES = 512 << 20

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")


class AdaptiveBatcher:
    """A batch runner that halves its batch size, for good, on each out-of-memory error."""

    def __init__(self, size: int) -> None:
        self.size = size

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
                self.size = len(batch) // 2
        return outputs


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
    return torch is not None and isinstance(error, torch.OutOfMemoryError)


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

"""A worker's memory and device: reusing it, running out of it, overflow, and a broken GPU."""

import ctypes
import platform
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

NOT_FINITE = "the model's output is not finite; try backend.dtype: float32"

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 512 << 20

_Given = TypeVar("_Given")
_Got = TypeVar("_Got")


class Batches:
    """Calls a model in batches, which stay half as large each time it runs out of memory."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map(
        self, model: Callable[[Sequence[_Given]], list[_Got]], items: Sequence[_Given]
    ) -> list[_Got]:
        answers: list[_Got] = []
        while batch := items[len(answers) : len(answers) + self.size]:
            try:
                answers += model(batch)
            except Exception as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                self.size = len(batch) // 2
        return answers


def keep_freed_memory() -> None:
    """Stop glibc from handing each large activation back to the system.

    The next layer would fault the pages in again, which costs a convolutional model on a CPU
    over a tenth of its time.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, _KEPT_BYTES)


def require_finite(values: "Tensor") -> "Tensor":
    if not values.isfinite().all():
        raise FloatingPointError(NOT_FINITE)
    return values


def is_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError) if torch else MemoryError)


def gpu_is_broken() -> bool:
    """After a device-side assert every CUDA call fails, until the process ends."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False

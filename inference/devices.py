"""What an error says about the worker itself. A worker that has not loaded torch never does."""

import sys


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

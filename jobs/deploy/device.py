"""Chooses the device of a served model, and says which it is."""

import sys
import warnings
from typing import NamedTuple

from shardwork.connectors.errors import SetupError
from shardwork.jobs.executors.machine import has_visible_gpu


class Device(NamedTuple):
    """Where a served model runs."""

    is_gpu: bool
    description: str


def choose_device(gpus: float | None, *, expects_gpu: bool) -> Device:
    """The device for `resources.gpus_per_worker`. Raises SetupError if a GPU asked for is unusable.

    A model that `expects_gpu` is torch's, and takes one unasked. A user's class places itself.
    """
    if gpus == 0:
        return Device(False, "CPU, since resources.gpus_per_worker is 0")
    is_usable, detail = _find_gpu(with_torch=expects_gpu or "torch" in sys.modules)
    if is_usable and (gpus or expects_gpu):
        return Device(True, f"GPU, {detail}")
    if is_usable:
        return Device(False, f"as the class chooses. It may use the GPU, {detail}")
    if gpus:
        raise SetupError(
            f"resources.gpus_per_worker asks for a GPU, but {detail}. Serve it on a GPU whose "
            "driver fits the model's CUDA, or set resources.gpus_per_worker to 0."
        )
    return Device(False, f"CPU, since {detail}")


def _find_gpu(*, with_torch: bool) -> tuple[bool, str]:
    """Whether there is a usable GPU, with its name or the reason why not."""
    if with_torch:
        import torch

        # torch tells of a driver that is too old only by a warning.
        with warnings.catch_warnings(record=True, action="always") as caught:
            if torch.cuda.is_available():
                return True, torch.cuda.get_device_name(0)
    if not has_visible_gpu():
        return False, "no NVIDIA GPU is visible"
    if not with_torch:
        return True, "cuda:0"
    if not torch.version.cuda:
        return False, f"torch {torch.__version__} is built without CUDA"
    said = "".join(f" ({warning.message})" for warning in caught[:1])
    return False, f"torch for CUDA {torch.version.cuda} cannot use this machine's GPU driver{said}"

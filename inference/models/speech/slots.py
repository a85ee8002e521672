"""Continuous batching: a decoder's slots, which are refilled as their windows finish.

Tokens stay on the device. The host reads them every few steps, and only then changes the slots.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from shardwork.connectors.heartbeat import beat
from shardwork.inference.models.graphs import StepGraphs

# Reading a token makes the host wait for the GPU. Between reads, finished rows waste compute.
_GPU_STEPS_PER_READ = 8
# Filling slots has a cost of its own, so it waits until this share of them is free.
_SHARE_TO_REFILL = 0.25
_MIN_GPU_ROWS = 8


class Decoding(Protocol):
    """One window's tokens so far."""

    finished: bool

    def add(self, *step: float) -> None:
        """Take its row of a step's output."""


D = TypeVar("D", bound=Decoding)


class Slots(ABC, Generic[D]):
    """The state of up to `count` windows, in tensors that never move. Active ones come first."""

    def __init__(self, count: int, outputs: int, device: torch.device) -> None:
        self.count = count
        self._is_cpu = device.type == "cpu"
        self._steps_per_read = 1 if self._is_cpu else _GPU_STEPS_PER_READ
        self._output = torch.zeros(count, outputs, device=device)
        self._graphs = StepGraphs(device)

    def decode(self, windows: Sequence[D]) -> None:
        """Run until all have finished. With the longest first, few slots idle at the end."""
        waiting = deque(windows)
        active: list[D] = []
        while waiting or active:
            free = min(self.count - len(active), len(waiting))
            if free and free >= min(len(waiting), _SHARE_TO_REFILL * self.count):
                new = [waiting.popleft() for _ in range(free)]
                self._fill(slice(len(active), len(active) + free), new)
                active += new
            self._advance(active)
            active = self._drop_finished(active)

    @abstractmethod
    def _fill(self, slots: slice, windows: Sequence[D]) -> None: ...

    @abstractmethod
    def _step(self, rows: int, *sizes: int) -> None:
        """Advance the first so many slots, and write their `_output`. Some may be idle."""

    @abstractmethod
    def _tensors(self) -> Sequence[Tensor]:
        """All that a slot holds, by slot."""

    def _prepare_steps(self, active: Sequence[D]) -> tuple[int, ...]:
        """Returns the `sizes` for the steps up to the next read."""
        return ()

    def _padded(self, size: int, smallest: int, largest: int) -> int:
        """On a GPU, sizes are rounded up to few values, since each needs a graph of its own."""
        if not self._is_cpu:
            size = max(size, smallest)
            grain = 2 ** max(size.bit_length() - 2, 0)
            size = math.ceil(size / grain) * grain
        return min(size, largest)

    def _advance(self, active: Sequence[D]) -> None:
        beat()
        shape = (self._padded(len(active), _MIN_GPU_ROWS, self.count), *self._prepare_steps(active))
        outputs = []
        for _ in range(self._steps_per_read):
            self._graphs.run(self._step, *shape)
            outputs.append(self._output[: len(active)].clone())
        for window, steps in zip(active, torch.stack(outputs, dim=1).tolist(), strict=True):
            for step in steps:
                if not window.finished:
                    window.add(*step)

    def _drop_finished(self, active: list[D]) -> list[D]:
        """Move the last windows into the slots of those that have finished."""
        left = sum(not window.finished for window in active)
        holes = [slot for slot in range(left) if active[slot].finished]
        if holes:
            last = [slot for slot in range(left, len(active)) if not active[slot].finished]
            for hole, slot in zip(holes, last, strict=True):
                active[hole] = active[slot]
            targets, sources = torch.tensor([holes, last], device=self._output.device)
            for tensor in self._tensors():
                tensor[targets] = tensor[sources]
        return active[:left]


class SlotsInUse(Generic[D]):
    """Keeps a decoder's slots and graphs between calls: as many as they need, up to a limit."""

    def __init__(self, build: Callable[[int], Slots[D]], limit: int) -> None:
        self._build = build
        self._limit = limit
        self._slots: Slots[D] | None = None

    def decode(self, windows: Sequence[D]) -> None:
        needed = min(1 << (len(windows) - 1).bit_length(), self._limit)
        if not self._slots or self._slots.count < needed:
            # The old ones make room first.
            self._slots = None
            self._slots = self._build(needed)
        self._slots.decode(windows)

    @contextmanager
    def freed_on_error(self) -> Iterator[None]:
        """An error may be for lack of memory, or may leave values in them that are not finite."""
        try:
            yield
        except BaseException:
            self._slots = None
            raise

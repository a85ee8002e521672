"""Times models that are loaded and warm, each as one single-threaded process per core."""

import multiprocessing
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import psutil

from shardwork.inference.models.cpu import cpu_name, this_cpu

Model = Callable[[Sequence[Any]], list[Any]]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_loaded: list[Model] = []


@dataclass
class Lap:
    seconds: float = 0
    """Summed over the processes."""
    answers: list[Any] = field(default_factory=list)
    memory: int = 0
    """The most bytes that one process had to itself after a chunk."""


def machine() -> str:
    """The CPU, and the instructions that fast mode may choose."""
    kinds = "; ".join(this_cpu().describe(precision) for precision in ("int8", "bfloat16"))
    return f"{CORES} cores of {cpu_name()}: {kinds}."


def race(
    contenders: Mapping[str, Callable[[], Model]], items: Sequence[Any], chunk: int
) -> dict[str, Lap]:
    """The contenders take turns every few chunks, so a drift in the machine's speed hits all."""
    chunks = [items[start : start + chunk] for start in range(0, len(items), chunk)]
    laps, names = {name: Lap() for name in contenders}, list(contenders)
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {}
        for name, load in contenders.items():
            setup = (load, items[:1], spawn.Barrier(CORES))
            pools[name] = stack.enter_context(ProcessPoolExecutor(CORES, spawn, _start, setup))
            list(pools[name].map(time.sleep, [0.1] * CORES))
        for start in range(0, len(chunks), CORES):
            for name in names:
                for seconds, answers, memory in pools[name].map(
                    _timed, chunks[start : start + CORES]
                ):
                    laps[name].seconds += seconds
                    laps[name].answers += answers
                    laps[name].memory = max(laps[name].memory, memory)
            names.reverse()
    return laps


def _start(load: Callable[[], Model], sample: Sequence[Any], all_warm: Any) -> None:
    _loaded.append(load())
    _loaded[0](sample)
    all_warm.wait(600)


def _timed(items: Sequence[Any]) -> tuple[float, list[Any], int]:
    began = time.perf_counter()
    answers = _loaded[0](items)
    return time.perf_counter() - began, answers, psutil.Process().memory_full_info().uss

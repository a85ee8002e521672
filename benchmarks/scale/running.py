"""Runs a contender as a whole process, and reads back what it wrote."""

import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pyarrow.compute as pc
import pyarrow.dataset as ds
import yaml

from tests.support import servers
from tests.support.loopback import ROOT

LATENCY = 0.03
_LONGEST_SECONDS = 1800


class Run(NamedTuple):
    seconds: float
    driver_bytes: int
    all_bytes: int
    """The peak memory of all its processes together, with shared pages counted once."""


def measure(
    command: Sequence[object], enough: Callable[[], bool] = lambda: False, weigh: bool = False
) -> Run:
    """`enough` is asked twice a second, and the process is interrupted when it says so."""
    began, driver, together, stopped = time.perf_counter(), 0, 0, False
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=ROOT)
        try:
            while True:
                with suppress(psutil.TimeoutExpired):
                    status = process.wait(0.5)
                    break
                with suppress(psutil.Error):
                    driver = max(driver, process.memory_info().rss)
                    family = [process, *process.children(recursive=True)] if weigh else []
                    together = max(together, sum(one.memory_full_info().pss for one in family))
                if not stopped and (stopped := enough()):
                    process.send_signal(signal.SIGINT)
                if time.perf_counter() - began > _LONGEST_SECONDS:
                    raise subprocess.TimeoutExpired(str(command), _LONGEST_SECONDS)
        finally:
            with suppress(psutil.Error):
                process.terminate()
        if status and not stopped:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
    return Run(time.perf_counter() - began, driver, together)


def shardwork(
    corpus: object, output: Path, model: str, unit_rows: int | None = None, **options: Any
) -> list[object]:
    job = {
        "task": "predict" if model.endswith("Words") else "transcribe",
        "input": {"uri": str(corpus), "id": "id" if model.endswith("Words") else None},
        "output": str(output),
        "resources": {"unit_rows": unit_rows},
        "backend": {"class": f"benchmarks.scale.models:{model}", "options": options},
    }
    path = output.with_suffix(f".{model}.yaml")
    path.write_text(yaml.safe_dump(job))
    return [sys.executable, "-m", "shardwork", "run", path]


def answers(output: Path) -> tuple[int, float]:
    """The count and the sum of an output's answers. The output is deleted."""
    column = ds.dataset(output).to_table(["answer"])["answer"]
    shutil.rmtree(output)
    return pc.count(column).as_py(), round(pc.sum(column).as_py(), 2)


def slow_store(kind: str, number: object) -> AbstractContextManager[str]:
    port = servers.free_port()
    command = [sys.executable, "-m", "benchmarks.scale.stores", kind, port, number, LATENCY]
    return servers.serving(list(map(str, command)), port, cwd=ROOT)

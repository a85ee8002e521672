"""A progress bar on a terminal, and a plain line every so often anywhere else."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self, TextIO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from shardwork.connectors.text import counted
from shardwork.jobs.monitoring.logs import printable
from shardwork.jobs.output.counts import RowCounts

_LINE_SECONDS = 15


class Progress(logging.Handler):
    """The display of a run's progress. As a log handler, it keeps messages out of the bar."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(logging.INFO)
        self._console = Console(
            file=stream, force_jupyter=False, force_terminal=stream.isatty(), soft_wrap=True
        )
        self._stage = "Starting"
        self._planned: Callable[[], tuple[int, bool]] = lambda: (0, False)
        self._surplus = 0
        """How many more rows there have been than the plan had estimated."""
        self._done = 0
        self._failed = 0
        self._began = time.monotonic()
        self._advanced_at = self._began
        self._logged_at: dict[str, float] = {}
        self._ended = threading.Event()
        self._live = Live(
            console=self._console,
            get_renderable=self._bar,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> Self:
        logger = logging.getLogger("shardwork")
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        if self._console.is_interactive:
            self._live.start()
        else:
            threading.Thread(target=self._print_lines, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._live.stop()
        logging.getLogger("shardwork").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        # In an outage every request logs the same opening sentence.
        message = record.getMessage()
        now = time.monotonic()
        opening = message.partition(". ")[0]
        if now - self._logged_at.get(opening, -_LINE_SECONDS) >= _LINE_SECONDS:
            self._logged_at[opening] = now
            self._print(message)

    def stage(self, name: str) -> None:
        """Show this in place of the count, until rows are committed."""
        self._stage = name

    def begin(self, planned: Callable[[], tuple[int, bool]], workers: str) -> None:
        """Start counting. `planned` returns the rows so far, and whether they are all."""
        self._planned = planned
        self._began = time.monotonic()
        self._stage = ""
        self._surplus = self._done = self._failed = 0
        rows, known = planned()
        what = counted(rows, "row") if known else f"the first {counted(rows, 'row')}"
        self._print(f"Running {what} on {workers}.")

    def advance(self, processed: RowCounts, expected: int) -> None:
        """Count committed rows. `expected` is what the plan had estimated for them."""
        self._surplus += processed.rows - expected
        self._done += processed.rows
        self._failed += processed.failed
        self._advanced_at = time.monotonic()
        self._stage = ""

    def _line(self) -> str:
        if self._stage:
            return f"{self._stage}..."
        total, known = self._total()
        line = f"{self._done:,}/{total:,}{'' if known else '+'} rows, {self._failed:,} failed"
        if not self._done:
            return f"{line}, {timedelta(seconds=round(time.monotonic() - self._began))} so far"
        rate = self._done / (self._advanced_at - self._began)
        line += f", {rate:,.1f} rows/s" if rate < 100 else f", {rate:,.0f} rows/s"
        if not known:
            return f"{line}, listing"
        return f"{line}, {timedelta(seconds=round((total - self._done) / rate))} left"

    def _total(self) -> tuple[int, bool]:
        rows, known = self._planned()
        return max(rows + self._surplus, self._done), known

    def _bar(self) -> RenderableType:
        grid = Table.grid(padding=(0, 1))
        bar = ProgressBar(
            self._total()[0] or None, self._done, width=max(self._console.width // 4, 5)
        )
        grid.add_row(bar, Text(self._line()))
        return grid

    def _print_lines(self) -> None:
        while not self._ended.wait(_LINE_SECONDS):
            self._print(self._line())

    def _print(self, message: str) -> None:
        self._console.print(Text(printable(message)))

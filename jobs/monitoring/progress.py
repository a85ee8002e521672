"""A progress bar on a terminal, and a plain line every so often anywhere else."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Self, TextIO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from shardwork.connectors.text import counted
from shardwork.jobs.monitoring.log_messages import showing_messages
from shardwork.jobs.monitoring.logs import printable
from shardwork.jobs.monitoring.notebook import NotebookBar, in_notebook
from shardwork.jobs.monitoring.streams import lossy
from shardwork.jobs.output.counts import RowCounts

_LINE_SECONDS = 15
_NOTEBOOK_SECONDS = 0.5
# A run is waiting once no row has landed for this many of its usual pauses, within these bounds.
_WAITING_PAUSES = 3
_WAITING_SECONDS = (20, 600)


class Progress:
    """The display of a run's progress. While it is entered, it shows Shardwork's log messages."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream = stream
        self._clock = clock
        file = lossy(stream)
        self._console = Console(
            file=file, force_jupyter=False, force_terminal=file.isatty(), soft_wrap=True
        )
        self._stage = "Starting"
        self._planned: Callable[[], tuple[int, bool]] = lambda: (0, False)
        self._surplus = 0
        """How many more rows there have been than the plan had estimated."""
        self._done = 0
        self._failed = 0
        self._began = self._clock()
        self._advanced_at = self._began
        self._squared_pauses = 0.0
        self._undo = ExitStack()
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
        self._undo.enter_context(showing_messages(self._stream, self._print))
        if in_notebook():
            self._show_in_notebook()
        elif self._console.is_interactive:
            self._live.start()
        else:
            threading.Thread(target=self._print_lines, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._live.stop()
        self._undo.close()

    def stage(self, name: str) -> None:
        """Show this in place of the count, until rows are committed."""
        self._stage = name

    def begin(self, planned: Callable[[], tuple[int, bool]], workers: str) -> None:
        """Start counting. `planned` returns the rows so far, and whether they are all."""
        self._planned = planned
        self._began = self._advanced_at = self._clock()
        self._squared_pauses = 0.0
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
        now = self._clock()
        self._squared_pauses += (now - self._advanced_at) ** 2
        self._advanced_at = now
        self._stage = ""

    def line(self) -> str:
        if self._stage:
            return f"{self._stage}..."
        total, known = self._total()
        line = f"{self._done:,}/{total:,}{'' if known else '+'} rows, {self._failed:,} failed"
        now, elapsed = self._clock(), self._advanced_at - self._began
        if not (self._done and elapsed):
            return f"{line}, {_duration(now - self._began)} so far"
        # Weighted by their length, since many workers may commit at once after one long pause.
        usual_pause = self._squared_pauses / elapsed
        least, most = _WAITING_SECONDS
        if now - self._advanced_at > min(max(_WAITING_PAUSES * usual_pause, least), most):
            return f"{line}, waiting {_duration(now - self._advanced_at)} for the next rows"
        rate = self._done / elapsed
        line += f", {rate:,.1f} rows/s" if rate < 100 else f", {rate:,.0f} rows/s"
        if not known:
            return f"{line}, listing"
        return f"{line}, {_duration((total - self._done) / rate)} left"

    def _total(self) -> tuple[int, bool]:
        rows, known = self._planned()
        return max(rows + self._surplus, self._done), known

    def _bar(self) -> RenderableType:
        grid = Table.grid(padding=(0, 1))
        bar = ProgressBar(
            self._total()[0] or None, self._done, width=max(self._console.width // 4, 5)
        )
        grid.add_row(bar, Text(self.line()))
        return grid

    def _show_in_notebook(self) -> None:
        bar = NotebookBar()

        def update() -> None:
            while not self._ended.wait(_NOTEBOOK_SECONDS):
                bar.show(self._done, self._total()[0], self.line())

        # The first one is made on the cell's own thread, so that it belongs to this cell.
        bar.show(0, 0, self.line())
        thread = threading.Thread(target=update, daemon=True)
        thread.start()
        self._undo.callback(bar.clear)
        self._undo.callback(thread.join)

    def _print_lines(self) -> None:
        while not self._ended.wait(_LINE_SECONDS):
            self._print(self.line())

    def _print(self, message: str) -> None:
        self._console.print(Text(printable(message)))


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))

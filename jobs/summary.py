"""What a command reports about an output."""

from typing import Any

from pydantic import BaseModel

from shardwork.connectors.text import counted, money


class Summary(BaseModel):
    """The state of an output. `summary.rows` and `summary["rows"]` are the same."""

    output: str = ""
    rows: int = 0
    succeeded: int = 0
    failed: int = 0
    causes: dict[str, int] = {}
    examples: dict[str, str] = {}
    """One failed row for each cause, with its message."""
    versions: dict[str, int] = {}
    """The rows of each model version, oldest first. A run that is stopped leaves it empty."""
    processed: int = 0
    """Rows done by this call."""
    pending: int = 0
    """Planned rows that are not written yet. An estimate for large plain JSONL files."""
    complete: bool = False
    running: bool = False
    """For `status`: a run holds the output, or held it when it died on another machine."""
    rate: float | None = None
    seconds_left: float | None = None
    """For `status`, while a run holds the output: rows a second, and the time for those pending."""
    seconds: float = 0.0
    requests: int = 0
    throttled: int = 0
    """Requests that this call sent to an endpoint, and how many of them it throttled."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    """What all runs on the output have used and spent, for rows that were sent again too."""
    cost_reserved: float = 0.0
    """What calls in flight, or lost in a crash, may have cost besides. It counts as spent."""
    truncated: int = 0
    """Texts of this call that were longer than the model reads."""
    limited_by: str | None = None
    bottleneck: str | None = None
    model_idle: float | None = None
    """The stage that limited this call, and the share of the workers' time with no model call."""
    passed_over: dict[str, int] = {}
    """Files that the listing skipped, by reason."""
    changed: list[str] = []
    removed: list[str] = []
    warnings: list[str] = []
    error: str | None = None
    """Why the exit status is not 0."""
    log: str | None = None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def headline(self) -> str:
        """The state of the output, in one line."""
        state = "Complete" if self.complete else "Running" if self.running else "Not complete"
        pending = f", {self.pending:,} pending" if self.pending else ""
        return (
            f"{state}: {counted(self.rows, 'row')} in {self.output} "
            f"({self.succeeded:,} succeeded, {self.failed:,} failed{pending})."
        )

    def spending(self) -> str | None:
        """What all runs have used and spent, as a sentence."""
        parts = []
        if self.input_tokens:
            parts.append(f"{self.input_tokens:,} input and {self.output_tokens:,} output tokens")
        if self.cost or self.cost_reserved:
            parts.append(f"a cost of {money(self.cost)}")
        if self.cost_reserved:
            parts.append(f"up to {money(self.cost_reserved)} more for calls with no known reply")
        return f"Spent in all runs: {', '.join(parts)}." if parts else None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What Jupyter shows."""
        lines = [self.headline()]
        if self.seconds:
            lines.append(f"This call did {counted(self.processed, 'row')} in {self.seconds:g} s.")
        if self.truncated:
            lines.append(f"It truncated {counted(self.truncated, 'text')}.")
        lines += filter(None, [self.spending()])
        for cause, count in self.causes.items():
            lines.append(f"  {count:>7,} {cause}, such as {self.examples[cause]}")
        printer.text("\n".join(lines))

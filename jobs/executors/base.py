"""The interface of an executor, which runs the workers somewhere."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from shardwork.jobs.executors.requirements import NodeRequirements
from shardwork.jobs.executors.sizing import InsufficientResources, Node, Pool
from shardwork.jobs.messages import (
    Abort,
    Outcomes,
    PartialResult,
    RunContext,
    UnitOutcome,
    WorkItem,
    usage_of,
)


class Executor(ABC):
    """Runs work items in workers, and runs again those whose worker dies."""

    can_grow = False
    """Whether there may be other nodes, now or later."""
    streams = True
    """Whether results arrive while work is still being sent. If not, all is paid for up front."""
    starved = 0.0
    """The share of the last run's time in which workers could take work, and none was ready."""

    @abstractmethod
    def nodes(self) -> list[Node]: ...

    @abstractmethod
    def run(self, context: RunContext, work_items: Iterable[WorkItem], pool: Pool) -> Outcomes:
        """One outcome per work item, as they finish. Closing the generator stops the workers."""

    def wait_for_capacity(  # noqa: B027
        self, lacking: Callable[[], InsufficientResources | None], timeout: float
    ) -> None:
        """If it can grow: wait until nothing is `lacking`."""

    def probe(self, requirements: NodeRequirements) -> None:  # noqa: B027
        """If it can grow: raise SetupError if another node cannot run the job."""


def drain(
    outcomes: Iterator[UnitOutcome], started_units: Callable[[], set[str]]
) -> Iterator[UnitOutcome]:
    """Pass outcomes on. When the whole run stops, first collect what the other workers hold.

    So no answer that has been paid for is lost. The first PartialResult comes last.
    """
    finished: set[str] = set()
    for first in outcomes:
        if isinstance(first, PartialResult):
            break
        finished.add(getattr(first, "unit", ""))
        yield first
    else:
        return
    running = started_units() - finished - {first.unit}
    usage = first.usage
    while running and (outcome := next(outcomes, None)) and not isinstance(outcome, Abort):
        usage = max(usage, usage_of(outcome))
        running.discard(getattr(outcome, "unit", ""))
        if not isinstance(outcome, PartialResult):
            yield outcome
        elif outcome.result:
            yield outcome.result
    yield replace(first, usage=usage)

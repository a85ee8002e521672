"""The protocol between the engine and a backend. A backend knows nothing of Ray or Parquet.

The driver builds a `Backend` from its settings, checks it and reads its `Profile`. Each worker
opens a `Runner`, and gives it one shard's `Items` after another.

Every backend's module is imported to read a job file, so it imports numpy, pyarrow and SDKs late.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from pydantic import Field, PrivateAttr

from shardwork.connectors.errors import FatalError, RowError
from shardwork.connectors.ratelimit.coordinator import Quota, Usage
from shardwork.connectors.ratelimit.limiter import CoordinatorLink
from shardwork.connectors.stores.client import Stores
from shardwork.inference.pinned_files import FilesPin, PinnedFiles
from shardwork.inference.rows import Answers, Preprocessor
from shardwork.inference.settings import ServingLimits, SettingsWithSecrets
from shardwork.inference.unit_size import UnitSize

if TYPE_CHECKING:
    import pyarrow as pa

    from shardwork.inference.endpoints.requests import StagedRow
    from shardwork.inference.tasks.base import Task


UNRECORDED = "unrecorded"
"""The precision of an output of release 0.1.0, in which it followed from the device alone."""


class BackendSettings(SettingsWithSecrets):
    """The `backend` section of a job. A subclass gives `type` its one value, and has `build`."""

    type: str
    version: str | None = Field(
        None,
        description="Free text, by which `status` and `report` count rows. Change it when the "
        "model behind an endpoint changes.",
    )
    _pins: dict[str, FilesPin] = PrivateAttr({})
    _precision: str | None = PrivateAttr(None)

    @abstractmethod
    def build(self, context: BackendContext) -> Backend[Any]:
        """Make the backend. This is cheap, and imports no optional package."""

    def with_defaults(self, task: Task) -> Self:
        """The settings with the defaults that depend on the task."""
        return self

    @property
    def names_speakers(self) -> bool:
        """Whether its `segments` have a `speaker`."""
        return False

    def with_word_times(self) -> Self:
        """The settings for a job that has speakers, with word times if a setting gives them."""
        return self

    def check_task(self, task: Task, media_field: str | None) -> None:
        """Raise ValueError if these settings cannot run the task."""

    def check_budget(self, task: Task, media_field: str | None) -> None:
        """Raise ValueError unless a call's cost has a known bound, as `limits.max_cost` needs."""
        raise ValueError("limits.max_cost is only for an online endpoint with a backend.price")

    def paths(self) -> dict[str, str]:
        """The settings that name files which workers read, by their dotted names."""
        return {}

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """As pydantic's, but `update` may also have the dotted names that `paths` gives."""
        fields: dict[str, Any] = {}
        for name, value in (update or {}).items():
            field, is_dotted, key = name.partition(".")
            if is_dotted:
                fields[field] = {**fields.get(field, getattr(self, field)), key: value}
            else:
                fields[field] = value
        return super().model_copy(update=fields, deep=deep)

    def with_pins(self, pins: Mapping[str, FilesPin]) -> Self:
        """The settings for a run's workers, which load only the files that the driver pinned."""
        settings = self.model_copy()
        settings._pins = dict(pins)
        return settings

    def pin_of(self, setting: str) -> FilesPin | None:
        return self._pins.get(setting)

    def with_precision(self, precision: str | None) -> Self:
        """The settings for an output that keeps to one precision, which may be UNRECORDED."""
        settings = self.model_copy()
        settings._precision = precision
        return settings


@dataclass(frozen=True)
class BackendContext:
    """What a backend is told of the rest of its job."""

    task: Task
    media_field: str | None = None
    reads_records: bool = False
    """Whether rows come from record files, and are not whole media files."""
    limits: ServingLimits = field(default_factory=ServingLimits)
    stores: Stores = field(default_factory=Stores)
    folder: str = "."
    """The driver's current directory, where the user's modules are."""
    requires_gpu: bool = False
    """Whether the job asks for a GPU, and would not merely take one."""
    quotes_rows: bool = True
    """Whether a message may quote a reply, which a step or `drop` may be there to remove."""
    objects: Mapping[str, bytes] = field(default_factory=dict)
    """The pickles of the classes that workers cannot import."""

    @property
    def has_media(self) -> bool:
        return self.task.has_media(self.media_field)

    @property
    def plain_preprocessor(self) -> Preprocessor:
        """Makes the items that a user's class gets."""
        from shardwork.inference.media.records import DecodingPreprocessor

        preprocessor = self.task.media.preprocessor(self.limits)
        if self.task.has_given_kind and self.media_field:
            return DecodingPreprocessor(preprocessor, self.media_field)
        return preprocessor


@dataclass(frozen=True)
class Profile:
    """What the engine may know of a backend in order to schedule it."""

    is_remote: bool = False
    """The model runs elsewhere. Workers mostly wait, and reserve no CPU or GPU."""
    may_use_gpu: bool = False
    """A GPU on this machine is a reason to run on Ray, which gives it to a worker."""
    expects_gpu: bool = False
    """The model is meant for a GPU, so a cluster is given some, or warns that it has none."""
    max_gpus: float = math.inf
    """How many GPUs one worker can use."""
    workers_per_preprocessor: int = 1
    """How many workers one preprocessing process keeps busy."""
    concurrent_shards: int = 1
    """How many shards one runner is given at once, each from its own thread."""
    takes_records: bool = False
    """An item is the row's record, unchanged."""
    has_plain_items: bool = False
    """Its items are those of a user's class, so steps need not read the rows again."""
    stores_input: bool = False
    """Its answers hold the input itself, in place of the task's columns."""

    quota: Quota | None = None
    """The limits on its calls, if each is paid for. The workers share them."""
    rows_per_call: int = 1
    overload_advice: str | None = None
    """What to tell the user if calls mostly waited for the concurrency limit."""
    staging: str | None = None
    """Where it stages requests, if a cloud job answers them all later."""

    fields: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)
    """By setting, the fields of a record that it reads, and whether each is required."""
    modules: tuple[str, ...] = ()
    """The user's modules that it imports."""
    packages: tuple[str, ...] = ()
    """The optional packages that a container needs for it."""


@dataclass(frozen=True)
class BackendCheck:
    """What the driver learns of a backend without loading its model."""

    columns: Sequence[pa.Field] = ()
    """The columns beyond the task's own."""
    input_schema: pa.Schema | None = None
    """The fields that it reads, if it takes records as record batches."""
    pin: str | None = None
    """The hub commit that later runs keep to."""
    memory: int = 0
    """Roughly the bytes that one worker needs on a CPU, where that is known."""
    settings: BackendSettings | None = None
    """For this run's workers, where the check has found out more than the job says."""


class ControlRow(NamedTuple):
    """A row to try in place of one that has failed. Its answer is thrown away."""

    items: Any
    """A batch of one, as `Items.take` gives it."""
    is_known_good: bool


@dataclass(frozen=True)
class WorkerEnv:
    """What a worker gives the runner that it opens."""

    pin: str | None
    threads: int
    gpu: bool
    row_timeout: float
    outage_timeout: float
    has_success: bool
    """Whether the output held a success when the run began."""
    fail_fast: bool
    """Whether the run stops if its first rows all fail."""
    quota: Quota
    rate_link: CoordinatorLink
    """The way to the coordinator that shares out that quota."""
    find_controls: Callable[[], Iterator[ControlRow]]
    """Yields a few rows that have succeeded, and then untried ones from all over the corpus."""
    staging_folder: str | None = None
    """For a batch service: where this run's requests go."""


class Items(Protocol):
    """The preprocessed rows of one shard, each known by its position."""

    @property
    def name(self) -> str:
        """A label that no other shard of the run has."""

    def rows(self) -> list[int]:
        """The rows that need an answer."""

    def batches(self, size: int) -> Iterator[Sequence[int]]:
        """The same rows, in the batches and the order in which a model should get them."""

    def take(self, rows: Sequence[int], fresh: bool = False) -> Any:
        """Their items: a list, or a record batch if the backend has an `input_schema`.

        Ask for `fresh` ones on a second try, since a model may have changed its records.
        """


class CrashGuard(Protocol):
    """What a runner calls a model through, so that a fault is blamed on the right rows."""

    def run(
        self, call: Callable[[Any], Any], items: Items, batch_size: int
    ) -> Iterator[tuple[Sequence[int], Any]]:
        """Yield batches of rows with the call's result, and rows at fault with their RowError."""


class Answered(NamedTuple):
    """Rows that have succeeded."""

    rows: Sequence[int]
    answers: Answers


class Failed(NamedTuple):
    """A row that has failed."""

    row: int
    error: RowError


class Staged(NamedTuple):
    """A row whose requests wait for a cloud job."""

    row: int
    requests: StagedRow


class SavePoint:
    """The outcomes so far have been paid for, so they are to be stored before the shard ends."""


RowOutcome = Answered | Failed | Staged | SavePoint


class RunStopping(FatalError):
    """The whole run is stopping. The outcomes given so far are kept."""


class Runner(ABC):
    """A backend opened in one worker."""

    answers_any_row: ClassVar[bool] = True
    """Whether it can be asked about a row from outside its shard."""

    @abstractmethod
    def run(self, items: Items, guard: CrashGuard) -> Iterator[RowOutcome]:
        """Yield the rows' outcomes in any order. Raises FatalError if no row can succeed.

        Only with `RunStopping` may a row be left without one. It then stays pending.
        """

    @property
    def usage(self) -> Usage:
        """The calls that the whole run has made so far."""
        return Usage()

    def close(self) -> None:  # noqa: B027
        """Release its connections and threads."""


S = TypeVar("S", bound=BackendSettings)


@dataclass(frozen=True)
class Backend(ABC, Generic[S]):
    """The model or service that answers rows. Only `open` has no default."""

    settings: S
    context: BackendContext

    @property
    def profile(self) -> Profile:
        return Profile()

    def files(self) -> list[PinnedFiles]:
        """The files at each of the settings' `paths`."""
        paths = {f"backend.{name}": path for name, path in self.settings.paths().items()}
        return [
            PinnedFiles(self.context.stores, setting, path, self.settings.pin_of(setting))
            for setting, path in paths.items()
        ]

    def require_packages(self) -> None:
        """Raise SetupError if this machine lacks a package or a module that the backend needs."""

    def check(self, pin: str | None) -> BackendCheck:
        """Raise SetupError if the backend cannot work. It makes no paid call."""
        return BackendCheck()

    def precision(self, pin: str | None, gpu: bool) -> str | None:
        """The precision that a new output records and keeps, if the backend chooses one."""
        return None

    def why_no_gpu(self) -> str | None:
        """What keeps the model from any GPU of this machine, if anything is known to."""
        return None

    def unit_size(self, workers: int, gpu: bool) -> UnitSize:
        """How many rows make some seconds of work for one of so many workers."""
        return replace(self.context.task.unit_size(gpu, self.context.has_media), workers=workers)

    def preprocessor(self, pin: str | None) -> Preprocessor:
        """What turns rows into this backend's items."""
        return self.context.plain_preprocessor

    @abstractmethod
    def open(self, env: WorkerEnv) -> Runner:
        """Load the model, or connect to the service."""

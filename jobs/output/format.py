"""Formats 1 and 2: everything that is stored in an output folder, key by key.

What a release has stored must open in every later one, so no name or layout here may change. The
classes that the rest of the code holds can change freely, since only this module serialises them.

    part-<unit>.parquet   COMMON_COLUMNS, `input_*`, the task's, `raw_text`, then those declared
    key=value/part-...    in format 2, which is only for partitioned outputs
    .input/               the frame that was given in Python
    _SUCCESS              empty; written last, and removed before any change
    .set-aside/           what `verify --repair` has moved
    _shardwork/           `job.json`, the files named below, and `report.html`

A few stored things are spelled where they are made, and the golden outputs guard them too:

    the names of parts                        connectors/parts.py
    a file's version                          each store's driver
    a record's position, and `BREAKS_OFF`     each input format
    a row's `source`                          source_column.py
    a task's columns                          its `TASK`
    a prepared part's columns                 inference/media/kinds.py
    a batch service's staged files and keys   inference/backends/staging_runner.py
"""

import base64
import gzip
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import pyarrow as pa
from pydantic import BaseModel, TypeAdapter

from shardwork.connectors.cloud_batch.service import CloudJobSpec, CloudJobStatus
from shardwork.connectors.endpoints.calls import Call
from shardwork.connectors.formats.base import Split
from shardwork.connectors.ratelimit.budget import Spending
from shardwork.connectors.secrets import HIDDEN
from shardwork.inference.endpoints.requests import Chunk, RowRequest, StagedRow
from shardwork.inference.pinned_files import FilesPin
from shardwork.inference.rows import RowInput
from shardwork.inference.steps.base import StepPins
from shardwork.jobs.config.job import task_reading
from shardwork.jobs.config.load import with_setting
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.summary import Summary

if TYPE_CHECKING:
    from shardwork.inference.tasks.base import Task

FORMAT = 1
PARTITIONED_FORMAT = 2

PLAN = "plan/"
OPEN = "open/"
"""An empty file for each unit that has been begun. Its part, if any, lacks rows."""
INTENT = "intent.json"
COUNTS = "tallies.json"
VERSIONS = "versions.json"
THROUGHPUT = "effort.json"
SUMMARY = "summary.json"
LAST_RUN = "last-run.json"
HISTORY = "history/"
RUNS = "runs/"
"""A folder for each live run, with its CLAIM, its HEARTBEAT and its staged parts."""
CLAIM = "claim"
HEARTBEAT = "beat"
SAVED = "saved-"
SPENDING = "spending/"
"""A file for each worker that has called a priced or token-counting endpoint."""
BATCH = "batch/"
BATCH_RECORD = f"{BATCH}batch.json"

COMMON_COLUMNS = pa.schema(
    [
        ("id", pa.string()),
        ("source", pa.string()),
        ("error", pa.string()),
        ("error_message", pa.string()),
        ("processed_at", pa.timestamp("us", "UTC")),
    ]
)
IDENTITY = b"shardwork.output"
"""The key, in each part's schema metadata, whose value tells one output from another."""


def unit_name(segment: int, index: int) -> str:
    return f"{segment:05d}-{index:06d}"


def segment_of(unit: str) -> int:
    return int(unit.partition("-")[0])


# job.json. The field names of these classes are its keys.

Differences = dict[str, tuple[Any, Any]]
"""The old and the new value of each setting that differs."""

CONTENT = " (content)"
CODE = " (code)"
"""After a setting's name, these name the fingerprint of the files or the code that it points to."""


class StoredPin(BaseModel):
    """The files that a setting pointed to. `inference/pinned_files.py` makes both digests."""

    stamp: str
    content: str


class SettingsChange(BaseModel):
    """A change of settings, of the model's files or of the user's code that a run let through."""

    at: datetime
    settings: Differences


class StoredJob(BaseModel):
    """The job that an output was made with."""

    format: int = FORMAT
    settings: dict[str, Any]
    """By dotted name, with defaults resolved and secrets removed. Also the digests of CODE."""
    defaulted: list[str]
    """The settings that the user left unset. Later releases keep to their stored values."""
    with_secrets: list[str] = []
    """The settings from which a secret was removed."""
    commit: str | None = None
    """The model's pinned hub commit."""
    step_commits: dict[str, str] = {}
    """Those of the steps' models, by name and revision."""
    precision: str | None = None
    """What a local model computes in, on every node. Release 0.1.0 recorded none."""
    arrow_schema: str
    schema_before_drop: str | None = None
    changes: list[SettingsChange] = []
    files: dict[str, StoredPin] = {}
    """By setting, the model's files. Release 0.1.0 recorded none."""
    changing_columns: bool = False
    """Some parts, which hold only failed rows, may still have the columns of an earlier job."""
    upstream: str | None = None
    """The IDENTITY of `input.output`."""
    id_is_path: bool = False
    """Whether an `input.id` with a dot may be a path. In release 0.1.0 it was always a key."""
    has_spending: bool = False
    """Whether any run may have written to SPENDING."""

    @property
    def partition_by(self) -> list[str]:
        return list(self.settings.get("partition_by", ()))

    @property
    def code(self) -> dict[str, str]:
        """The digests of the user's modules, for `backend`, `clean` and `steps`."""
        return {
            key.removesuffix(CODE): digest
            for key, digest in self.settings.items()
            if key.endswith(CODE)
        }

    @property
    def fingerprints(self) -> dict[str, str]:
        """Those of the files and the code, under the keys that they have in `changes`."""
        contents = {key + CONTENT: pin.content for key, pin in self.files.items()}
        return contents | {key + CODE: digest for key, digest in self.code.items()}

    @property
    def columns(self) -> pa.Schema:
        return _decode_schema(self.arrow_schema)

    @property
    def full_columns(self) -> pa.Schema:
        """With those that are dropped."""
        return _decode_schema(self.schema_before_drop or self.arrow_schema)

    @property
    def step_pins(self) -> StepPins:
        files = {key: FilesPin(pin.stamp, pin.content) for key, pin in self.files.items()}
        return StepPins(self.step_commits, files)

    @property
    def task(self) -> "Task":
        keys = ("input.kind", "input.media", "input.text")
        return task_reading(self.settings["task"], *map(self.settings.get, keys))

    @property
    def is_prepared(self) -> bool:
        """Whether `prepare` made this output."""
        return bool(self.settings["backend.type"] == "prepare")

    def nested_settings(self) -> dict[str, Any]:
        """The settings as a job file has them, without those that were only a secret."""
        nested: dict[str, Any] = {}
        for key, value in self.settings.items():
            if key == "storage":
                value = {
                    prefix: {name: one for name, one in section.items() if one != HIDDEN}
                    for prefix, section in value.items()
                }
            if value != HIDDEN and not key.endswith(CODE):
                nested = with_setting(nested, key, value)
        return nested


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def encode_job(job: StoredJob) -> bytes:
    optional = (
        "files",
        "changing_columns",
        "precision",
        "step_commits",
        "schema_before_drop",
        "upstream",
        "id_is_path",
        "has_spending",
    )
    unused = {key for key in optional if not getattr(job, key)}
    return job.model_dump_json(indent=1, exclude=unused).encode()


def decode_format(data: bytes) -> int:
    """The format number, which is all that can be read of a later format's job.json."""
    number: int = json.loads(data)["format"]
    return number


def decode_job(data: bytes) -> StoredJob:
    return StoredJob.model_validate_json(data)


# plan/NNNNNNNN.json.gz: two lines of JSON, so that the header can be read without the units.

Units = dict[str, list[Split]]

UNCOMPARED = "?"
"""The accepted version of a file whose records are yet to be compared with the output's rows."""


@dataclass(frozen=True)
class SegmentHeader:
    """What one segment changes in the plan. Once stored, a segment never changes."""

    listed: bool
    """Whether all of a listing is in the plan by now."""
    rows: dict[str, int | None] = field(default_factory=dict)
    """The rows of its new units, or of earlier ones that lose files. None for one that goes."""
    remainders: dict[str, Split | None] = field(default_factory=dict)
    """Of each file that it splits, the rest that is in no unit yet."""
    dropped: list[str] = field(default_factory=list)
    """Files that leave all earlier units, along with their rows."""
    accepted: dict[str, str] = field(default_factory=dict)
    """Newer versions of files that no longer count as a change."""
    closed: list[str] = field(default_factory=list)
    """Units that are done with the rows that their parts have."""


def segment_file(number: int) -> str:
    return f"{PLAN}{number:08d}.json.gz"


def encode_segment(header: SegmentHeader, units: Units) -> bytes:
    first = {
        "listed": header.listed,
        "rows": header.rows,
        "uncut": {uri: rest and _encode_split(rest) for uri, rest in header.remainders.items()},
        "dropped": header.dropped,
        "accepted": header.accepted,
        **({"closed": header.closed} if header.closed else {}),
    }
    second = {unit: list(map(_encode_split, splits)) for unit, splits in units.items()}
    text = f"{json.dumps(first)}\n{json.dumps(second, separators=(',', ':'))}\n"
    return gzip.compress(text.encode(), compresslevel=1)


def decode_segment_header(file: BinaryIO) -> SegmentHeader:
    stored = json.loads(gzip.GzipFile(fileobj=file).readline())
    return SegmentHeader(
        listed=stored["listed"],
        rows=stored["rows"],
        remainders={uri: rest and _decode_split(rest) for uri, rest in stored["uncut"].items()},
        dropped=stored["dropped"],
        accepted=stored["accepted"],
        closed=stored.get("closed", []),
    )


def decode_segment_units(data: bytes) -> Units:
    stored = json.loads(gzip.decompress(data).partition(b"\n")[2])
    return {unit: list(map(_decode_split, splits)) for unit, splits in stored.items()}


def _encode_split(s: Split) -> tuple[Any, ...]:
    stored = s.source_uri, s.size, s.version, s.format, s.rows, s.start, s.end, s.first_row
    return stored if s.only is None else (*stored, s.only, s.revision)


def _decode_split(stored: list[Any]) -> Split:
    uri, size, version, format, rows, start, end, first_row, *selection = stored
    only, revision = selection or (None, 0)
    return Split(
        uri=uri,
        size=size,
        version=version,
        format=format,
        rows=rows,
        start=start,
        end=end,
        first_row=first_row,
        only=only,
        revision=revision,
    )


# intent.json


class Intent(NamedTuple):
    """A change of several steps, recorded before its first so that the next run can finish it."""

    overwrite: bool = False
    purge: tuple[str, ...] = ()
    """The units whose parts hold rows of files that have left the plan."""


def encode_intent(intent: Intent) -> bytes:
    return json.dumps({"overwrite": True} if intent.overwrite else {"purge": intent.purge}).encode()


def decode_intent(data: bytes) -> Intent:
    stored = json.loads(data)
    return Intent(bool(stored.get("overwrite")), tuple(stored.get("purge", ())))


# tallies.json: a cache of each part's counts, with the version of the part that was counted.

_COUNTS = TypeAdapter(RowCounts)


def encode_counts(parts: Mapping[str, tuple[str, RowCounts]]) -> bytes:
    stored = {
        unit: {
            "version": version,
            "tally": {"rows": counts.rows, "causes": counts.causes, "examples": counts.examples},
        }
        for unit, (version, counts) in parts.items()
    }
    return json.dumps(stored).encode()


def decode_counts(data: bytes) -> dict[str, tuple[str, RowCounts]]:
    parts = {}
    for unit, stored in dict(json.loads(data)).items():
        tally = stored["tally"]
        counts = _COUNTS.validate_python(
            {key: tally[key] for key in ("rows", "causes", "examples")}
        )
        parts[unit] = stored["version"], counts
    return parts


# versions.json: a cache, in an output whose model has changed.


class EarlierRows(NamedTuple):
    """The rows that were written before the newest model took over."""

    until: datetime
    parts: dict[str, tuple[str, list[int]]]
    """For each unit that has any: its part's version, and its rows of each earlier model."""


_EARLIER_ROWS = TypeAdapter(EarlierRows)


def encode_earlier_rows(earlier: EarlierRows) -> bytes:
    return json.dumps({"until": earlier.until.isoformat(), "parts": earlier.parts}).encode()


def decode_earlier_rows(data: bytes) -> EarlierRows:
    return _EARLIER_ROWS.validate_json(data)


# last-run.json


class RunBaseline(NamedTuple):
    """What the output held before the last run that had work. The rest is that run's."""

    segments: int = 0
    """The units of so many segments were done, except for these:"""
    unfinished: Mapping[str, RowCounts] = {}


def encode_baseline(baseline: RunBaseline) -> bytes:
    units = {unit: [counts.rows, counts.causes] for unit, counts in baseline.unfinished.items()}
    return json.dumps({"segments": baseline.segments, "unfinished": units}).encode()


def decode_baseline(data: bytes) -> RunBaseline:
    stored = json.loads(data)
    units = {unit: RowCounts(*counts) for unit, counts in dict(stored["unfinished"]).items()}
    return RunBaseline(int(stored["segments"]), units)


# effort.json, summary.json and history/<start>-<run>.json


class Throughput(NamedTuple):
    """The totals of the runs that came to their end."""

    rows: int = 0
    seconds: float = 0


def encode_throughput(throughput: Throughput) -> bytes:
    return json.dumps({"rows": throughput.rows, "seconds": throughput.seconds}).encode()


def decode_throughput(data: bytes) -> Throughput:
    stored = json.loads(data)
    return Throughput(rows=int(stored["rows"]), seconds=float(stored["seconds"]))


def encode_summary(summary: Summary) -> bytes:
    """The summary with the keys of `--json`. Shardwork never reads it back."""
    return summary.model_dump_json(indent=1).encode()


def history_file(run: str, started: datetime) -> str:
    return f"{HISTORY}{started:%Y%m%dT%H%M%S}Z-{run[:8]}.json"


def encode_history(version: str, started: datetime) -> bytes:
    """Which release of Shardwork a run was. Runs of 0.1.0 left no such file."""
    return json.dumps({"version": version, "started_at": started.isoformat()}).encode()


# spending/<worker>.json

_SPENDING = TypeAdapter(Spending)


def encode_spending(spending: Spending) -> bytes:
    return json.dumps(spending._asdict()).encode()


def decode_spending(data: bytes) -> Spending:
    stored = json.loads(data)
    keys = ("input_tokens", "output_tokens", "cost", "reserved")
    return _SPENDING.validate_python([stored[key] for key in keys])


# runs/<run>/claim, runs/<run>/beat and runs/<run>/saved-...


class SavedPart(NamedTuple):
    """The name of a part that a worker has staged before its unit's end."""

    unit: str
    rows: int
    """Those that have an outcome so far."""
    is_complete: bool

    def __str__(self) -> str:
        return f"{SAVED}{self.unit}.{self.rows}.{int(self.is_complete)}"

    @classmethod
    def named(cls, name: str) -> "SavedPart":
        unit, rows, is_complete = name.removeprefix(SAVED).split(".")
        return cls(unit, int(rows), is_complete == "1")


class LeaseOwner(NamedTuple):
    """The process that holds an output's lease, or asks for it."""

    host: str
    machine: str
    """Equal only for processes that see the same process ids."""
    pid: int


def encode_claim(owner: LeaseOwner) -> bytes:
    return json.dumps({"host": owner.host, "machine": owner.machine, "pid": owner.pid}).encode()


def decode_claim(data: bytes) -> LeaseOwner:
    stored = json.loads(data)
    return LeaseOwner(host=stored["host"], machine=stored["machine"], pid=int(stored["pid"]))


def encode_heartbeat(holds_lease: bool, nonce: str) -> bytes:
    return f"{'holding' if holds_lease else 'asking'} {nonce}".encode()


def decode_holds_lease(heartbeat: bytes) -> bool:
    return heartbeat.startswith(b"holding")


# batch/batch.json, batch/round-N.json.gz and batch/ticket-<unit>


@dataclass
class Round:
    """One cloud job of a batch."""

    job: str | None = None
    """Its id. While that is unknown, the job may or may not exist."""
    ended: CloudJobStatus | None = None


@dataclass
class CloudBatch:
    """The rows that one run has handed to a batch service, and their cloud jobs."""

    name: str
    folder: str
    """In the staging bucket. All that is below it is this batch's."""
    retry: bool
    overwrite: bool
    """What the command that began it asked for."""
    units: list[str] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)

    def round_folder(self, number: int) -> str:
        """Rounds count from 1."""
        return f"{self.folder}/{number}"


def encode_batch(batch: CloudBatch) -> bytes:
    def status(ended: CloudJobStatus) -> list[Any]:
        return [ended.state, ended.ending, ended.reason, ended.answered, ended.output]

    stored = {
        "name": batch.name,
        "folder": batch.folder,
        "retry": batch.retry,
        "overwrite": batch.overwrite,
        "units": batch.units,
        "rounds": [
            {"job": one.job, "ended": one.ended and status(one.ended)} for one in batch.rounds
        ],
    }
    return json.dumps(stored, indent=1).encode()


def decode_batch(data: bytes) -> CloudBatch:
    def status(ended: list[Any]) -> CloudJobStatus:
        state, ending, reason, answered, output = ended
        return CloudJobStatus(
            state=state, ending=ending, reason=reason, answered=answered, output=output
        )

    stored = json.loads(data)
    rounds = [Round(one["job"], one["ended"] and status(one["ended"])) for one in stored["rounds"]]
    return CloudBatch(
        name=stored["name"],
        folder=stored["folder"],
        retry=stored["retry"],
        overwrite=stored["overwrite"],
        units=stored["units"],
        rounds=rounds,
    )


def round_file(number: int) -> str:
    return f"{BATCH}round-{number}.json.gz"


def encode_submission(submission: CloudJobSpec) -> bytes:
    stored = {
        "name": submission.name,
        "folder": submission.folder,
        "inputs": submission.inputs,
        "lines": submission.lines,
        "content_type": submission.content_type,
        "batch_size": submission.batch_size,
    }
    return gzip.compress(json.dumps(stored).encode(), compresslevel=3)


def decode_submission(data: bytes) -> CloudJobSpec:
    stored = json.loads(gzip.decompress(data))
    return CloudJobSpec(
        name=stored["name"],
        folder=stored["folder"],
        inputs=stored["inputs"],
        lines=stored["lines"],
        content_type=stored["content_type"],
        batch_size=stored["batch_size"],
    )


@dataclass(frozen=True)
class PendingRows:
    """A unit's rows while a cloud job has their requests. Ids and kept fields stay here."""

    table: pa.Table
    """The common columns but `processed_at`, and the kept ones."""
    staged: dict[int, StagedRow]
    """By position in the table. The other rows have failed already."""
    is_complete: bool
    redo: frozenset[str]
    """These two are those of the unit's `WorkItem`."""

    @property
    def keys(self) -> list[str]:
        return [key for row in self.staged.values() for key in row.keys]


def pending_rows_file(unit: str) -> str:
    return f"{BATCH}ticket-{unit}"


def encode_pending_rows(pending: PendingRows) -> pa.Table:
    """The table to store as Parquet."""
    cells: list[str | None] = [None] * len(pending.table)
    for position, row in pending.staged.items():
        cells[position] = _encode_staged_row(row)
    table = pending.table.append_column("asked", pa.array(cells, pa.string()))
    work = {"closes": pending.is_complete, "redo": sorted(pending.redo)}
    return table.replace_schema_metadata({"order": json.dumps(work)})


def decode_pending_rows(table: pa.Table) -> PendingRows:
    work = json.loads(table.schema.metadata[b"order"])
    cells = enumerate(table["asked"].to_pylist())
    staged = {position: _decode_staged_row(cell) for position, cell in cells if cell}
    return PendingRows(
        table.drop_columns(["asked"]), staged, work["closes"], frozenset(work["redo"])
    )


def _encode_staged_row(row: StagedRow) -> str:
    chunks = [
        [key, chunk.payload.content_type, chunk.start, chunk.seconds, *chunk.size]
        for key, chunk in zip(row.keys, row.chunks, strict=True)
    ]
    language = row.request.input and row.request.input.language
    return json.dumps({"known": row.request.measured, "language": language, "portions": chunks})


def _decode_staged_row(cell: str) -> StagedRow:
    stored = json.loads(cell)
    request = RowRequest(None, stored["known"], RowInput({}, language=stored["language"]))
    row = StagedRow(request, [], [])
    for key, content_type, start, seconds, width, height in stored["portions"]:
        row.keys.append(key)
        row.chunks.append(Chunk(Call(b"", content_type), start, seconds, (width, height)))
    return row

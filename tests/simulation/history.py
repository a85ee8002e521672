"""One history: a corpus, a series of troubled runs and changes to it, and a calm run at the end."""

import io
import json
import logging
import random
import traceback
import wave
from contextlib import nullcontext, redirect_stderr, suppress
from itertools import count, islice
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from shardwork import ShardworkError
from shardwork.connectors.parts import unit_of
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.tuning import Tuning
from shardwork.inference.backends.http import HttpBackend
from shardwork.jobs.config.load import build_job
from shardwork.jobs.driver import preflight
from shardwork.jobs.driver.options import RunOptions
from shardwork.jobs.driver.preflight import Runtime
from shardwork.jobs.driver.run import execute
from shardwork.jobs.monitoring.logs import Terminal
from shardwork.jobs.worker import watchdog
from tests.simulation import models
from tests.simulation.machine import Machine, Violation
from tests.simulation.store import Bucket, Connection, Killed
from tests.support.harness import InProcessExecutor

OUT = "s3://bucket/out"

_TUNING = {
    "lease_silence_seconds": 4.5,
    "listing_pause_seconds": 0,
    "jsonl_sample_bytes": 256,
    "range_bytes": 4096,
    "tar_walk_bytes": 16_000,
    "compared_rows": 8,
}
_FAULTS = {
    "records": models.MODEL_FAULTS,
    "recordings": models.MODEL_FAULTS | models.CLEAN_FAULTS,
    "endpoint": models.ENDPOINT_FAULTS,
}


def check_history(seed, source=None, *, print_all=False):
    """Raises AssertionError if the promise breaks. Returns all that happened, to compare."""
    history = (source or History)(seed)
    with (
        history.machine.installed(seed),
        mock.patch.object(HttpBackend, "connect", return_value=models.Client()),
        mock.patch.object(logging.getLogger("asyncio"), "disabled", True),
        # Parsing the model's source would take a third of the time.
        mock.patch.object(preflight, "code_digest", return_value=""),
        redirect_stderr(history.log),
        suppress(Violation),
    ):
        try:
            history.live()
        except Exception:
            history.violations.append(f"The engine has crashed.\n{traceback.format_exc()}")
    if print_all:
        print(*(call for trace in history.traces for call in trace), sep="\n")
        print(history.log.getvalue(), *history.story, sep="\n")
    assert not history.violations, (
        f"Seed {seed} ({history.kind}): {history.violations[0]}\n"
        + "\n".join(history.story)
        + f"\nTo replay: python -m tests.simulation --seed {seed} --source {history.SOURCE}"
    )
    return history


class ShufflingExecutor(InProcessExecutor):
    """Units end in any order, as with several workers."""

    def __init__(self, chance):
        super().__init__()
        self.chance = chance

    def run(self, context, work_items, pool):
        remaining = iter(work_items)

        def shuffled():
            while some := list(islice(remaining, 3)):
                yield from self.chance.sample(some, len(some))

        return super().run(context, shuffled(), pool)


class History:
    SOURCE = "files"
    KINDS = ("records", "records", "recordings", "endpoint")

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.kind = self.chance.choice(self.KINDS)
        self.machine = Machine()
        self.bucket = Bucket(self._check_change)
        self.story, self.traces, self.violations, self.log = [], [], [], io.StringIO()
        self.files = {}
        """By name, each file's ids with the cause that each must fail with, or None."""
        self.deleted = set()
        self._numbers, self._roots = count(1), count(1)
        self._root = "s3://bucket/in0"
        self._parts = {}
        self._successes = {}
        """Every success that the output has held, which it must keep as it is."""
        self._has_asked_to_overwrite = False

    def live(self):
        chance = self.chance
        for _ in range(chance.randint(1, 2)):
            self._add_input()
        for _ in range(chance.randint(1, 3)):
            self._run(is_troubled=True)
            if change := chance.choice([None, self._add_input, self._delete_input, self._move]):
                change()
        # A row can be blamed only beside a good one.
        self._add_file([None])
        summary = self._run(is_troubled=False)
        self._require(summary and summary.complete, "The calm run did not complete.")
        rows = self._rows()
        for name, causes in self.files.items():
            found = {id: rows[id]["error"] for id in causes if id in rows}
            if name not in self.deleted:
                self._require(found == causes, f"{name} should have {causes}, and has {found}.")
        self._require(summary.rows == len(rows), "The summary miscounts the rows.")

    # The promise.

    def _require(self, holds, message):
        if not holds:
            self.violations.append(message)
            raise Violation(message)

    def _rows(self):
        rows = [row for part in self._parts.values() for row in part]
        by_id = {row["id"]: row for row in rows}
        self._require(len(by_id) == len(rows), "A row is there twice.")
        return by_id

    def _check_change(self, uri):
        """After every change to the output: no good row is lost, doubled, changed or blamed."""
        name = uri.removeprefix(OUT + "/")
        held = self.bucket.objects.get(uri)
        if name == "_SUCCESS" and held:
            self._check_complete()
        if name == "_shardwork/intent.json" and held and self._has_asked_to_overwrite:
            self._successes = {}
        if not unit_of(name):
            return
        self._parts.pop(name, None)
        if held:
            part = pq.ParquetFile(pa.BufferReader(held[0])).read(use_threads=False)
            self._parts[name] = self._as_rows(part)
        rows = self._rows()
        for id, row in self._successes.items():
            self._require(rows.get(id) == row, f"{row} has become {rows.get(id)}.")
        for row in self._parts.get(name, ()):
            self._check_row(row)
            if not row["error"]:
                self._successes[row["id"]] = row

    def _as_rows(self, part):
        return part.set_column(4, "at", part[4].cast("int64")).to_pylist()

    def _file_of(self, row):
        return row["source"].rpartition("/")[2].partition("#")[0]

    def _check_row(self, row):
        file = self._file_of(row)
        if row["error"] == "missing" and file in self.deleted:
            return
        cause = self.files[file].get(row["id"], "unknown")
        self._require(row["error"] == cause, f"{row} should have the error {cause}.")
        if not cause:
            self._require(
                row["answer"] == row["id"].rpartition("/")[2].removesuffix(".wav"),
                f"{row} is mixed up.",
            )

    def _check_complete(self):
        """Each file that has been begun is there whole, or is gone and has a row that says so."""
        rows = self._rows()
        missing = [row["source"] for row in rows.values() if row["error"] == "missing"]
        for name, causes in self.files.items():
            is_whole = causes.keys() <= rows.keys() or causes.keys().isdisjoint(rows)
            self._require(
                is_whole or any(name in source for source in missing),
                f"The output is marked complete without all of {name}.",
            )

    # The corpus.

    def _add_input(self):
        chance, faults = self.chance, _FAULTS[self.kind]
        bad_share = chance.choice([0, 0.1, 0.3])
        actions = [
            chance.choice([*faults, "invalid"]) if chance.random() < bad_share else None
            for _ in range(chance.randint(1, 12))
        ]
        for some in [[one] for one in actions[:6]] if self.kind == "recordings" else [actions]:
            self._add_file(some)

    def _path(self, name):
        return name

    def _add_file(self, actions):
        faults = _FAULTS[self.kind]
        number = next(self._numbers)
        if self.kind == "recordings":
            (action,) = actions
            name = f"{number}.wav"
            self.files[name] = {
                self._path(name): "corrupt" if action == "invalid" else faults.get(action)
            }
            data = b"noise" if action == "invalid" else _recording(number, action or "good")
        else:
            name, data = f"{number}.jsonl", b""
            causes = self.files[name] = {}
            for row, action in enumerate(actions):
                if action == "invalid":
                    causes[f"{self._path(name)}#{len(data)}"] = "invalid_record"
                    data += b"{not json\n"
                else:
                    causes[id := f"{number}-{row}"] = faults.get(action)
                    data += json.dumps({"id": id, "do": action or "good"}).encode() + b"\n"
        self.story.append(f"add {name}: {actions}")
        self.bucket.put(f"{self._root}/{self._path(name)}", data)

    def _delete_input(self):
        if names := [name for name in self.files if name not in self.deleted]:
            self.deleted.add(name := self.chance.choice(names))
            self.story.append(f"delete {name}")
            self.bucket.remove(f"{self._root}/{self._path(name)}")

    def _move(self):
        old, self._root = self._root, f"s3://bucket/in{next(self._roots)}"
        self.story.append(f"move to {self._root}")
        for uri in [uri for uri in self.bucket.objects if uri.startswith(old + "/")]:
            self.bucket.put(uri.replace(old, self._root), *self.bucket.objects[uri])
            self.bucket.remove(uri)

    # Runs.

    def _run(self, *, is_troubled, may_overlap=True):
        chance = self.chance
        options = {"allow_change": True}
        rates, events = {}, {}
        weather = models.Weather(self.machine, chance)
        if is_troubled:
            options |= chance.choice(
                [{}] * 5
                + [{"limit": chance.randint(1, 12)}] * 2
                + [{"retry": True}, {"overwrite": True}]
            )
            rates = {
                "failure_rate": chance.choice([0, 0, 0.05]),
                "lie_rate": chance.choice([0, 0.1, 0.3]),
            }
            self._add_trouble(weather)
            kinds = ["kill", "kill worker", "store away", "input away", "add", "delete", "move"]
            kinds += ["pause", "pause", "double"] * may_overlap
            events = {
                chance.randint(0, 120): kind for kind in chance.sample(kinds, chance.randint(0, 2))
            }
        self._has_asked_to_overwrite |= bool(options.get("overwrite"))
        self.story.append(f"run {options} {rates} {events} {weather.wear} {weather.outage}")
        executor = ShufflingExecutor(chance)
        calls = count()

        def before_call(number, method, uri):
            # Time in the lease's own requests would take up most of the events.
            step = next(calls) if method == "promote" or "/runs/" not in uri else None
            due = min(events, default=None)
            if step is None or due is None or step < due:
                return
            # A request that arrives late does harm only if it is a change.
            if events[due] == "pause" and method not in ("write", "promote", "delete"):
                return
            if self.machine.can_pause:
                self.story.append(f"  {events[due]} before {method} {uri}")
                self._happen(events.pop(due), connection)

        connection = Connection(self.bucket, self.machine, chance, before_call, **rates)
        self.traces.append(connection.trace)
        tuning = Tuning(**_TUNING, segment_splits=chance.choice([2, 100]))
        runtime = Runtime(
            Terminal(self.log),
            lambda job, terminal: nullcontext(executor),
            Stores(tuning=tuning, connect=connection),
        )
        earlier_weather, models.weather = models.weather, weather
        leases = list(self.machine.leases)
        summary = None
        try:
            summary = execute(build_job(self._settings()), RunOptions(**options), runtime)
            self.story.append(f"  ends with {summary.rows} rows")
        except ShardworkError as error:
            self.story.append(f"  exits {error.exit_status}: {error}")
            summary = error.summary if error.exit_status == 3 else None
        except Killed:
            pass
        finally:
            models.weather, self.machine.leases = earlier_weather, leases
        self._require(not self.violations, "")
        self._require(self.machine.now < 50_000, "The run never ends.")
        return summary

    def _add_trouble(self, weather):
        chance = self.chance
        if self.kind == "endpoint":
            weather.failure_rate = chance.choice([0, 0, 0.1])
            outages = models.ENDPOINT_OUTAGES
        else:
            if chance.random() < 0.3:
                how = chance.choice(["kill", "raise", "hang", "oom", "segfault"])
                weather.wear = (how, chance.choice([1, 2, 3, 5, 8]))
            weather.bad_loads = chance.choice([(), (), (), ("hang",), ("kill", "segfault")])
            # Two faults of one kind could strike a row both times that it is tried.
            outages = sorted({"raise", "segfault", "hang"} - {weather.wear and weather.wear[0]})
        if chance.random() < 0.3:
            weather.outage = (
                chance.choice(outages),
                chance.randint(1, 10),
                chance.choice([0.5, 5, 40]),
            )

    def _happen(self, event, connection):
        machine = self.machine
        match event:
            case "kill":
                connection.is_dead = True
            case "kill worker" if watchdog._open:
                watchdog._exit(1)
            case "store away":
                connection.away = (
                    "",
                    machine.now + self.chance.choice([2, 20, 100]),
                    "unavailable",
                )
            case "input away":
                connection.away = (
                    self._root,
                    machine.now + self.chance.choice([2, 100]),
                    "missing",
                )
            case "add":
                self._add_input()
            case "delete":
                self._delete_input()
            case "move":
                self._move()
            case "pause" | "double":
                beating = machine.leases
                machine.leases = list(beating) if event == "double" else []
                with mock.patch.object(watchdog, "_open", set()):
                    self._run(is_troubled=self.chance.random() < 0.5, may_overlap=False)
                machine.leases = beating
                self.story.append("  goes on")

    def _settings(self):
        chance = self.chance
        job = {
            "task": "predict",
            "input": {"uri": self._root, "id": "id"},
            "output": OUT,
            "backend": {"type": "python", "class": "tests.simulation.models:Model"},
            "resources": {"unit_rows": chance.choice([2, 4, 7, 20])},
            "limits": {"max_failure_rate": 0.99, "outage_timeout": 60, "row_timeout": 10},
        }
        if self.kind == "endpoint":
            job["backend"] = {
                "type": "http",
                "url": "http://endpoint",
                "response": {"answer": "answer"},
            }
        else:
            job["backend"]["batch_size"] = chance.choice([1, 2, 5])
        if self.kind == "recordings":
            job |= {
                "task": "transcribe",
                "input": self._root,
                "clean": ["tests.simulation.models:clean"],
            }
        return job


def _recording(number, action):
    file = io.BytesIO()
    with wave.open(file, "wb") as recording:
        recording.setparams((1, 2, 16000, 0, "NONE", ""))
        recording.writeframes(
            b"\0\1" * (number * len(models.ACTIONS) + models.ACTIONS.index(action))
        )
    return file.getvalue()

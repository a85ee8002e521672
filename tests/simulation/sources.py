"""Histories of tar shards, a rewritten manifest, a chained job, partitions and a budget."""

import json
from contextlib import nullcontext

from shardwork.connectors.stores.client import Stores
from shardwork.connectors.tuning import Tuning
from shardwork.jobs.config.load import build_job
from shardwork.jobs.driver.options import RunOptions
from shardwork.jobs.driver.preflight import Runtime
from shardwork.jobs.driver.run import execute
from shardwork.jobs.monitoring.logs import Terminal
from shardwork.jobs.output.format import SPENDING, decode_spending
from tests.simulation import models
from tests.simulation.history import OUT, History
from tests.simulation.store import Connection
from tests.support.harness import InProcessExecutor, changed, jsonl
from tests.support.tars import tar

UPSTREAM = "s3://bucket/upstream"


class TarModel(models.Model):
    def _answer(self, item):
        return super()._answer(item["json"])


class ChainedModel(models.Model):
    def _answer(self, item):
        return super()._answer({"id": item["id"], "do": item["input_do"]})


class Upstream:
    """Fails on the rows that are invalid, until it has been mended."""

    columns = models.Model.columns

    def __init__(self, is_mended):
        self.is_mended = is_mended

    def __call__(self, batch):
        return [{} if self.is_mended or not row["bad"] else {"answer": 5} for row in batch]


class RecordHistory(History):
    KINDS = ("records",)

    def _records(self, number, actions):
        """Each id with what the model does on it."""
        return {f"{number}-{row}": action or "good" for row, action in enumerate(actions)}

    def _causes(self, records, invalid):
        causes = models.MODEL_FAULTS | {"invalid": invalid}
        return {id: causes.get(action) for id, action in records.items()}


class TarHistory(RecordHistory):
    SOURCE = "tar"

    def _add_file(self, actions):
        records = self._records(number := next(self._numbers), actions)
        self.files[name := f"{number}.tar"] = self._causes(records, "invalid_record")
        members = {}
        for id, action in records.items():
            text = "{" if action == "invalid" else json.dumps({"id": id, "do": action})
            members |= {f"{id}.bin": bytes(self.chance.randint(0, 900)), f"{id}.json": text}
        self.story.append(f"add {name}: {actions}")
        self.bucket.put(f"{self._root}/{name}", tar(members))

    def _settings(self):
        job = super()._settings()
        return changed(job, input=self._root, backend__class=f"{__name__}:TarModel")


class PartitionedHistory(History):
    SOURCE = "partitioned"

    def _path(self, name):
        return f"day={int(name.partition('.')[0]) % 3}/{name}"

    def _settings(self):
        return changed(super()._settings(), output={"uri": OUT, "partition_by": ["day"]})


class GrowingHistory(RecordHistory):
    """Its rows are of no one file, and it may grow after it has been compared."""

    def _file_of(self, row):
        return "all"

    def _check_complete(self):
        lacking = self._due - self._rows().keys()
        self._require(not lacking, f"The output is marked complete without all of {lacking}.")


class ByIdHistory(GrowingHistory):
    SOURCE = "by_id"

    def __init__(self, seed):
        super().__init__(seed)
        self.files["all"], self._manifest, self._gone, self._name = {}, {}, {}, None
        self._due = set()

    def _add_file(self, actions):
        actions = [None if action == "invalid" else action for action in actions]
        self._manifest |= (records := self._records(next(self._numbers), actions))
        self.files["all"] |= self._causes(records, None)
        self._write()

    def _delete_input(self):
        if len(self._manifest) > 1:
            del self._manifest[id := self.chance.choice(sorted(self._manifest))]
            self._gone[id] = self.files["all"].pop(id)
            self._due.discard(id)
            self._write()

    def _check_row(self, row):
        if row["id"] not in self._gone:
            super()._check_row(row)

    def _write(self):
        records = [{"id": id, "do": action} for id, action in self._manifest.items()]
        old, self._name = self._name, self.chance.choice(["m.jsonl"] * 3 + ["other.jsonl"])
        self.story.append(f"write {self._name}: {self._manifest}")
        self.bucket.put(
            f"{self._root}/{self._name}", jsonl(self.chance.sample(records, len(records)))
        )
        if old not in (None, self._name):
            self.bucket.remove(f"{self._root}/{old}")

    def _settings(self):
        return changed(super()._settings(), input__on_change="by_id")

    def _run(self, *, is_troubled, may_overlap=True):
        self._due = set() if is_troubled else set(self._manifest)
        return super()._run(is_troubled=is_troubled, may_overlap=may_overlap)


class ChainedHistory(GrowingHistory):
    """The earlier job runs, and is retried, between the runs of this one."""

    SOURCE = "chained"

    def __init__(self, seed):
        super().__init__(seed)
        self.files["all"], self._bad, self._due = {}, set(), set()
        self._mended = set()

    def _add_file(self, actions):
        records = self._records(number := next(self._numbers), actions)
        self.files["all"] |= self._causes(records, "model_error")
        self._bad |= (bad := {id for id, action in records.items() if action == "invalid"})
        lines = [
            {"id": id, "bad": id in bad, "do": "good" if id in bad else action}
            for id, action in records.items()
        ]
        self.story.append(f"add {number}: {actions}")
        self.bucket.put(f"{self._root}/{number}.jsonl", jsonl(lines))
        self._run_upstream()

    def _delete_input(self):
        self.story.append("retry upstream")
        self._mended |= self._bad
        self.files["all"] |= dict.fromkeys(self._bad)
        self._run_upstream(retry=True)

    _move = _delete_input

    def _happen(self, event, connection):
        if event not in ("add", "delete", "move", "input away"):
            super()._happen(event, connection)

    def _check_row(self, row):
        is_outdated = row["id"] in self._mended and "earlier job" in (row["error_message"] or "")
        if not is_outdated:
            super()._check_row(row)

    def _run_upstream(self, *, retry=False):
        job = {
            "task": "predict",
            "input": {"uri": self._root, "id": "id", "keep": "do"},
            "output": UPSTREAM,
            "backend": {"class": f"{__name__}:Upstream", "options": {"is_mended": retry}},
            "resources": {"unit_rows": 5},
            "limits": {"max_failure_rate": 1},
        }
        connection = Connection(self.bucket, self.machine, self.chance, lambda *call: None)
        stores = Stores(tuning=Tuning(), connect=connection)
        runtime = Runtime(Terminal(self.log), lambda *_: nullcontext(InProcessExecutor()), stores)
        leases = list(self.machine.leases)
        execute(build_job(job), RunOptions(retry=retry, allow_change=True), runtime)
        self.machine.leases = leases

    def _settings(self):
        job = changed(super()._settings(), input={"output": UPSTREAM})
        return changed(job, backend__class=f"{__name__}:ChainedModel")

    def _run(self, *, is_troubled, may_overlap=True):
        self._due = set() if is_troubled else set(self.files["all"])
        return super()._run(is_troubled=is_troubled, may_overlap=may_overlap)


class PricedHistory(History):
    """Rows are committed before their unit ends, and the ledger must cover every answered call."""

    SOURCE = "priced"
    KINDS = ("endpoint",)

    def live(self):
        super().live()
        entries = [held[0] for uri, held in self.bucket.objects.items() if SPENDING in uri]
        counted = sum(decode_spending(entry).at_most for entry in entries)
        self._require(
            self._has_asked_to_overwrite or counted >= self.machine.billed,
            f"The ledger has {counted} of {self.machine.billed} calls.",
        )

    def _as_rows(self, part):
        """Each commit of a unit that goes on gives its rows a new time."""
        return part.drop_columns("processed_at").to_pylist()

    def _settings(self):
        return changed(
            super()._settings(),
            backend__price={"per_request": 1},
            backend__rate={"max_concurrency": 2},
            limits__max_cost=100_000,
        )


SOURCES = {
    one.SOURCE: one
    for one in (History, TarHistory, ByIdHistory, ChainedHistory, PartitionedHistory, PricedHistory)
}

"""The record of a batch, in `_shardwork/batch/`. Each step is written there before it is taken."""

import gzip
import json
import uuid
from typing import Self

from pydantic import BaseModel

from shardwork.connectors import uris
from shardwork.connectors.cloud_batch.service import Status, Submission
from shardwork.connectors.errors import FatalError
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.threads import thread_map
from shardwork.jobs.output.state import BATCH, Output


class Round(BaseModel):
    """One cloud job."""

    job: str | None = None
    """Its id. While that is unknown, the job may or may not exist."""
    ended: Status | None = None


class Batch(BaseModel):
    name: str
    folder: str
    """In the staging bucket. All that is below it is this batch's."""
    retry: bool
    overwrite: bool
    """What the command that began it asked for."""
    units: list[str] = []
    rounds: list[Round] = []

    @classmethod
    def new(cls, staging: str, retry: bool, overwrite: bool) -> Self:
        name = f"shardwork-{uuid.uuid4().hex[:20]}"
        return cls(name=name, folder=f"{staging}/{name}", retry=retry, overwrite=overwrite)

    def round_folder(self, number: int) -> str:
        """Rounds count from 1."""
        return f"{self.folder}/{number}"


class BatchState:
    def __init__(self, output: Output, stores: Stores) -> None:
        """`stores` checks the lease before each change."""
        self._output, self.stores = output, stores
        self.record = output.own(f"{BATCH}batch.json")
        folder = uris.display(output.own(BATCH))
        self.way_out = f"Once no cloud job of this output is running, delete {folder}."

    def read(self) -> Batch | None:
        return self._output.parsed(self.record, Batch.model_validate_json, self.way_out)

    def save(self, batch: Batch) -> None:
        self.stores.write(self.record, batch.model_dump_json(indent=1).encode())

    def ticket(self, unit: str) -> str:
        return self._output.own(f"{BATCH}ticket-{unit}")

    def submission(self, number: int) -> Submission:
        def parse(data: bytes) -> Submission:
            return Submission(**json.loads(gzip.decompress(data)))

        if not (found := self._output.parsed(self._round(number), parse, self.way_out)):
            raise FatalError(f"{uris.display(self._round(number))} is missing. {self.way_out}")
        return found

    def add_round(self, batch: Batch, submission: Submission) -> None:
        data = gzip.compress(json.dumps(submission._asdict()).encode(), compresslevel=3)
        self.stores.write(self._round(len(batch.rounds) + 1), data)
        batch.rounds.append(Round())
        self.save(batch)

    def close(self, batch: Batch) -> None:
        """Delete the staging folder and the record. A record with no rounds means only that."""
        self.save(batch.model_copy(update={"rounds": [], "units": []}))
        for prefix in (f"{batch.folder}/", self._output.own(BATCH)):
            files = [entry.uri for entry in self.stores.list(prefix) if entry.uri != self.record]
            list(thread_map(self.stores.delete, files))
        self.stores.delete(self.record)
        self.stores.delete(self._output.own(BATCH.rstrip("/")))

    def _round(self, number: int) -> str:
        return self._output.own(f"{BATCH}round-{number}.json.gz")

"""The stored record of a batch. Each step is written there before it is taken."""

import uuid
from dataclasses import replace

from shardwork.connectors import uris
from shardwork.connectors.cloud_batch.service import CloudJobSpec
from shardwork.connectors.errors import FatalError
from shardwork.connectors.parts import read_part
from shardwork.jobs.output import deletion, format
from shardwork.jobs.output.format import BATCH, BATCH_RECORD, CloudBatch, PendingRows, Round
from shardwork.jobs.output.state import OutputFolder
from shardwork.jobs.output.writer import Writer


class BatchState:
    """Reads and writes an output's `_shardwork/batch/`."""

    def __init__(self, output: OutputFolder, writer: Writer) -> None:
        self.stores = writer.stores
        self._writer = writer
        self._output = output
        folder = uris.display(output.own(BATCH))
        self.advice = f"Once no cloud job of this output is running, delete {folder}."
        """What to do where the record cannot be used."""

    def new_batch(self, staging: str, *, retry: bool, overwrite: bool) -> CloudBatch:
        name = f"shardwork-{uuid.uuid4().hex[:20]}"
        return CloudBatch(name, f"{staging}/{name}", retry=retry, overwrite=overwrite)

    def read(self) -> CloudBatch | None:
        return self._output.read_own(BATCH_RECORD, format.decode_batch, self.advice)

    def save(self, batch: CloudBatch) -> None:
        self._writer.write(self._output.own(BATCH_RECORD), format.encode_batch(batch))

    def keep_pending_rows(self, unit: str, staged: str) -> None:
        deletion.replace_state_file(
            self.stores, staged, self._output.own(format.pending_rows_file(unit))
        )

    def pending_rows(self, unit: str) -> PendingRows:
        uri = self._output.own(format.pending_rows_file(unit))
        return format.decode_pending_rows(read_part(self.stores, uri))

    def submission(self, number: int) -> CloudJobSpec:
        name = format.round_file(number)
        found = self._output.read_own(name, format.decode_submission, self.advice)
        if not found:
            raise FatalError(f"{uris.display(self._output.own(name))} is missing. {self.advice}")
        return found

    def add_round(self, batch: CloudBatch, submission: CloudJobSpec) -> None:
        uri = self._output.own(format.round_file(len(batch.rounds) + 1))
        self._writer.write(uri, format.encode_submission(submission))
        batch.rounds.append(Round())
        self.save(batch)

    def close(self, batch: CloudBatch) -> None:
        """Delete the staging folder and the record. A record with no rounds means only that."""
        self.save(replace(batch, rounds=[], units=[]))
        deletion.collected_batch(self._output, self.stores, batch.folder)

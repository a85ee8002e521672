"""`shardwork.Output`: an output's rows and state, for a program."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shardwork.connectors import uris
from shardwork.jobs.commands.status import checked_causes, failed_rows, status
from shardwork.jobs.commands.verify.verify import VerifyResult, verify
from shardwork.jobs.errors import public_errors
from shardwork.jobs.executors.choice import ray_dataset
from shardwork.jobs.output.reader import UNIT, OutputReader
from shardwork.jobs.summary import Summary

if TYPE_CHECKING:
    import pandas as pd
    import ray.data


class Output:
    """An output folder, or that of a job file. Each call reads it as it is then.

    A mistake raises `JobError`, and a store that fails `Stopped`.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._location = uris.absolute(os.fspath(location))

    def __repr__(self) -> str:
        return f"Output({uris.display(self._location)!r})"

    def to_arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        """All rows, the failed ones too, with all columns or with these."""
        with public_errors():
            reader = OutputReader(self._location)
            schema = reader.part_reader(columns).schema
            parts = (table.drop_columns(UNIT) for table in reader.tables(columns))
            return pa.concat_tables([schema.empty_table(), *parts])

    def to_pandas(self, columns: Sequence[str] | None = None) -> "pd.DataFrame":
        """As `to_arrow`."""
        return self.to_arrow(columns).to_pandas()

    def to_ray(self, columns: Sequence[str] | None = None) -> "ray.data.Dataset":
        """As `to_arrow`, but read by Ray's workers when the dataset is used."""
        with public_errors():
            reader = OutputReader(self._location)
            read = reader.part_reader(columns)
            dataset: Any = ray_dataset(sorted(reader.state.parts), read, read.schema)
            return dataset  # type: ignore[no-any-return]

    def status(self) -> Summary:
        """What `shardwork status` shows."""
        with public_errors():
            return status(self._location)

    def failures(self, causes: Sequence[str] = ()) -> list[dict[str, str]]:
        """The `id`, `source`, `error` and `error_message` of the failed rows."""
        with public_errors():
            return list(failed_rows(self._location, checked_causes(causes)))

    def verify(self) -> VerifyResult:
        """What `shardwork verify` finds. Its `ok` is true if there is no fault."""
        with public_errors():
            return verify(self._location)

"""The rows and columns that `--explode`, `--where` and `--columns` choose, in that order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors import tables
from shardwork.connectors.errors import SetupError
from shardwork.jobs.output.database import TempDatabase
from shardwork.jobs.output.reader import UNIT, OutputReader

Explodable = Literal["segments", "words", "detections"]


@dataclass(frozen=True)
class Selection:
    """The flags that choose what is exported."""

    where: str | None = None
    columns: Sequence[str] = ()
    explode: Explodable | None = None
    partition_by: Sequence[str] = ()


class SelectedRows:
    """An output's rows after a selection. A mistake in it is raised before any row is read."""

    def __init__(self, reader: OutputReader, selection: Selection) -> None:
        self._reader = reader
        self._selection = selection
        self.left_out = Counter[str]()
        self._lists = {None: [], "words": ["segments", "words"]}.get(
            selection.explode, [str(selection.explode)]
        )
        empty = self._exploded(reader.schema.remove_metadata().empty_table())
        for flag, names in (
            ("columns", selection.columns),
            ("partition-by", selection.partition_by),
        ):
            if unknown := [name for name in names if name not in empty.column_names]:
                available = ", ".join(empty.column_names)
                raise SetupError(f"--{flag}: there is no column {unknown[0]!r}, only {available}.")
        if selection.where:
            with TempDatabase() as database:
                database.matching(empty, selection.where)
        names = list(dict.fromkeys([*selection.columns, *selection.partition_by]))
        self.schema = (empty.select(names) if selection.columns else empty).schema

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The rows with these columns, which may include UNIT, or with the chosen ones."""
        where, names = self._selection.where, list(columns or self.schema.names)
        read = None if where or self._lists else [name for name in names if name != UNIT]
        with TempDatabase() as database:
            for table in map(self._exploded, self._reader.tables(read)):
                if where:
                    matching = database.matching(table, where)
                    self.left_out["row that --where leaves out"] += len(table) - len(matching)
                    table = tables.take(table, matching)
                if len(table):
                    yield table.select(names)

    def _exploded(self, table: pa.Table) -> pa.Table:
        """One row for each element. Its fields take the place of columns with their names."""
        for name in self._lists:
            type = table.schema.field(name).type if name in table.column_names else pa.null()
            if not (pa.types.is_list(type) and pa.types.is_struct(type.value_type)):
                raise SetupError(
                    f"--explode: {self._reader.name} has no {self._selection.explode}."
                )
            column = table[name]
            empty = pc.sum(pc.equal(pc.list_value_length(column).fill_null(0), 0)).as_py()
            self.left_out[f"without {name}"] += empty or 0
            elements = pa.Table.from_struct_array(pc.list_flatten(column).combine_chunks())
            others = [
                one for one in table.column_names if one not in (name, *elements.column_names)
            ]
            table = tables.take(table.select(others), pc.list_parent_indices(column).to_numpy())
            for field, values in zip(elements.schema, elements.columns, strict=True):
                table = table.append_column(field, values)
        return table

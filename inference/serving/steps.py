"""The steps of a served job, with the columns that a batch job would give them and would write."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardwork.connectors.errors import RowError
from shardwork.connectors.field_paths import field_value
from shardwork.connectors.media import Media
from shardwork.inference.columns import as_table, as_table_unquoted, kept_array
from shardwork.inference.rows import Answer, Preprocessor, RowInput, kept_column
from shardwork.inference.steps.chain import StepChain, StepRow


@dataclass(frozen=True)
class ServedSteps:
    """Turns the model's answers into those that are sent."""

    chain: StepChain
    columns: pa.Schema
    """Those that the steps see."""
    kept_fields: Sequence[str]
    sent: Sequence[str]
    preprocessor: Preprocessor | None
    """Makes the steps' items, if they take any."""

    def item(self, row: RowInput, media: Media | None, byte_budget: int) -> Any:
        return self.preprocessor and self.preprocessor.encode(row, media, byte_budget)[0]

    def before(self, row: RowInput, item: Any, answer: Answer) -> StepRow:
        """Raises RowError if the answer or a kept field does not fit its column."""
        table = self._as_table(answer)
        for name in self.kept_fields if self.chain.steps else ():
            field = self.columns.field(kept_column(name, self.columns.names))
            values, unfit = kept_array([field_value(row.record, name)], field.type)
            if unfit:
                raise RowError("invalid_record", f"The kept field {name!r} is not {field.type}.")
            table = table.set_column(self.columns.get_field_index(field.name), field, values)
        return StepRow(item, table)

    def after(self, row: Answer) -> Answer:
        """The columns to send of a row that has been through the steps."""
        sent: Answer = self._as_table(row).select(self.sent).to_pylist()[0]
        return sent

    def _as_table(self, row: Answer) -> pa.Table:
        return (as_table if self.chain.quotes_rows else as_table_unquoted)([row], self.columns)

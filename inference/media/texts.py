"""Rows that are one text: the field of a record that `input.text` names."""

from dataclasses import dataclass
from typing import NamedTuple

from shardwork.connectors.errors import RowError
from shardwork.connectors.field_paths import field_value, is_missing
from shardwork.connectors.media import Media
from shardwork.connectors.text import storable
from shardwork.inference.rows import RowInput
from shardwork.inference.settings import MediaLimits


class TextItem(NamedTuple):
    """A row's text. A user's class gets the string."""

    text: str

    @property
    def nbytes(self) -> int:
        return 0


@dataclass(frozen=True)
class TextPreprocessor:
    """Makes a `TextItem` of a row."""

    limits: MediaLimits

    def encode(self, row: RowInput, media: Media | None, byte_budget: int) -> tuple[TextItem, int]:
        text = text_in(row)
        return TextItem(text), len(text)


def text_in(row: RowInput) -> str:
    """Raises RowError."""
    assert row.text_field
    value = field_value(row.record, row.text_field)
    if isinstance(value, str):
        return storable(value)
    problem = "is missing or null" if is_missing(value) else f"is {type(value).__name__}, not text"
    raise RowError("invalid_record", f"The field {row.text_field!r} (input.text) {problem}.")

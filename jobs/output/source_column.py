"""How a row's `source` is spelled, and how to find its file again."""

from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.batches import Indices
from shardwork.connectors.formats.registry import format_of
from shardwork.connectors.formats.selection import unpack_positions


def of_record(file: str, position: int) -> str:
    """The source of one record. `file` is its split's `source_name`."""
    return f"{file}#{position}"


def of_records(file: str, positions: Indices) -> pa.Array:
    """As `of_record`, for many."""
    return pc.binary_join_element_wise(file, pa.array(positions).cast(pa.string()), "#")


def of_split(split: Split) -> str:
    """The source of a media file, or of the placeholder row for a split that cannot be read."""
    whole = split.start == 0 and split.end is None
    if split.only is not None:
        positions = unpack_positions(split.only)
        return f"{split.source_name}#{positions[0]}-{positions[-1]}"
    return split.source_name + ("" if whole else f"#{split.start}-{split.end or ''}")


def file_finder(splits: Iterable[Split]) -> Callable[[str], str | None]:
    """A function that tells which of these splits' files a source belongs to, if any."""
    splits = list(splits)
    # A prepared row keeps the source that it was first read from. Its unit has only its part.
    if splits and format_of(splits[0]).has_own_keys:
        return lambda source: splits[0].uri
    whole = {split.source_name: split.uri for split in splits}
    with_records = {
        split.source_name: split.uri for split in splits if not format_of(split).is_one_row
    }
    return lambda source: whole.get(source) or with_records.get(source.rpartition("#")[0])

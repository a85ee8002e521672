"""The format of an audio or image file that is a row by itself."""

from collections.abc import Generator

from shardwork.connectors.formats.base import Fields, InputFormat, Split
from shardwork.connectors.formats.batches import Record, RowBatch, batched
from shardwork.connectors.stores.client import Stores


class MediaFile(InputFormat):
    """A file that is one row, with no fields. The job's task says which extensions count."""

    name = "media"
    is_one_row = True

    def read(self, stores: Stores, split: Split, fields: Fields) -> Generator[RowBatch, None, None]:
        return batched([Record(0, {})])


MEDIA_FILE = MediaFile()

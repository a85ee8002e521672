"""Media as plain bytes, and the limit on their size."""

from shardwork.connectors.errors import RowError
from shardwork.connectors.media import Media

MAX_MEDIA_BYTES = 1 << 30
"""The maximum size that one row can carry undecoded."""


def check_size(size: int) -> None:
    if size > MAX_MEDIA_BYTES:
        raise RowError("too_large", f"The media is over {MAX_MEDIA_BYTES >> 30} GiB.")


def read_whole(media: Media) -> bytes:
    with media.open() as file:
        check_size(file.seek(0, 2))
        file.seek(0)
        return file.read()

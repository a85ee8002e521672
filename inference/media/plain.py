"""Items as a user's class or step gets them: plain arrays and dicts, in batches of bounded size."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from shardwork.connectors.bisection import halves
from shardwork.connectors.field_paths import with_field
from shardwork.inference.media.audio.recording import Recording
from shardwork.inference.media.images.picture import ImageItem
from shardwork.inference.media.records import DecodedRecord, RecordItem
from shardwork.inference.media.texts import TextItem

MAX_BATCH_BYTES = 256 << 20

_Item = ImageItem | Recording | RecordItem | DecodedRecord | TextItem | dict[str, Any]


def in_bounded_batches(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """A class takes whole arrays, so hours of audio or huge photos do not all come at once."""
    if len(items) > 1 and sum(map(_decoded_bytes, items)) > MAX_BATCH_BYTES:
        for half in halves(list(items)):
            yield from in_bounded_batches(half)
    else:
        yield items


def _decoded_bytes(item: _Item) -> int:
    if isinstance(item, dict | TextItem):
        return 0
    if isinstance(item, DecodedRecord):
        return _decoded_bytes(item.item)
    if isinstance(item, ImageItem):
        return 3 * item.width * item.height
    return 4 * item.length if isinstance(item, Recording) else item.size


def plain_copy(item: _Item) -> Any:
    """An item as the class gets it, and may change it. Media that is not held is decoded anew."""
    if isinstance(item, dict):
        return copy.deepcopy(item)
    if isinstance(item, DecodedRecord):
        return with_field(copy.deepcopy(item.record), item.field, plain_copy(item.item))
    if isinstance(item, TextItem):
        return item.text
    if isinstance(item, RecordItem):
        return item.read()
    if isinstance(item, ImageItem):
        (view,) = item.views()
        return view.pixels.copy() if item.nbytes else view.pixels
    return item.samples().copy() if item.nbytes else item.samples()

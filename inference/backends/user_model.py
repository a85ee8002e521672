"""Calls a user's class with plain dicts and arrays, and checks what it returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardwork.connectors.bisection import halves
from shardwork.inference.media.audio.recording import Recording
from shardwork.inference.media.images.picture import ImageItem
from shardwork.inference.media.records import RecordItem
from shardwork.inference.rows import Answer

MAX_BATCH_BYTES = 256 << 20


@dataclass(frozen=True)
class UserModel:
    """An instance of the user's class, which is given plain dicts and arrays."""

    call: Callable[[list[Any]], Sequence[Answer]]
    batch_size: int

    def __call__(self, items: Sequence[Any]) -> Sequence[Answer]:
        if set(map(type, items)) == {dict}:
            return self._call_checked(list(items))
        answers: list[Answer] = []
        for batch in in_bounded_batches(items):
            answers += self._call_checked([_plain_copy(item) for item in batch])
        return answers

    def _call_checked(self, items: list[Any]) -> Sequence[Answer]:
        count = len(items)
        answers = self.call(items)
        if not isinstance(answers, list | tuple) or len(answers) != count:
            got = len(answers) if isinstance(answers, list) else f"a {type(answers).__name__}"
            raise TypeError(f"__call__ must return a list of {count} dicts, and gave {got}")
        return answers


def in_bounded_batches(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """A class takes whole arrays, so hours of audio or huge photos do not all come at once."""
    if len(items) > 1 and sum(map(_decoded_bytes, items)) > MAX_BATCH_BYTES:
        for half in halves(list(items)):
            yield from in_bounded_batches(half)
    else:
        yield items


def _decoded_bytes(item: ImageItem | Recording | RecordItem) -> int:
    if isinstance(item, ImageItem):
        return 3 * item.width * item.height
    return 4 * item.length if isinstance(item, Recording) else item.size


def _plain_copy(item: ImageItem | Recording | RecordItem) -> Any:
    """An item as the class gets it, and may change it. Media that is not held is decoded anew."""
    if isinstance(item, RecordItem):
        return item.read()
    if isinstance(item, ImageItem):
        (view,) = item.views()
        return view.pixels.copy() if item.nbytes else view.pixels
    return item.samples().copy() if item.nbytes else item.samples()

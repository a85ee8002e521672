"""Calls a user's class with plain dicts and arrays, and checks what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shardwork.connectors.bisection import halves
from shardwork.inference.media.audio.recording import Recording
from shardwork.inference.media.images.picture import ImageItem
from shardwork.inference.media.records import UnreadRecord
from shardwork.inference.rows import Answer

_MAX_BATCH_BYTES = 256 << 20


@dataclass(frozen=True)
class UserModel:
    """An instance of the user's class, which is given plain dicts and arrays."""

    call: Callable[[list[Any]], Sequence[Answer]]
    batch_size: int

    def __call__(self, items: Sequence[Any]) -> Sequence[Answer]:
        if set(map(type, items)) == {dict}:
            return self._call_checked(list(items))
        # The class takes whole arrays, so hours of audio or huge photos do not all come at once.
        if len(items) > 1 and sum(map(_decoded_bytes, items)) > _MAX_BATCH_BYTES:
            return [answer for half in halves(list(items)) for answer in self(half)]
        return self._call_checked([_plain_value(item) for item in items])

    def _call_checked(self, items: list[Any]) -> Sequence[Answer]:
        count = len(items)
        answers = self.call(items)
        if not isinstance(answers, list | tuple) or len(answers) != count:
            got = len(answers) if isinstance(answers, list) else f"a {type(answers).__name__}"
            raise TypeError(f"__call__ must return a list of {count} dicts, and gave {got}")
        return answers


def _decoded_bytes(item: Any) -> int:
    if isinstance(item, ImageItem):
        return 3 * item.width * item.height
    return 4 * item.length if isinstance(item, Recording) else 0


def _plain_value(item: Any) -> Any:
    if isinstance(item, ImageItem):
        (view,) = item.views()
        return view.pixels
    if isinstance(item, Recording):
        return item.samples()
    return item.read() if isinstance(item, UnreadRecord) else item

"""The `python` backend: a class that the user wrote."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardwork.connectors.errors import SetupError
from shardwork.inference.backends.base import BackendCheck
from shardwork.inference.media.audio.recording import Recording
from shardwork.inference.media.images.picture import Picture
from shardwork.inference.settings import MediaLimits, PythonSettings, TaskName
from shardwork.inference.tasks.base import (
    Answer,
    Detect,
    LocalPreprocessor,
    Predict,
    Transcribe,
    UnreadRecord,
)
from shardwork.inference.user_code import imported

_BATCH_ROWS = {"transcribe": 16, "detect": 8, "predict": 64}
_BATCH_MEDIA_BYTES = 256 << 20


@dataclass(frozen=True)
class PythonBackend:
    settings: PythonSettings
    task_name: TaskName
    folder: str

    def check(self, commit: str | None) -> BackendCheck:
        found, name = self._class(), self.settings.class_
        if not inspect.isclass(found) or "__call__" not in dir(found):
            raise SetupError(f"backend.class: {name} must be a class with __call__(self, batch).")
        try:
            inspect.signature(found).bind(**self.settings.options)
        except TypeError as error:
            raise SetupError(f"backend.options do not fit {name}: {error}.") from error
        columns = getattr(found, "columns", pa.schema([]))
        if not isinstance(columns, pa.Schema) or (self.task_name == "predict" and not columns):
            raise SetupError(
                f"backend.class: {name} must declare its answer's columns on the class, such as "
                'columns = pa.schema([("label", pa.string())]).'
            )
        return BackendCheck(columns)

    def task(self, limits: MediaLimits, commit: str | None) -> LocalPreprocessor:
        if self.task_name == "transcribe":
            return Transcribe(limits.max_audio_seconds)
        return Detect(limits.max_image_pixels) if self.task_name == "detect" else Predict()

    def load(self, commit: str | None, threads: int, gpu: bool) -> "_UserModel":
        batch_size = self.settings.batch_size or _BATCH_ROWS[self.task_name]
        return _UserModel(self._class()(**self.settings.options), batch_size)

    def _class(self) -> Any:
        return imported("backend.class", self.settings.class_, self.folder)


@dataclass(frozen=True)
class _UserModel:
    call: Callable[[list[Any]], Sequence[Answer]]
    batch_size: int

    def __call__(self, items: Sequence[Any]) -> Sequence[Answer]:
        if set(map(type, items)) == {dict}:
            return self._checked(list(items))
        # The class takes whole arrays, so hours of audio or huge photos do not all come at once.
        if sum(map(_decoded_bytes, items)) > _BATCH_MEDIA_BYTES and (half := len(items) // 2):
            return [*self(items[:half]), *self(items[half:])]
        return self._checked([_plain(item) for item in items])

    def _checked(self, items: list[Any]) -> Sequence[Answer]:
        count, answers = len(items), self.call(items)
        if not isinstance(answers, list | tuple) or len(answers) != count:
            got = len(answers) if isinstance(answers, list) else f"a {type(answers).__name__}"
            raise TypeError(f"__call__ must return a list of {count} dicts, and gave {got}")
        return answers


def _decoded_bytes(item: Any) -> int:
    if isinstance(item, Picture):
        return 3 * item.width * item.height
    return 4 * item.length if isinstance(item, Recording) else 0


def _plain(item: Any) -> Any:
    if isinstance(item, Picture):
        (view,) = item.views()
        return view.pixels
    if isinstance(item, Recording):
        return item.samples()
    return item.read() if isinstance(item, UnreadRecord) else item

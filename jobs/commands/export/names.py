"""Names for exported rows, which stay inside their folder and differ from each other."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from shardwork.inference.media.audio.formats import EXTENSIONS
from shardwork.jobs.output.database import repeated_keys
from shardwork.jobs.output.reader import OutputReader

_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"|?*]|^[. ]|[. ]$')
_MAX_NAME_BYTES = 120
_MAX_FOLDERS = 5


def stem(id: str) -> str:
    """A safe relative path for an id. It drops an audio extension, so players find the file."""
    base, dot, extension = id.rpartition(".")
    path = base if dot and extension.lower() in EXTENSIONS else id
    names = [_safe_name(name) for name in re.split(r"[/\\]+", path) if name]
    *folders, last = names or ["_"]
    # A folder must not take the name of another row's file.
    folders = [re.sub(r"(?i)\.(srt|vtt)$", r"_\1", name) for name in folders[-_MAX_FOLDERS:]]
    return "/".join([*folders, last])


def recording_name(id: str) -> str:
    """For RTTM, whose fields are separated by spaces."""
    return "_".join(stem(id).split())


def repeated_names(reader: OutputReader, name_of: Callable[[str], object]) -> Iterator[str]:
    """Yield the names that `name_of` gives to the ids of more than one row."""

    def names(table: pa.Table) -> pa.Array:
        return pa.array([str(name_of(id)) for id in table["id"].to_pylist()], pa.string())

    return (name for name, _ in repeated_keys(map(names, reader.tables(["id"]))))


class UniqueNames:
    """Gives a suffix to each row whose name another row has too."""

    def __init__(self, reader: OutputReader, name_of: Callable[[str], str]) -> None:
        self._name_of = name_of
        repeated = repeated_names(reader, lambda id: _collision_key(name_of(id)))
        # There may be millions. A false match of hashes only adds a needless suffix.
        self._hashes = np.sort(np.fromiter(map(hash, repeated), np.int64))
        self.has_collisions = bool(len(self._hashes))

    def of(self, id: str, source: str) -> str:
        name = self._name_of(id)
        key = hash(_collision_key(name))
        index = self._hashes.searchsorted(key)
        if index < len(self._hashes) and self._hashes[index] == key:
            name += "-" + hashlib.sha256(source.encode()).hexdigest()[:16]
        return name


def _collision_key(stem: str) -> str:
    """A key that is equal for names that some file system would not tell apart."""
    return unicodedata.normalize("NFD", stem).casefold()


def _safe_name(name: str) -> str:
    return _UNSAFE.sub("_", name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore"))

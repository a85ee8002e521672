"""Remembers which files are planned, and at which version, in 22 bytes a file."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from hashlib import blake2b

import numpy as np
import numpy.typing as npt

# Among a billion files, two names share a fingerprint less than once in ten trillion corpora.
_NAME_BYTES, _VERSION_BYTES = 13, 8
_PRINT = np.dtype(f"S{_NAME_BYTES + _VERSION_BYTES}")


class Seen(IntEnum):
    UNKNOWN = 0
    NOT_YET = 1
    SAME = 2
    CHANGED = 3


class Fingerprints:
    def __init__(self, files: Iterable[tuple[str, str]]) -> None:
        """Takes each file's URI and version, once."""
        packed = bytearray()
        for uri, version in files:
            packed += _digest(uri, _NAME_BYTES) + _digest(version, _VERSION_BYTES)
        self._prints = np.frombuffer(packed, _PRINT)
        self._prints.sort()
        self._seen = np.full(len(self._prints), Seen.NOT_YET, np.uint8)

    @property
    def all_seen(self) -> bool:
        return not (self._seen == Seen.NOT_YET).any()

    def see(self, uris: Sequence[str], versions: Sequence[str]) -> list[int]:
        """Compares files of a listing, and remembers the outcome."""
        if not len(self._prints):
            return [Seen.UNKNOWN] * len(uris)
        places, known = self._find(uris)
        given = _matrix([_digest(version, _VERSION_BYTES) for version in versions], _VERSION_BYTES)
        same = (self._bytes(places)[:, _NAME_BYTES:] == given).all(axis=1)
        self._seen[places[known]] = np.where(same[known], Seen.SAME, Seen.CHANGED)
        return self._outcomes(places, known)

    def recall(self, uris: Sequence[str]) -> list[int]:
        return self._outcomes(*self._find(uris))

    def _outcomes(self, places: npt.NDArray[np.intp], known: npt.NDArray[np.bool]) -> list[int]:
        outcomes: list[int] = np.where(known, self._seen[places], Seen.UNKNOWN).tolist()
        return outcomes

    def _find(self, uris: Sequence[str]) -> tuple[npt.NDArray[np.intp], npt.NDArray[np.bool]]:
        names = [_digest(uri, _NAME_BYTES) for uri in uris]
        places = self._prints.searchsorted(np.array(names, _PRINT)).clip(max=len(self._prints) - 1)
        found = self._bytes(places)[:, :_NAME_BYTES]
        return places, (found == _matrix(names, _NAME_BYTES)).all(axis=1)

    def _bytes(self, places: npt.NDArray[np.intp]) -> npt.NDArray[np.uint8]:
        return self._prints[places].view(np.uint8).reshape(-1, _PRINT.itemsize)


def _digest(text: str, size: int) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()


def _matrix(digests: list[bytes], size: int) -> npt.NDArray[np.uint8]:
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, size)

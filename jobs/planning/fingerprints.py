"""Remembers which files are planned, and at which version, in 22 bytes a file."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from hashlib import blake2b

import numpy as np
import numpy.typing as npt

# Among a billion files, two names share a fingerprint less than once in ten trillion corpora.
_NAME_BYTES, _VERSION_BYTES = 13, 8
_FINGERPRINT = np.dtype(f"S{_NAME_BYTES + _VERSION_BYTES}")


class Seen(IntEnum):
    """What a listing has shown of a file. An UNKNOWN one is not in the plan."""

    UNKNOWN = 0
    NOT_YET = 1
    SAME = 2
    CHANGED = 3


class Fingerprints:
    """A sorted array of hashes of the planned files' names and versions."""

    def __init__(self, files: Iterable[tuple[str, str]]) -> None:
        """Takes each file's URI and version, once."""
        packed = bytearray()
        for uri, version in files:
            packed += _digest(uri, _NAME_BYTES) + _digest(version, _VERSION_BYTES)
        self._fingerprints = np.frombuffer(packed, _FINGERPRINT)
        self._fingerprints.sort()
        self._seen = np.full(len(self._fingerprints), Seen.NOT_YET, np.uint8)

    @property
    def all_seen(self) -> bool:
        return not (self._seen == Seen.NOT_YET).any()

    def see(self, uris: Sequence[str], versions: Sequence[str]) -> list[int]:
        """Compare files of a listing, and remember each one's `Seen`."""
        if not len(self._fingerprints):
            return [Seen.UNKNOWN] * len(uris)
        places, known = self._find(uris)
        given = _matrix([_digest(version, _VERSION_BYTES) for version in versions], _VERSION_BYTES)
        same = (self._bytes(places)[:, _NAME_BYTES:] == given).all(axis=1)
        self._seen[places[known]] = np.where(same[known], Seen.SAME, Seen.CHANGED)
        return self._outcomes(places, known)

    def recall(self, uris: Sequence[str]) -> list[int]:
        """Each file's `Seen` so far."""
        return self._outcomes(*self._find(uris))

    def _outcomes(self, places: npt.NDArray[np.intp], known: npt.NDArray[np.bool]) -> list[int]:
        outcomes: list[int] = np.where(known, self._seen[places], Seen.UNKNOWN).tolist()
        return outcomes

    def _find(self, uris: Sequence[str]) -> tuple[npt.NDArray[np.intp], npt.NDArray[np.bool]]:
        names = [_digest(uri, _NAME_BYTES) for uri in uris]
        places = self._fingerprints.searchsorted(np.array(names, _FINGERPRINT)).clip(
            max=len(self._fingerprints) - 1
        )
        found = self._bytes(places)[:, :_NAME_BYTES]
        return places, (found == _matrix(names, _NAME_BYTES)).all(axis=1)

    def _bytes(self, places: npt.NDArray[np.intp]) -> npt.NDArray[np.uint8]:
        return self._fingerprints[places].view(np.uint8).reshape(-1, _FINGERPRINT.itemsize)


def _digest(text: str, size: int) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()


def _matrix(digests: list[bytes], size: int) -> npt.NDArray[np.uint8]:
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, size)

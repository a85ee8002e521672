"""Remembers which files are planned, and at which version, in 25 bytes a file."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import islice

import numpy as np
import numpy.typing as npt

# Two 64-bit hashes of a file's name, and one of its version. They last only as long as the process.
_NAME_BYTES, _VERSION_BYTES = 16, 8
_FINGERPRINT = np.dtype(f"S{_NAME_BYTES + _VERSION_BYTES}")
_FILES_AT_ONCE = 25_000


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
        remaining = iter(files)
        while some := list(islice(remaining, _FILES_AT_ONCE)):
            names, versions = [uri for uri, _ in some], [version for _, version in some]
            packed += np.hstack([_name_hashes(names), _hashes(versions)]).tobytes()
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
        version_hashes = _hashes(versions)
        same = (self._bytes(places)[:, _NAME_BYTES:] == version_hashes).all(axis=1)
        for index in np.flatnonzero(known & ~same):
            # Files from two earlier roots may have come to one place.
            wanted = np.hstack(
                [self._bytes(places[[index]])[0, :_NAME_BYTES], version_hashes[index]]
            )
            place = min(
                self._fingerprints.searchsorted(wanted.view(_FINGERPRINT))[0], len(self._seen) - 1
            )
            same[index] = (self._bytes(np.array([place]))[0] == wanted).all()
        self._seen[places[known]] = np.where(same[known], Seen.SAME, Seen.CHANGED)
        return self._outcomes(places, known)

    def recall(self, uris: Sequence[str]) -> list[int]:
        """Each file's `Seen` so far."""
        return self._outcomes(*self._find(uris))

    def _outcomes(self, places: npt.NDArray[np.intp], known: npt.NDArray[np.bool]) -> list[int]:
        outcomes: list[int] = np.where(known, self._seen[places], Seen.UNKNOWN).tolist()
        return outcomes

    def _find(self, uris: Sequence[str]) -> tuple[npt.NDArray[np.intp], npt.NDArray[np.bool]]:
        names = _name_hashes(uris)
        places = self._fingerprints.searchsorted(names.view(f"S{_NAME_BYTES}").ravel())
        places = places.clip(max=len(self._fingerprints) - 1)
        return places, (self._bytes(places)[:, :_NAME_BYTES] == names).all(axis=1)

    def _bytes(self, places: npt.NDArray[np.intp]) -> npt.NDArray[np.uint8]:
        return self._fingerprints[places].view(np.uint8).reshape(-1, _FINGERPRINT.itemsize)


def _name_hashes(uris: Sequence[str]) -> npt.NDArray[np.uint8]:
    return np.hstack([_hashes(uris), _hashes([uri + "\0" for uri in uris])])


def _hashes(texts: Sequence[str]) -> npt.NDArray[np.uint8]:
    """Python's own hash of each text, which is SipHash, as a row of bytes."""
    return np.fromiter(map(hash, texts), np.int64, len(texts)).view(np.uint8).reshape(-1, 8)

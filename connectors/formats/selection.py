"""The positions of some of a split's records, as the short text that a plan stores."""

import base64
import zlib

import numpy as np

from shardwork.connectors.formats.batches import Indices


def pack_positions(positions: Indices) -> str:
    """Positions in rising order, as the compressed differences between them."""
    return base64.b64encode(
        zlib.compress(np.diff(positions, prepend=0).astype("<i8").tobytes(), 1)
    ).decode()


def unpack_positions(text: str) -> Indices:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").cumsum()

"""How a row's `source` is spelled, and how to find its file again."""

from collections.abc import Callable, Iterable

from shardwork.connectors.formats import Piece
from shardwork.connectors.text import storable


def of_records(piece: Piece, positions: Iterable[int]) -> list[str]:
    file = storable(piece.uri)
    return [f"{file}#{position}" for position in positions]


def of_piece(piece: Piece) -> str:
    """A media file, or the one row that stands in for the records of an unreadable piece."""
    whole = piece.start == 0 and piece.end is None
    return storable(piece.uri) + ("" if whole else f"#{piece.start}-{piece.end or ''}")


def file_finder(pieces: Iterable[Piece]) -> Callable[[str], str | None]:
    """A function that tells which of these pieces' files a source belongs to, if any."""
    pieces = list(pieces)
    # A prepared row keeps the source that it was first read from. Its unit has only its part.
    if pieces and pieces[0].format == "prepared":
        return lambda source: pieces[0].uri
    whole = {storable(piece.uri): piece.uri for piece in pieces}
    with_records = {storable(piece.uri): piece.uri for piece in pieces if piece.format != "media"}
    return lambda source: whole.get(source) or with_records.get(source.rpartition("#")[0])

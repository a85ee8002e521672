"""The reviewer for embeddings."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.connectors.errors import SetupError
from shardwork.jobs.commands.review.cards import Card
from shardwork.jobs.commands.review.distances import Floats, floats
from shardwork.jobs.commands.review.reviewer import Measure, Reviewer
from shardwork.jobs.commands.scoring.top_rows import Row
from shardwork.jobs.commands.scoring.wer import WordAligner
from shardwork.jobs.output.reader import OutputReader

_AGREEING_COSINE = 0.99
_SHOWN_VALUES = 4


class EmbeddingReviewer(Reviewer):
    """Compares vectors by their cosine."""

    main_columns = ("embedding",)

    def preview(self, row: Row, answer_columns: Sequence[str]) -> dict[str, str]:
        return super().preview(_abbreviated(row), answer_columns)

    def measures(self, rows: pa.Table, answer_columns: Sequence[str]) -> list[Measure]:
        vectors = rows["embedding"]
        measures = [
            Measure("Dimensions", pc.list_value_length(vectors)),
            Measure("Norms", pa.array(np.sqrt(_dots(vectors, vectors)).round(4))),
        ]
        others = [name for name in answer_columns if name != "embedding"]
        return measures + super().measures(rows, others)

    def card(self, reader: OutputReader, row: Row) -> Card:
        return super().card(reader, _abbreviated(row))

    def distances(
        self, name: str, old: pa.ChunkedArray, new: pa.ChunkedArray, aligner: WordAligner | None
    ) -> Floats:
        cosines = _cosines(old, new)
        return np.where(cosines >= _AGREEING_COSINE, 0, 1 - cosines)

    def similarities(self, a: pa.Table, b: pa.Table) -> Floats:
        return _cosines(a["embedding"], b["embedding"])

    def difference(self, old: Row, new: Row, columns: Sequence[str]) -> tuple[str, str]:
        (cosine,) = _cosines(*(pa.chunked_array([[row["embedding"]]]) for row in (old, new)))
        before, after = (_abbreviated(row)["embedding"] for row in (old, new))
        return before, f"{after}, with a cosine of {cosine:.4f}"

    def difference_card(
        self, b: OutputReader, old: Row, new: Row, columns: Sequence[str], *, raw: bool
    ) -> Card:
        return Card(new, fields=[("embedding", " → ".join(self.difference(old, new, columns)))])


def _abbreviated(row: Row) -> Row:
    vector = row["embedding"] or ()
    first = ", ".join(f"{value or 0:.3g}" for value in vector[:_SHOWN_VALUES])
    return row | {"embedding": f"[{first}, …] ({len(vector)} values)"}


def _dots(a: pa.ChunkedArray, b: pa.ChunkedArray) -> Floats:
    rows = np.repeat(np.arange(len(a)), pc.list_value_length(a).fill_null(0).to_numpy())
    products = floats(pc.list_flatten(a)) * floats(pc.list_flatten(b))
    return np.bincount(rows, products, len(a)).astype(np.float64)


def _cosines(a: pa.ChunkedArray, b: pa.ChunkedArray) -> Floats:
    if not pc.list_value_length(a).equals(pc.list_value_length(b)):
        raise SetupError("The outputs' embeddings differ in length, so they cannot be compared.")
    squares_a, squares_b = _dots(a, a), _dots(b, b)
    with np.errstate(invalid="ignore"):
        cosines = _dots(a, b) / np.sqrt(squares_a * squares_b)
    return np.where(np.isnan(cosines), squares_a == squares_b, cosines)

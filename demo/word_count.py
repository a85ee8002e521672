"""The smallest model that the `python` backend can run."""

from typing import Any

import pyarrow as pa


class WordCount:
    columns = pa.schema([("words", pa.int32())])

    def __init__(self, field: str) -> None:
        self.field = field

    def __call__(self, batch: list[dict[str, Any]]) -> list[dict[str, int]]:
        return [{"words": len(record[self.field].split())} for record in batch]

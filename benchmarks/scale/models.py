"""Models that cost next to nothing, or only time. Every contender calls the same functions."""

import time
from pathlib import Path
from typing import Any

import pyarrow as pa


def words(text: str) -> int:
    return len(text.split())


def loudness(samples: Any) -> float:
    return float(abs(samples).max())


class Words:
    columns = pa.schema([("answer", pa.int64())])

    def __call__(self, batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{"answer": words(record["text"])} for record in batch]


class ArrowWords(Words):
    batch_format = "arrow"
    input_schema = pa.schema([("text", pa.string())])

    def __call__(self, batch: pa.RecordBatch) -> dict[str, list[int]]:
        return {"answer": [words(text) for text in batch["text"].to_pylist()]}


class CountedWords(ArrowWords):
    """Notes the size of each batch in a file."""

    def __init__(self, notes: str) -> None:
        self._notes = Path(notes)

    def __call__(self, batch: pa.RecordBatch) -> dict[str, list[int]]:
        with self._notes.open("a") as notes:
            notes.write(f"{len(batch)}\n")
        return super().__call__(batch)


class Loudness:
    columns = pa.schema([("answer", pa.float64())])

    def __init__(self, pause: float = 0) -> None:
        self._pause = pause

    def __call__(self, batch: list[Any]) -> list[dict[str, Any]]:
        if self._pause:
            time.sleep(self._pause)
        return [{"answer": loudness(samples)} for samples in batch]


class Sleeper(Loudness):
    """Waits as a process does on a GPU, and notes when, in a file of its own."""

    def __init__(self, notes: str, seconds_a_row: float) -> None:
        super().__init__()
        self._notes, self._seconds = Path(notes, str(time.time_ns())), seconds_a_row

    def __call__(self, batch: list[Any]) -> list[dict[str, Any]]:
        began = time.time()
        time.sleep(self._seconds * len(batch))
        with self._notes.open("a") as notes:
            print(began, time.time(), file=notes)
        return super().__call__(batch)

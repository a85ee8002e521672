"""A backend with a secret in its transcripts, and steps that redact it, or fail on it."""

import ctypes
import os
import time
from pathlib import Path

import pyarrow as pa

SECRET = "Rumpelstiltskin"


def transcript(tenths):
    """Four words of a second each. The last is the recording's length in tenths of a second."""
    texts = ["Hello,", "Mr.", f"{SECRET}.", str(tenths)]
    words = [{"start": at, "end": at + 1, "text": text} for at, text in enumerate(texts)]
    text = " ".join(texts)
    return {"text": text, "segments": [{"start": 0, "end": 4, "text": text, "words": words}]}


class Teller:
    def __call__(self, batch):
        return [transcript(len(samples) // 1600) for samples in batch]


def fragile(row):
    """It fails in a way of its own for each length from 2 to 7, and quotes the row if it can."""
    text = row["text"]
    if text.endswith("2"):
        raise KeyError(text) from ValueError(text)
    if text.endswith("3"):
        return {**row, "confidence": text}
    if text.endswith("4"):
        return {**row, text: 1}
    if text.endswith("5"):
        return text
    if text.endswith("6") and "DEADLY" in os.environ:
        ctypes.string_at(0)
    if text.endswith("7") and "DEADLY" in os.environ:
        time.sleep(1000)
    return row


def watch_output(row):
    """Copies aside all that the output holds at this moment."""
    output = Path(os.environ["WATCHED"])
    for path in output.rglob("*"):
        if path.name.startswith("checkpoint"):
            (output.parent / f"seen-{time.monotonic_ns()}").write_bytes(path.read_bytes())
    return row


def blank_note(row):
    return {**row, "input_note": "-"}


def record_type(row):
    return {**row, "tag": type(row["input_n"]).__name__}


class Measure:
    """Describes its items, and spoils them."""

    columns = pa.schema([("item", pa.string()), ("batch", pa.int64())])

    def __init__(self, prefix="", api_key=None):
        self.prefix = prefix

    def __call__(self, items, rows):
        for item, row in zip(items, rows, strict=True):
            is_record = isinstance(item, dict)
            row["item"] = self.prefix + str(sorted(item) if is_record else (item.dtype, item.shape))
            row["batch"] = len(rows)
            item.clear() if is_record else item.fill(0)
        return rows


class Lengths:
    batch_format = "arrow"
    input_schema = pa.schema([("id", pa.string())])
    columns = pa.schema([("length", pa.int64())])

    def __call__(self, batch):
        return {"length": [len(id) for id in batch["id"].to_pylist()]}


def halves(samples):
    """A diarization in which the second speaker takes over at 1.9 s."""
    assert (samples.dtype, samples.ndim) == ("float32", 1)
    return [(0, 1.9, "A"), (1.9, 4, 7)]


def no_turns(samples):
    return [SECRET]


def without_secrets(row):
    return row | {"text": row["text"].replace("secret", "")}

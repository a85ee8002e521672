"""Classes for the `python` backend that take files, or any options."""

import json
from pathlib import Path

import pyarrow as pa


class Reader:
    """Answers with the text of its files, and where they were. A record's `do` fails it."""

    columns = pa.schema([("read", pa.string()), ("path", pa.string())])

    def __init__(self, weights, rewrites=False):
        path = Path(weights)
        found = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
        text = " ".join(file.read_text() for file in found if file.is_file())
        self.answer = {"read": text, "path": weights}
        if rewrites:
            path.write_text("rewritten")

    def __call__(self, batch):
        if any(record.get("do") for record in batch):
            raise ValueError("told to fail")
        return [self.answer] * len(batch)


class Leaky:
    """Takes any options, and quotes them when a record's `do` makes it fail."""

    columns = pa.schema([("types", pa.string())])

    def __init__(self, **options):
        self.options = options

    def __call__(self, batch):
        if any(record.get("do") for record in batch):
            raise ValueError(json.dumps(self.options))
        types = {type(value).__name__ for value in self.options.values()}
        return [{"types": " ".join(sorted(types))}] * len(batch)

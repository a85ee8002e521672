"""Classes for the `python` backend."""

import asyncio
import ctypes
import json
import os
import re
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa


class Echo:
    """Answers with the record as it arrived. A record's `do` makes it misbehave."""

    columns = pa.schema([("seen", pa.string()), ("tag", pa.string())])

    def __init__(
        self, journal=None, tag="", fixed=False, seconds=0.0, gate=None, api_key=None, pause=None
    ):
        self.journal, self.tag, self.fixed, self.seconds = journal, tag, fixed, seconds
        self.gate, self.api_key, self.pause = gate, api_key, pause

    def __call__(self, batch):
        if self.journal:
            with open(self.journal, "a") as journal:
                journal.write("".join(f"{os.getpid()} {record['id']}\n" for record in batch))
        while self.gate and not Path(self.gate).exists():
            time.sleep(0.05)
        # Where `pause` names a file, it takes its time only while that is there.
        time.sleep(self.seconds * (not self.pause or Path(self.pause).exists()))
        return [self.answer(record) for record in batch]

    def answer(self, record):
        match None if self.fixed else record.get("do"):
            case "raise":
                record.clear()
                raise ValueError(f"told to fail with key {self.api_key}")
            case "segfault":
                ctypes.string_at(0)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                re.match(r"(a+)+$", "a" * 64 + "b")  # holds the GIL
            case "exit":
                raise SystemExit(0)
            case "cancel":
                raise asyncio.CancelledError
            case "oom":
                raise MemoryError
            case "wrong type":
                return {"seen": 5}
            case "undeclared":
                return {"seen": "", "extra": 1}
            case "no dict":
                return "text"
        return {"seen": json.dumps(record, default=repr), "tag": self.tag}


class ArrowEcho(Echo):
    batch_format = "arrow"
    input_schema = pa.schema([("id", pa.string()), ("do", pa.string())])

    def __call__(self, batch):
        assert isinstance(batch, pa.RecordBatch)
        answers = super().__call__(batch.to_pylist())
        return {name: [answer.get(name) for answer in answers] for name in answers[0]}


class Sizes:
    """Answers with the size of each row's batch."""

    columns = pa.schema([("size", pa.int64())])

    def __call__(self, batch):
        return [{"size": len(batch)}] * len(batch)


class ArrowSizes(Sizes):
    batch_format = "arrow"
    input_schema = pa.schema([("id", pa.string())])

    def __call__(self, batch):
        return {"size": np.full(len(batch), len(batch))}


class Short(Echo):
    def __call__(self, batch):
        return super().__call__(batch)[1:]


class Wider(Echo):
    columns = Echo.columns.append(pa.field("more", pa.int64()))


class Clashing(Echo):
    columns = pa.schema([("Source", pa.string())])


class FailsToLoad(Echo):
    def __init__(self):
        raise RuntimeError("no weights")


class CrashesOnLoad(Echo):
    def __init__(self):
        ctypes.string_at(0)


class Slow(Echo):
    def answer(self, record):
        time.sleep(0.4)
        return super().answer(record)


class BreaksItsGpu(Echo):
    """Stands in for a device-side assert: after one bad row, every call to CUDA fails."""

    def __init__(self):
        super().__init__()
        self.broken = False
        cuda = SimpleNamespace(is_initialized=lambda: True, synchronize=self.synchronize)
        sys.modules["torch"] = SimpleNamespace(cuda=cuda, Tensor=type("Tensor", (), {}))

    def synchronize(self):
        if self.broken:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def answer(self, record):
        self.broken |= record["do"] == "assert"
        self.synchronize()
        return super().answer(record)


class Devices:
    """Answers with its process and its GPUs, once so many workers have each been given rows."""

    columns = pa.schema([("pid", pa.int64()), ("visible", pa.string())])

    def __init__(self, folder, workers):
        self.folder, self.workers = Path(folder), workers

    def __call__(self, batch):
        self.folder.mkdir(exist_ok=True)
        (self.folder / str(os.getpid())).touch()
        deadline = time.monotonic() + 60
        while len(os.listdir(self.folder)) < self.workers and time.monotonic() < deadline:
            time.sleep(0.05)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return [{"pid": os.getpid(), "visible": visible} for _ in batch]


class Listener:
    """For `transcribe`: describes the samples that it is given."""

    columns = pa.schema([("samples", pa.int64()), ("peak", pa.float64())])

    def __call__(self, batch):
        assert all(item.dtype == np.float32 and item.ndim == 1 for item in batch)
        return [
            {"text": "heard", "samples": len(item), "peak": np.abs(item).max(initial=0)}
            for item in batch
        ]


class Looker:
    """Reports what it is shown, and boxes all that is dark."""

    columns = pa.schema([("shape", pa.list_(pa.int64())), ("mean", pa.float64())])

    def __init__(self, corners=4, key="box"):
        self.corners, self.key = corners, key

    def __call__(self, batch):
        answers = []
        for pixels in batch:
            assert pixels.dtype == np.uint8
            assert pixels.flags.writeable
            ys, xs = np.nonzero(pixels.max(axis=2) < 64)
            box = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) if len(xs) else None
            dark = [] if box is None else [{"label": "dark", self.key: box[: self.corners]}]
            answers.append({"detections": dark, "shape": pixels.shape, "mean": pixels.mean()})
        return answers


class Counting(Listener):
    """Says how many rows shared its call."""

    def __init__(self, gate=None, loaded=None):
        self.gate = gate
        while loaded and not Path(loaded).exists():
            time.sleep(0.05)

    def __call__(self, batch):
        while self.gate and not Path(self.gate).exists():
            time.sleep(0.05)
        if any(len(samples) == 666 for samples in batch):
            raise ValueError("unlucky")
        return [{"text": f"  One of   {len(batch)}, Sir! "} for _ in batch]


def shout(text):
    return None if "One of" not in text else text.upper()


class Placed(Echo):
    """Answers with the node and the GPU that it is on."""

    def answer(self, record):
        import ray

        node = ray.get_runtime_context().get_node_id()
        return {"seen": node, "tag": os.environ.get("CUDA_VISIBLE_DEVICES")}


class Parrot:
    """Says what `lines` has for the clip's tenths of a second, in two segments."""

    def __init__(self, lines):
        self.lines = lines

    def __call__(self, batch):
        return [self.answer(self.lines[round(len(item) / 1600) - 1]) for item in batch]

    def answer(self, text):
        if text.startswith("raise"):
            raise ValueError(text)
        segments = [
            {"start": 0, "end": 1.5, "text": text},
            {"start": 3661, "end": 3662, "text": "!"},
        ]
        return {
            "text": text,
            "confidence": 1 / (1 + len(text)),
            "language": "en",
            "segments": segments,
        }


class Boxer(Looker):
    """Boxes what is dark, a little to the right of it."""

    def __init__(self, shift=0, label="dark"):
        super().__init__()
        self.shift, self.label = shift, label

    def __call__(self, batch):
        answers = super().__call__(batch)
        for one in (one for answer in answers for one in answer["detections"]):
            box = one["box"] + np.array([self.shift, 0, self.shift, 0])
            one.update(box=box, label=self.label, score=1 / (1 + int(box[0])))
        return answers

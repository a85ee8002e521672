"""`embed` beside sentence-transformers, and `classify` beside the transformers pipeline."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks.race import CORES, Model, race
from benchmarks.scores import Result
from shardwork.connectors.media import EmbeddedMedia
from shardwork.inference.rows import RowInput
from shardwork.jobs.config.load import build_job
from shardwork.jobs.deploy.serve import local_backend

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"
_PEER_SCRIPT = """
import json, sys, pyarrow as pa, pyarrow.parquet as pq, torch
from sentence_transformers import SentenceTransformer
torch.set_num_threads(int(sys.argv[4]))
texts = [json.loads(line)["text"] for line in open(sys.argv[1])]
vectors = SentenceTransformer(sys.argv[3], device="cpu").encode(texts)
pq.write_table(pa.table({"embedding": list(vectors)}), sys.argv[2])
"""


def texts(data: Path, count: int) -> list[str]:
    """Sentences and paragraphs: from one to eight of the speech corpus's transcripts."""
    lines = (data / "speech/manifest.jsonl").read_text().splitlines()
    sentences, rng = [json.loads(line)["text"].lower() for line in lines], random.Random(0)
    return [". ".join(rng.sample(sentences, rng.choice((1, 1, 1, 2, 3, 8)))) for _ in range(count)]


def ours(task: str, model: str, mode: str) -> Model:
    """As a worker runs a unit: preprocessing, sorting and batches."""
    given = {"uri": "unused", "text": "text"} if task == "embed" else "unused"
    settings = {"task": task, "input": given, "output": "unused"}
    backend = local_backend(build_job(settings | {"backend": {"model": model, "mode": mode}}))
    pin = backend.check(None).pin
    preprocessor, loaded = backend.preprocessor(pin), backend.load(pin, 1, False)

    def encode(row: str | bytes) -> tuple[Any, int]:
        media = EmbeddedMedia(row) if isinstance(row, bytes) else None
        return preprocessor.encode(RowInput({"text": row}, text_field="text"), media, 1 << 28)

    def answer(rows: Sequence[Any]) -> list[Any]:
        items, keys = zip(*map(encode, rows), strict=True)
        order, answers = np.argsort(keys, kind="stable"), []
        for start in range(0, len(order), loaded.batch_size):
            batch: Any = loaded([items[row] for row in order[start : start + loaded.batch_size]])
            answers += list(batch.column(0).to_numpy(zero_copy_only=False))
        return [answers[place] for place in np.argsort(order)]

    return answer


def sentence_transformers() -> Model:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, device="cpu")
    return lambda rows: list(model.encode(list(rows)))


def pipeline(batch_size: int) -> Model:
    import io

    import transformers
    from PIL import Image

    classify = transformers.pipeline("image-classification", VIT, device="cpu")

    def answer(rows: Sequence[bytes]) -> list[Any]:
        images = [Image.open(io.BytesIO(row)) for row in rows]
        return [labels[0]["label"] for labels in classify(images, batch_size=batch_size)]

    return answer


def closeness(vectors: Any, expected: Any) -> str:
    vectors, expected = np.array(vectors), np.array(expected)
    cosines = (vectors * expected).sum(1)
    difference = np.abs(vectors - expected).max()
    return f"Within {difference:.0e}; cosine {cosines.mean():.4f}, at worst {cosines.min():.4f}"


def embeddings(data: Path) -> Iterator[Result]:
    contenders = {mode: partial(ours, "embed", MINILM, mode) for mode in ("exact", "fast")}
    laps = race(contenders | {"peer": sentence_transformers}, texts(data, 4000), 1000)
    for mode in contenders:
        accuracy = closeness(laps[mode].answers, laps["peer"].answers)
        seconds = laps[mode].seconds, laps["peer"].seconds
        yield Result(f"MiniLM, {mode}", "sentence-transformers", *seconds, accuracy)


def labels(data: Path) -> Iterator[Result]:
    photos = [path.read_bytes() for path in sorted(data.glob("detection/images/*"))]
    contenders = {mode: partial(ours, "classify", VIT, mode) for mode in ("exact", "fast")}
    peers = {f"batches of {size}": partial(pipeline, size) for size in (1, 8)}
    laps = race(contenders | peers, photos, 8)
    best = min(peers, key=lambda name: laps[name].seconds)
    for mode in contenders:
        same = sum(map(str.__eq__, laps[mode].answers, laps[best].answers))
        seconds = laps[mode].seconds, laps[best].seconds
        accuracy = f"{same} of {len(photos)} top labels the same"
        yield Result(f"ViT labels, {mode}", f"The pipeline, in {best}", *seconds, accuracy)


def whole_process(data: Path, scratch: Path) -> Iterator[Result]:
    corpus = scratch / "texts.jsonl"
    records = ({"id": f"{row:06}", "text": text} for row, text in enumerate(texts(data, 4000)))
    corpus.write_text("".join(json.dumps(record) + "\n" for record in records))

    def timed(*arguments: Any) -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        return time.perf_counter() - began

    peer_seconds = timed("-c", _PEER_SCRIPT, corpus, scratch / "peer.parquet", MINILM, CORES)
    expected = pq.read_table(scratch / "peer.parquet")["embedding"].to_pylist()
    for mode in ("exact", "fast"):
        flags = ["--text", "text", "--model", MINILM, "--mode", mode, "--set", "input.id=id"]
        seconds = timed("-m", "shardwork", "embed", corpus, scratch / mode, *flags)
        vectors = pq.read_table(scratch / mode).sort_by("id")["embedding"].to_pylist()
        work, peer = f"MiniLM, {mode}, whole process", "A sentence-transformers script"
        yield Result(work, peer, seconds, peer_seconds, closeness(vectors, expected))

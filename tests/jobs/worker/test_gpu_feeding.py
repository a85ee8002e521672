"""A worker with a GPU decodes no audio, and its units are sized by their duration."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwork.connectors.errors import StoreError
from shardwork.inference.media.audio import decoding, preprocess
from shardwork.inference.media.audio.spill import SpilledSamples
from shardwork.inference.tasks import transcribe
from shardwork.inference.unit_size import UnitSize
from shardwork.jobs.executors.ray import blocks
from shardwork.jobs.executors.sizing import Node
from shardwork.jobs.worker.worker import Worker
from tests.support.harness import (
    InProcessExecutor,
    changed,
    files,
    jsonl,
    listener_job,
    put,
    rows,
    run,
    tuned,
    wav,
)

SECOND = 64_000
"""Of decoded audio, in bytes."""


class WithGpu(InProcessExecutor):
    def nodes(self):
        return [Node(cpus=4, gpus=1)]


def test_what_no_shard_can_hold_reaches_the_worker_decoded(tmp_path, monkeypatch):
    lengths = [1, 9, 2, 5, 1]
    for number, seconds in enumerate(lengths):
        put(tmp_path / f"in/{number}.wav", wav(seconds, level=0.1 * (number + 1), rate=8000))
    job = listener_job(tmp_path, resources__unit_rows=2)
    run(changed(job, output=str(tmp_path / "plain")))
    spilled, open_audio, call = [], decoding.open_audio, Worker.__call__

    def without_decoders(worker, shard):
        spilled.append(len(shard.spilled))
        on_disk = [path for path in files(tmp_path / "out") if path.name.startswith("spill-")]
        assert len(on_disk) == len(shard.spilled), "those of committed units must be gone"
        monkeypatch.setattr(decoding, "open_audio", None)
        outcome = call(worker, shard)
        monkeypatch.setattr(decoding, "open_audio", open_audio)
        return outcome

    monkeypatch.setattr(Worker, "__call__", without_decoders)
    monkeypatch.setattr(preprocess, "PIECE_SAMPLES", 50_000)
    run(job, tuned(shard_bytes=3 * SECOND), WithGpu())
    assert [bool(count) for count in spilled] == [True, True, False]
    ours, plain = (
        {id: (row["samples"], row["peak"]) for id, row in rows(tmp_path / name).items()}
        for name in ("out", "plain")
    )
    assert ours == plain


def test_a_piece_that_is_gone_is_decoded_again():
    samples = np.arange(10, dtype=np.float32)

    def gone():
        raise StoreError("missing", "gone")

    source = SpilledSamples([samples[:4].tobytes, gone], lambda: np.split(samples, [3, 7]))
    assert np.concatenate(list(source())).tolist() == samples.tolist()


@pytest.mark.parametrize("corpus", ["in", "m.jsonl"])
def test_units_hold_about_as_much_audio_as_fits(tmp_path, monkeypatch, corpus):
    def small(*arguments, **options):
        return UnitSize(*arguments, max_decoded_bytes=10 * SECOND)

    monkeypatch.setattr(transcribe, "UnitSize", small)
    for number in range(200):
        put(tmp_path / f"in/{number:03}.wav", wav(1, rate=1000))
    put(tmp_path / "m.jsonl", jsonl({"audio": f"in/{number:03}.wav"} for number in range(200)))
    given = {"uri": str(tmp_path / corpus), **({"media": "audio"} if corpus != "in" else {})}
    assert run(listener_job(tmp_path, input=given, resources={}), executor=WithGpu()).rows == 200
    sizes = [pq.read_metadata(part).num_rows for part in sorted((tmp_path / "out").glob("part-*"))]
    assert 8 <= np.median(sizes) <= max(sizes) <= 12, sizes


def test_large_arrays_cross_ray_with_no_copy():
    arrays = [np.arange(70_001, dtype=np.uint8), np.arange(20_000, dtype=np.float32), np.ones(3)]
    block = blocks.pack(7, arrays)
    ((number, again),) = blocks.unpack(block)
    assert (number, [one.tolist() for one in again]) == (7, [one.tolist() for one in arrays])
    shared = np.frombuffer(block["buffers"].chunk(0).buffers()[2], np.uint8)
    assert [np.shares_memory(one, shared) for one in again] == [True, True, False]
    assert all(one.flags.aligned for one in again)
    empty = blocks.as_block(pickle.dumps((1, [])))
    assert blocks.unpack(pa.concat_tables([block, empty]).combine_chunks()[1:]) == [(1, [])]

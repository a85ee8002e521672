"""Splits, batches and calls are bounded by what a file holds, however small it is on disk."""

import gzip
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.registry import detect_format, format_of, read_records, split_file
from shardwork.connectors.stores.client import Stores
from shardwork.inference.unit_size import UnitSize
from shardwork.jobs.config.load import build_job
from shardwork.jobs.planning.units import plan_units
from tests.support.harness import echo_job, jsonl, put, rows, run

MIB = 1 << 20
ROWS = 1024
LONG = "x" * (100 << 10)


def whole(stores, path):
    return Split.whole(stores.stat(f"file://{path}"), detect_format(path.name, named=True).name)


def repeated(values, indices):
    """Written without the Arrow schema, it reads back as plain text."""
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), values)


def lists_of(values, length):
    return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, length, dtype=np.int32), values)


SAME = repeated([LONG], [0] * ROWS)
DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
# Each has 100 MiB in its last ROWS rows.
PARQUET = {
    "dictionary": lambda: (SAME, {}),
    "small groups": lambda: (SAME, {"row_group_size": 32}),
    "in a list": lambda: (lists_of(repeated([LONG[:10240]], [0] * 10 * ROWS), 10), {}),
    "in a struct": lambda: (pa.StructArray.from_arrays([pa.nulls(ROWS), SAME], ["a", "b"]), {}),
    "after short rows": lambda: (repeated(["a", LONG], [0] * 70_000 + [1] * ROWS), {}),
    "json": lambda: (pa.array([f'"{LONG}"'] * ROWS, pa.json_()), {}),
    "shared prefixes": lambda: (pa.array([LONG] * ROWS), DELTA),
    "runs of numbers": lambda: (lists_of(np.zeros(12_800 * ROWS), 12_800), {}),
}


@pytest.mark.parametrize("kind", PARQUET)
def test_parquet_is_split_and_read_by_its_decoded_size(tmp_path, kind):
    column, options = PARQUET[kind]()
    path, stores = tmp_path / "a.parquet", Stores()
    pq.write_table(pa.table({"c": column}), path, store_schema=False, compression="zstd", **options)
    assert path.stat().st_size < MIB
    splits = split_file(stores, whole(stores, path), 65_536, 16 * MIB)
    assert sum(split.rows for split in splits) == len(column)
    assert 100 < max(split.rows for split in splits) < 200
    batches = format_of(splits[0]).read(stores, whole(stores, path), None)
    assert max(batch.column("c").nbytes for batch in batches) < 10 * MIB


def test_one_long_value_does_not_make_all_splits_small(tmp_path):
    path, stores = tmp_path / "a.parquet", Stores()
    column = repeated(["a", LONG], [1] + [0] * 99_999)
    pq.write_table(pa.table({"c": column}), path, store_schema=False)
    assert len(split_file(stores, whole(stores, path), 65_536, 16 * MIB)) == 2


@pytest.mark.parametrize("name", ["a.csv.gz", "a.tsv.zst", "a.jsonl.gz", "a.jsonl.zst"])
def test_compressed_text_is_split_and_read_by_its_decompressed_size(tmp_path, name):
    line = "x" * (MIB // 2)
    text = jsonl([{"c": line}] * 32) if "jsonl" in name else ("c\n" + f"{line}\n" * 32).encode()
    data = (
        gzip.compress(text, 1) if name.endswith("gz") else pa.compress(text, "zstd", asbytes=True)
    )
    path, stores = put(tmp_path / name, data), Stores()
    splits = split_file(stores, whole(stores, path), 65_536, 4 * MIB)
    assert [split.rows for split in splits] == [8] * 4
    with closing(format_of(splits[0]).read(stores, whole(stores, path), None)) as batches:
        assert len(next(batches)) <= 4


def test_a_wide_header_is_not_repeated_in_each_error(tmp_path):
    header = ",".join(f"column{number}" for number in range(50_000))
    path, stores = put(tmp_path / "a.csv", header + "\nshort" * 100), Stores()
    records = read_records(stores, whole(stores, path), None)
    assert [len(record.fields.message) < 1000 for record in records] == [True] * 100


class Weighs:
    columns = pa.schema([("call_bytes", pa.int64())])

    def __call__(self, batch):
        return [{"call_bytes": sum(len(record["file"]) for record in batch)}] * len(batch)


class ArrowWeighs(Weighs):
    batch_format = "arrow"
    input_schema = pa.schema([("file", pa.binary())])

    def __call__(self, batch):
        return {"call_bytes": [batch["file"].nbytes] * len(batch)}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Weighs", "ArrowWeighs"])
def test_a_predict_call_has_at_most_256_mib_of_media(tmp_path, model):
    with put(tmp_path / "in/large.bin", b"").open("wb") as file:
        file.truncate(50 * MIB)
    put(tmp_path / "in/a.jsonl", jsonl({"id": n, "file": "large.bin"} for n in range(8)))
    run(echo_job(tmp_path, input__media="file", backend__class=f"{__name__}:{model}"))
    sizes = [row["call_bytes"] for row in rows(tmp_path / "out").values()]
    assert [50 * MIB < size <= 256 * MIB for size in sizes] == [True] * 8


@pytest.mark.parametrize(("count", "row_bytes"), [(8, MIB), (300, 50_000)])
def test_small_files_share_a_unit_by_their_decompressed_size(tmp_path, count, row_bytes):
    stores, data = Stores(), gzip.compress(jsonl([{"c": "x" * row_bytes}] * 2))
    files = [whole(stores, put(tmp_path / f"{n}.jsonl.gz", data)) for n in range(count)]
    size = UnitSize(8192, 8192, 5 * MIB, 1)
    units = list(plan_units(stores, build_job(echo_job(tmp_path)), files, size, taper=False))
    assert 2 * MIB < max(map(len, units)) * 2 * row_bytes < 6 * MIB

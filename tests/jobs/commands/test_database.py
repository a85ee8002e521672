"""The temporary DuckDB database, and the join of two outputs that runs in it."""

import os
import resource
import signal
import tempfile
import threading
from contextlib import contextmanager
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from shardwork.connectors.errors import FatalError
from shardwork.jobs.commands.compare.join import IdJoin
from shardwork.jobs.output.database import DatabaseLimits, TempDatabase, repeated_keys

VALUES = [
    (pa.null(), None),
    (pa.float16(), np.float16(1.5)),
    (pa.uint64(), 2**64 - 1),
    (pa.decimal256(60, 3), Decimal("1" * 50)),
    (pa.time64("ns"), 1000),
    (pa.date64(), 86_400_000),
    (pa.duration("ns"), 1),
    (pa.timestamp("ns", "Asia/Tokyo"), 1),
    (pa.binary(3), b"a\0\xff"),
    (pa.large_string(), "a\0b"),
    (pa.string_view(), "x" * 30),
    (pa.list_(pa.dictionary(pa.int32(), pa.string())), ["a", None]),
    (pa.map_(pa.string(), pa.duration("ns")), [("a", 1), ("a", None)]),
    (pa.struct([("a", pa.int8()), pa.field("A", pa.string(), nullable=False)]), {"a": 1, "A": "x"}),
    (pa.list_(pa.float32(), 2), [1, None]),
    (pa.large_list(pa.list_(pa.duration("s"))), [[1], None, []]),
    (pa.list_view(pa.duration("ns")), [1, 2]),
    (pa.uuid(), b"0123456789abcdef"),
    (pa.json_(), '{"a":  1}'),
]


def joined(a, b, **limits):
    with TempDatabase(DatabaseLimits(**limits)) as database:
        join = IdJoin(database, a, b)
        rows_a, rows_b = zip(*join.pairs(), strict=True)
    return join, pa.concat_tables(rows_a), pa.concat_tables(rows_b)


def wide_rows(count, size):
    ids = list(map(str, range(count)))
    random = np.random.default_rng(0)
    return pa.table({"id": ids, "source": ids, "value": [random.bytes(size) for _ in ids]})


@pytest.mark.parametrize(("type", "value"), VALUES, ids=[str(type) for type, _ in VALUES])
@pytest.mark.parametrize("width", [1, 5000])
def test_a_join_keeps_any_type_and_name(type, value, width):
    column = pa.array([value, None, value, value, None], type)
    names = ['x"; --', "X", "x", "position", "c0", ""]
    table = pa.table({"id": list("abcde"), "source": list("abcde")} | dict.fromkeys(names, column))
    table = table.append_column("padding", pa.repeat("x" * width, 5))
    _, a, b = joined([table[:1], table[1:]], [table[3:], table[:3]], batch_rows=3)
    b.validate(full=True)
    assert a.to_pylist() == b.to_pylist() == table.to_pylist()


def test_repeated_ids_are_paired_in_order_of_source():
    a = pa.table(
        {"id": ["x", "y", "x", "x", "Y"], "source": ["a#100", "a#5", "a#9", "a#10", "a#6"]}
    )
    b = pa.table({"id": ["x", "z", "x", "y"], "source": ["b#20", "b#0", "b#3", "b#1"]})
    join, rows_a, rows_b = joined([a], [b])
    assert rows_a["source"].to_pylist() == ["a#5", "a#9", "a#10"]
    assert rows_b["source"].to_pylist() == ["b#1", "b#3", "b#20"]
    assert (join.unmatched(), join.has_repeated_ids) == ((2, 1), True)


def test_wide_rows_take_none_of_duckdbs_memory():
    table = wide_rows(400, 100_000)
    assert joined([table], [table], memory_bytes=24 << 20, max_memory_bytes=24 << 20)[2] == table


def test_wide_rows_may_come_after_narrow_ones_and_between_them():
    wide, narrow = wide_rows(600, 100_000), wide_rows(600, 1)
    tables = [narrow[:100], wide[100:300], narrow[300:400], wide[400:]]
    _, a, b = joined(tables, tables[::-1], memory_bytes=24 << 20, max_memory_bytes=24 << 20)
    assert a == b
    assert a.sort_by("id") == pa.concat_tables(tables).sort_by("id")


def test_long_ids_get_the_memory_that_they_need():
    ids = [f"{number:020000}" for number in range(400)]
    table = pa.table({"id": ids, "source": ids})
    assert joined([table], [table], memory_bytes=4 << 20)[2] == table
    with pytest.raises(FatalError, match="too large"):
        joined([table], [table], memory_bytes=4 << 20, max_memory_bytes=4 << 20)


def test_repeated_keys():
    keys = [pa.array(["b", "a", "A", "b"]), pa.array([], pa.string()), pa.array(["a", "b"])]
    assert list(repeated_keys(keys)) == [("a", 2), ("b", 3)]
    assert list(repeated_keys([])) == list(repeated_keys([pa.array([], pa.string())])) == []


def test_queries_reach_no_file_and_load_no_extension(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with TempDatabase() as database:
        with pytest.raises(duckdb.PermissionException):
            list(database.query("SELECT * FROM read_csv(?)", [f"{tmp_path}/a.csv"]))
        for name in ("autoload_known_extensions", "autoinstall_known_extensions"):
            (result,) = database.query(f"SELECT current_setting('{name}') AS is_on")
            assert result.to_pylist() == [{"is_on": False}]


@pytest.mark.parametrize("columns", ["max(md5(range::VARCHAR))", "md5(range::VARCHAR)"])
def test_ctrl_c_stops_a_query(columns):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT])
    try:
        with TempDatabase() as database:
            timer.start()
            with pytest.raises(KeyboardInterrupt):
                list(database.query(f"SELECT {columns} FROM range(100000000)"))
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)


@contextmanager
def max_file_size(size):
    """Makes writes fail as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("step", ["insert", "spill", "result"])
def test_a_full_disk_is_a_plain_error(tmp_path, monkeypatch, step):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    queries = {
        "spill": "SELECT count(DISTINCT md5(range::VARCHAR)) FROM range(3000000)",
        "result": "SELECT hash(range) FROM range(1000000)",
    }
    with TempDatabase(DatabaseLimits(memory_bytes=32 << 20)) as database:

        def write():
            if step == "insert":
                database.insert("wide", wide_rows(100, 50_000))
            else:
                list(database.query(queries[step]))

        with pytest.raises(FatalError, match="Set TMPDIR"), max_file_size(1 << 20):
            write()
    assert not list(tmp_path.iterdir())

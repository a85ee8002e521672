"""Tables of any size and type are sliced, reordered, stored and read back whole."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shardwork.connectors import tables
from shardwork.connectors.errors import RowError
from shardwork.connectors.parts import read_part, write_part
from shardwork.connectors.stores.client import Stores
from shardwork.inference.columns import as_table


def test_slices_are_bounded_where_the_large_rows_are_together():
    table = pa.table({"text": ["a"] * 1000 + ["x" * 1000] * 20})
    slices = list(tables.bounded_slices(table, 5000))
    assert pa.concat_tables(slices) == table
    assert max(one.nbytes for one in slices) <= 5000
    assert len(slices) < 20


def test_a_large_dictionary_is_not_sliced_into_single_rows():
    table = pa.table({"text": pa.array(["x" * 10_000] * 100).dictionary_encode()})
    assert len(list(tables.bounded_slices(table, 5000))) == 1


def test_chunks_whose_dictionaries_cannot_be_joined_are_taken():
    type = pa.dictionary(pa.int8(), pa.string())
    chunks = [pa.array([f"{chunk}-{n}" for n in range(100)], type) for chunk in range(2)]
    taken = tables.take(pa.table({"label": pa.chunked_array(chunks)}), np.arange(200)[::-1])
    assert taken["label"].to_pylist() == pa.chunked_array(chunks).to_pylist()[::-1]


@pytest.mark.slow
def test_answers_of_over_2_gib_are_reordered_stored_and_read(tmp_path):
    count, text = 8192, "x" * 270_000
    schema = pa.schema([("n", pa.int64()), ("text", pa.string()), ("all", pa.list_(pa.string()))])
    table = as_table([{"n": n, "text": text, "all": [text]} for n in range(count)], schema)
    table = tables.where(tables.take(table, np.arange(count)[::-1]), np.arange(count) > 0)
    write_part(Stores(), f"file://{tmp_path}/part", table)
    del table
    stored = read_part(Stores(), f"file://{tmp_path}/part", schema=schema)
    assert stored["n"].to_pylist() == list(range(count - 1))[::-1]
    for column in (stored["text"], pc.list_flatten(stored["all"])):
        assert pc.binary_length(column).to_pylist() == [len(text)] * (count - 1)


@pytest.mark.slow
def test_one_answer_that_no_column_can_hold_is_too_large():
    with pytest.raises(RowError, match="over 2,000 MiB") as raised:
        as_table([{"data": bytes(1 << 31)}], pa.schema([("data", pa.binary())]))
    assert raised.value.cause == "too_large"

"""Bisection finds exactly the rows that fail, with few calls."""

import math

import pyarrow as pa
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from shardwork.connectors.bisection import bisect, halves


@seed(0)
@given(st.lists(st.booleans(), min_size=1, max_size=70))
def test_every_row_comes_once_in_order_and_only_bad_rows_fail(is_bad):
    rows, calls = list(range(len(is_bad))), []

    def double(batch):
        calls.append(batch)
        if any(is_bad[row] for row in batch):
            raise ValueError(batch)
        return [2 * row for row in batch]

    outcomes = list(bisect(double, rows, ValueError))
    assert [row for batch, _ in outcomes for row in batch] == rows
    for batch, outcome in outcomes:
        if any(is_bad[row] for row in batch):
            assert (len(batch), outcome.args) == (1, (batch,))
        else:
            assert outcome == [2 * row for row in batch]
    assert len(calls) <= 1 + 2 * sum(is_bad) * math.ceil(math.log2(len(rows)))


def test_other_errors_are_raised():
    with pytest.raises(ZeroDivisionError):
        list(bisect(lambda batch: 1 / 0, [1, 2], (ValueError, KeyError)))


def test_an_error_keeps_no_frame_alive():
    def fail(batch):
        raise ValueError from KeyError()

    ((_, error),) = bisect(fail, [1], ValueError)
    assert (error.__traceback__, error.__cause__, error.__context__) == (None, None, None)


def test_an_arrow_batch_can_be_halved():
    first, second = halves(pa.record_batch({"n": [1, 2, 3]}))
    assert (first["n"].to_pylist(), second["n"].to_pylist()) == ([1], [2, 3])

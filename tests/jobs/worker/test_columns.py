"""A row's id, kept fields and record do not depend on the rows that share its batch."""

import json
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.harness import echo_job, put, run

# Each line's id, and its `k` as text and as an integer. None is the default id.
UNFIT = "unfit"
LINES = {
    '{"id": "a", "k": 1}': ("a", "1", 1),
    '{"id": "é\\n", "k": "2", "n": 123456789012345678901234567890}': ("é\n", "2", 2),
    '{"id": 7, "k": null}\r': ("7", None, None),
    '{"id": 18446744073709551616, "k": 2.0}': ("18446744073709551616", "2.0", 2),
    ' {"id": "b", "k": [1.10]}': ("b", "[1.1]", UNFIT),
    '{"id": 1.10, "k": 1.5}': ("1.10", "1.5", UNFIT),
    '{"id": ""}': (None, None, None),
    '{"id": true, "k": true}': ("true", "true", UNFIT),
    '{"id": "\\ud800"}': ("\\ud800", None, None),
    '{"id": "c", "k": NaN}': ("c", None, UNFIT),
    '\ufeff{"id": "e"}': ("e", None, None),
    "[]": (None, UNFIT, UNFIT),
    '{"id": "f"} {"id": "g"}': (None, UNFIT, UNFIT),
}


@pytest.mark.slow
@settings(max_examples=40)
@given(
    lines=st.lists(st.sampled_from([*LINES, "", " \r"]), min_size=1, max_size=12),
    type=st.sampled_from(["string", "int64"]),
    unit_rows=st.sampled_from([1, 2, 100]),
)
@example(lines=list(LINES), type="string", unit_rows=1)
@example(lines=list(LINES), type="int64", unit_rows=1)
@example(lines=list(LINES), type="int64", unit_rows=100)
def test_a_line_gives_the_same_row_among_any_others(lines, type, unit_rows):
    lines = [*lines, next(iter(LINES))]
    with tempfile.TemporaryDirectory() as folder:
        put(Path(folder, "in/a.jsonl"), "\n".join(lines))
        settings = {"resources__unit_rows": unit_rows, "limits__max_failure_rate": 1}
        run(echo_job(folder, input__keep={"k": type}, **settings))
        written = pq.read_table(f"{folder}/out").to_pylist()
    by_offset = {int(row["source"].rpartition("#")[2]): row for row in written}
    assert len(written) == sum(line in LINES for line in lines)
    offset = 0
    for line in lines:
        if line in LINES:
            row, (id, as_text, as_integer) = by_offset[offset], LINES[line]
            kept = as_text if type == "string" else as_integer
            assert row["id"] == (id or f"a.jsonl#{offset}")
            if kept == UNFIT:
                assert (row["error"], row["input_k"]) == ("invalid_record", None)
            else:
                assert row["input_k"] == kept
                assert row["seen"] == json.dumps(json.loads(line.removeprefix("\ufeff")))
        offset += len(line.encode()) + 1

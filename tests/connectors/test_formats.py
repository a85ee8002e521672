"""Record files: each record once, with its values intact."""

import csv
import datetime
import gzip
import io
import json
import tempfile
from codecs import BOM_UTF8
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwork import JobError
from shardwork.connectors.formats.base import Split
from shardwork.connectors.formats.registry import detect_format, read_records, split_file
from tests.support import harness
from tests.support.harness import echo_job, errors, numbered, put, rows, run, tuned

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\ufeff"), max_size=12)
PACKERS = {"": bytes, ".gz": gzip.compress, ".zst": lambda d: pa.compress(d, "zstd", asbytes=True)}


def read_in_splits(name, data, max_rows, max_bytes, **tuning):
    stores = tuned(**tuning)
    with tempfile.TemporaryDirectory() as folder:
        file = stores.stat(f"file://{put(Path(folder, name), data)}")
        rest, splits = Split.whole(file, detect_format(name, named=True).name), []
        while rest:
            splits += split_file(stores, rest, max_rows, max_bytes, max_splits=2)
            rest = splits[-1].rest
        return [record for split in splits for record in read_records(stores, split, None)]


def seen(base):
    return {id: json.loads(row["seen"]) for id, row in rows(base / "out").items() if row["seen"]}


@given(
    lines=st.lists(st.one_of(TEXT.map(lambda text: {"t": text}), st.sampled_from(["", " ", "{"]))),
    ending=st.sampled_from([b"\n", b"\r\n"]),
    bom=st.booleans(),
    last_ending=st.booleans(),
    suffix=st.sampled_from(list(PACKERS)),
    by_bytes=st.booleans(),
    rows_each=st.integers(1, 5),
    span=st.integers(1, 200),
)
def test_splits_cover_any_jsonl_once(
    lines, ending, bom, last_ending, suffix, by_bytes, rows_each, span
):
    data, expected = BOM_UTF8 * bom, []
    for index, line in enumerate(lines):
        if line not in ("", " "):
            offset = len(data) if index else 0
            expected.append((len(expected) if suffix else offset, None if line == "{" else line))
        data += (line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)).encode()
        data += ending * (last_ending or index < len(lines) - 1)
    tuning = {"jsonl_sample_bytes": 8} if by_bytes else {}
    found = read_in_splits(f"a.jsonl{suffix}", PACKERS[suffix](data), rows_each, span, **tuning)
    assert [
        (r.position, r.fields if isinstance(r.fields, dict) else None) for r in found
    ] == expected


@given(
    cells=st.lists(TEXT),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    suffix=st.sampled_from(list(PACKERS)),
    rows_each=st.integers(1, 5),
)
def test_splits_cover_any_csv_once(cells, ending, encoding, suffix, rows_each):
    text = io.StringIO()
    writer = csv.writer(text, lineterminator=ending, quoting=csv.QUOTE_ALL)
    writer.writerows([("n", "t"), *enumerate(cells)])
    data = PACKERS[suffix](text.getvalue().encode(encoding))
    found = read_in_splits(f"a.csv{suffix}", data, rows_each, 1000)
    assert [r[:2] for r in found] == [(n, {"n": str(n), "t": t}) for n, t in enumerate(cells)]


@given(
    count=st.integers(0, 40),
    group=st.integers(1, 15),
    rows_each=st.integers(1, 15),
    heavy=st.booleans(),
)
def test_splits_cover_any_parquet_once(count, group, rows_each, heavy):
    file = io.BytesIO()
    pq.write_table(pa.table({"n": pa.array(range(count), pa.int64())}), file, row_group_size=group)
    found = read_in_splits("a.parquet", file.getvalue(), rows_each, 50 if heavy else 10_000)
    assert [record[:2] for record in found] == [(n, {"n": n}) for n in range(count)]


def test_a_large_plain_file_is_split_by_bytes(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(50_000))
    run(echo_job(tmp_path))
    assert rows(tmp_path / "out").keys() == set(map(str, range(50_000)))
    assert len(list((tmp_path / "out").glob("part-*"))) >= 8


@pytest.mark.parametrize("bom", [b"", BOM_UTF8])
def test_values_reach_the_model_unchanged(tmp_path, bom):
    given = [
        {"id": "1344900117571260918", "tag": 1},
        {"id": 9007199254740993, "tag": "a"},
        {"id": 2**70, "tag": [0, 4, "x"]},
        {"id": "2024-01-02", "meta": {}},
        {"id": "2024-01-02T03:04:05+02:00", "meta": {"z": {}}},
        {"id": "breaks", "text": "a\u2028b\u2029c\u0085d"},
        {"id": "long", "text": "x" * 3_000_000},
        {"id": 0, "value": 1.0},
    ]
    lines = "\n".join(json.dumps(record, ensure_ascii=False) for record in given)
    put(tmp_path / "in/a.JSONL", bom + lines.encode())
    put(tmp_path / "in/empty.jsonl", b"")
    run(echo_job(tmp_path, input__keep=["tag", "meta"]))
    written = rows(tmp_path / "out")
    assert {id: row["seen"] for id, row in written.items()} == {
        str(record["id"]): json.dumps(record) for record in given
    }
    assert [written[str(r["id"])]["input_tag"] for r in given[:4]] == [
        "1",
        "a",
        '[0, 4, "x"]',
        None,
    ]
    assert written["2024-01-02"]["input_meta"] == "{}"


def test_ids_are_exact_text_or_the_source(tmp_path):
    put(tmp_path / "in/a.jsonl", '{"id": null}\n{"id": 1.10}\n{"id": "\\ud83d"}\nnot json\n')
    run(echo_job(tmp_path, limits__max_failure_rate=1))
    written = rows(tmp_path / "out")
    assert written.keys() == {"a.jsonl#0", "1.10", "\\ud83d", "a.jsonl#43"}
    assert written["1.10"]["source"] == f"file://{tmp_path}/in/a.jsonl#13"


def test_repeated_ids_are_all_kept(tmp_path):
    put(tmp_path / "in/a.jsonl", '{"id": 1}\n' * 3)
    run(echo_job(tmp_path))
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == ["1"] * 3


def test_every_part_has_one_schema_whatever_it_holds(tmp_path):
    late = [{"id": n} for n in range(5000)] + [{"id": "late", "lang": "de"}]
    put(tmp_path / "in/a.jsonl", harness.jsonl(late))
    put(tmp_path / "in/b.jsonl", "broken\n" * 2000)
    run(
        echo_job(
            tmp_path, input__keep=["lang"], resources__unit_rows=1000, limits__max_failure_rate=1
        )
    )
    schemas = [pq.read_schema(part) for part in (tmp_path / "out").glob("part-*")]
    assert len(schemas) == 8
    assert all(schema == schemas[0] for schema in schemas)
    written = rows(tmp_path / "out")
    assert {id: row["input_lang"] for id, row in written.items() if row["input_lang"]} == {
        "late": "de"
    }


def test_declared_types_are_enforced_row_by_row(tmp_path):
    ages = {"a": 30, "b": "31", "c": None, "d": "old", "e": 1.5, "f": 2.0, "g": 2**70}
    put(
        tmp_path / "in/day=2026-01-02/a.jsonl",
        harness.jsonl({"id": k, "age": v} for k, v in ages.items()),
    )
    run(
        echo_job(
            tmp_path, input__keep={"age": "int64", "day": "date32"}, limits__max_failure_rate=1
        )
    )
    written = rows(tmp_path / "out")
    assert [written[id]["input_age"] for id in "abcf"] == [30, 31, None, 2]
    assert errors(tmp_path / "out") == dict.fromkeys("deg", "invalid_record")
    assert {row["input_day"] for row in written.values()} == {datetime.date(2026, 1, 2)}
    with pytest.raises(JobError, match="integer is not a type"):
        run(echo_job(tmp_path, input__keep={"age": "integer"}), overwrite=True)


def test_a_list_keeps_parquet_types(tmp_path):
    table = pa.table(
        {
            "id": pa.array([9007199254740993, None], pa.int64()),
            "at": pa.array([1, None], pa.timestamp("ns", "UTC")),
            "tags": [["a"], []],
            "kind": pa.array(["x", "y"]).dictionary_encode(),
        }
    )
    (tmp_path / "in").mkdir()
    pq.write_table(table, tmp_path / "in/a.parquet")
    run(echo_job(tmp_path, input__keep=["at", "tags", "kind"]))
    written = pq.read_table(tmp_path / "out")
    assert written["id"].to_pylist() == ["9007199254740993", "a.parquet#1"]
    assert written["input_at"] == table["at"]
    assert written["input_tags"].to_pylist() == [["a"], []]
    assert written["input_kind"].to_pylist() == ["x", "y"]


@pytest.mark.parametrize(
    ("line", "cause", "words"),
    [
        (b"[1, 2]", "invalid_record", "not an object"),
        (b'{"a": "caf\xe9"}', "invalid_record", "UTF-8"),
        (b'{"a": ' + b"[" * 300 + b"]" * 300 + b"}", "too_large", "200 levels"),
        (b"[" * 90_000, "too_large", "200 levels"),
        (b'{"a": "' + b"x" * 300_000 + b'"}', "too_large", "limit"),
    ],
    ids=["array", "latin-1", "deep", "very deep", "huge"],
)
def test_a_bad_line_costs_one_row(tmp_path, line, cause, words):
    put(tmp_path / "in/a.jsonl", b'{"id": "a"}\n' + line + b'\n{"id": "b"}\n')
    run(echo_job(tmp_path, limits__max_failure_rate=1), stores=tuned(max_record_bytes=100_000))
    assert seen(tmp_path).keys() == {"a", "b"}
    assert errors(tmp_path / "out") == {"a.jsonl#12": cause}
    assert words in rows(tmp_path / "out")["a.jsonl#12"]["error_message"]


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_a_file_that_breaks_off_gives_its_rows_and_one_corrupt(tmp_path, suffix):
    packed = PACKERS[suffix](numbered(40_000))
    put(tmp_path / f"in/a.jsonl{suffix}", packed[: len(packed) // 2])
    run(echo_job(tmp_path))
    good = seen(tmp_path)
    assert len(good) > 5000
    assert good.keys() == set(map(str, range(len(good))))
    assert errors(tmp_path / "out") == {f"a.jsonl{suffix}#{len(good)}": "corrupt"}


def test_files_that_are_not_what_they_say_cost_one_row_each(tmp_path):
    for name in ("a.parquet", "b.jsonl.gz", "c.jsonl.zst"):
        put(tmp_path / "in" / name, "<html>Forbidden</html>")
    put(tmp_path / "in/d.jsonl", numbered(2))
    assert run(echo_job(tmp_path, limits__max_failure_rate=1)).causes == {"corrupt": 3}
    assert seen(tmp_path).keys() == {"0", "1"}


def test_a_csv_row_over_the_limit_fails_alone(tmp_path):
    put(tmp_path / "in/a.csv", f"id,text\na,x\nb,{'x' * 300}\nc,x\n")
    run(echo_job(tmp_path, limits__max_failure_rate=1), stores=tuned(max_record_bytes=100))
    assert seen(tmp_path).keys() == {"a", "c"}
    assert errors(tmp_path / "out") == {"a.csv#1": "too_large"}


def test_a_parquet_value_that_python_cannot_hold_fails_alone():
    file = io.BytesIO()
    pq.write_table(pa.table({"day": pa.array([0, 1, 2**30, 3, 2**30], pa.date32())}), file)
    found = read_in_splits("a.parquet", file.getvalue(), 10, 10_000)
    assert [found[row].fields["day"].day for row in (0, 1, 3)] == [1, 2, 4]
    assert [found[row].fields.cause for row in (2, 4)] == ["invalid_record"] * 2


def test_csv_as_people_save_it(tmp_path):
    lines = [
        b"id, text",
        b"",
        b"a,caf\xc3\xa9",
        b",",
        b"b,caf\xe9",
        b"c,1,2",
        b"d",
        b'e,"open',
        b"f,x",
    ]
    put(tmp_path / "in/a.csv", BOM_UTF8 + b"\r\n".join(lines))
    run(echo_job(tmp_path, limits__max_failure_rate=1))
    assert seen(tmp_path) == {"a": {"id": "a", "text": "café"}, "f": {"id": "f", "text": "x"}}
    assert errors(tmp_path / "out") == {f"a.csv#{row}": "invalid_record" for row in (1, 2, 3, 4)}


def test_a_stray_quotation_mark_in_csv_costs_one_row(tmp_path):
    cells = {2: '"he said hi', 90: '"a, b"', 95: '"two\nlines"'}
    put(
        tmp_path / "in/a.csv",
        "id,text\n" + "".join(f"{n},{cells.get(n, 'x')}\n" for n in range(100)),
    )
    run(echo_job(tmp_path, resources__unit_rows=7))
    assert seen(tmp_path).keys() == set(map(str, range(100))) - {"2"}
    assert errors(tmp_path / "out") == {"a.csv#2": "invalid_record"}


def test_a_stray_quotation_mark_in_tsv_swallows_nothing(tmp_path):
    put(tmp_path / "in/a.tsv", 'id\ttext\na\t"Well, he said\nb\t"say ""hi"""\nc\tand" so on\n')
    run(echo_job(tmp_path))
    texts = {id: record["text"] for id, record in seen(tmp_path).items()}
    assert texts == {"a": '"Well, he said', "b": 'say "hi"', "c": 'and" so on'}


def test_a_json_array_is_refused_and_json_lines_by_that_name_are_read(tmp_path):
    job = echo_job(tmp_path, input__uri=f"{tmp_path}/a.json")
    put(tmp_path / "a.json", json.dumps([{"id": 1}], indent=1))
    with pytest.raises(JobError, match="JSON array"):
        run(job)
    put(tmp_path / "a.json", numbered(2))
    assert run(job).succeeded == 2


def test_kept_values_are_never_altered(tmp_path):
    (tmp_path / "in").mkdir()
    for name, type in (("a", pa.float32()), ("b", pa.float64())):
        table = pa.table({"id": [name], "x": pa.array([123456789.123], type)})
        pq.write_table(table, tmp_path / f"in/{name}.parquet")
    assert "'typo'" in run(echo_job(tmp_path, input__keep=["x", "typo"])).warnings[0]
    assert rows(tmp_path / "out")["b"]["input_x"] == 123456789.123

    put(tmp_path / "c.jsonl", '{"id": "c", "day": 20240102}\n{"id": "d", "age": "31.0"}')
    keep = {"day": "date32", "age": "int64"}
    run(
        echo_job(
            tmp_path, input__uri=f"{tmp_path}/c.jsonl", input__keep=keep, limits__max_failure_rate=1
        ),
        overwrite=True,
    )
    assert errors(tmp_path / "out") == {"c": "invalid_record"}
    assert rows(tmp_path / "out")["d"]["input_age"] == 31

"""Records as they are: nested, from spreadsheets and Windows, and in table formats."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from shardwork import JobError
from shardwork.jobs.commands.verify.verify import verify
from tests.support.harness import (
    changed,
    echo_job,
    errors,
    jsonl,
    listener_job,
    put,
    rows,
    run,
    tuned,
    wav,
)

TABLE = "id,path,note\r\n1,a.wav,café\r\n2,a.wav,tea\r\n"


def manifest_job(base, name, data, **settings):
    put(base / "in/a.wav", wav(1))
    put(base / "in" / name, data)
    input = {"uri": f"{base}/in/{name}", "media": "path", "id": "id"}
    return changed(listener_job(base, input=input, limits__max_failure_rate=1), **settings)


def as_parquet(records):
    pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(("name", "encode"), [("m.jsonl", jsonl), ("m.parquet", as_parquet)])
def test_any_field_may_be_a_path_and_a_key_with_a_dot_wins(tmp_path, name, encode):
    call = {"id": 7, "audio": {"file": "a.wav", "length": 0.5}}
    record = {"call": call, "customer": {"tier": 3}, "a.b": "key", "a": {"b": "path"}}
    input = {"id": "call.id", "media": "call.audio.file", "duration": "call.audio.length"}
    job = manifest_job(tmp_path, name, encode([record]), input__keep=["customer.tier", "a.b"])
    assert not run(job | {"input": job["input"] | input}).warnings
    row = rows(tmp_path / "out")["7"]
    assert (row["samples"], row["input_a.b"]) == (8000, "key")
    assert row["input_customer_tier"] == (3 if name == "m.parquet" else "3")


def test_an_output_that_took_a_path_for_a_key_keeps_its_ids(tmp_path):
    put(tmp_path / "in/a.jsonl", jsonl([{"t": {"id": "x"}}]))
    run(job := echo_job(tmp_path, input__id="t.id"))
    stored = json.loads((path := tmp_path / "out/_shardwork/job.json").read_text())
    del stored["id_is_path"]
    path.write_text(json.dumps(stored))
    put(tmp_path / "in/b.jsonl", jsonl([{"t": {"id": "y"}}]))
    run(job)
    assert rows(tmp_path / "out").keys() == {"x", "b.jsonl#0"}


def test_nan_is_missing_and_a_duration_of_zero_is_the_whole_file(tmp_path):
    nan = float("nan")
    records = [
        {"id": "nan", "offset": nan, "duration": nan, "lang": nan, "note": nan},
        {"id": nan},
        {"id": "zero", "offset": 0, "duration": 0},
        {"id": "minus", "duration": -1},
    ]
    data = jsonl(record | {"path": "a.wav"} for record in records)
    fields = {"offset": "offset", "duration": "duration", "language": "lang", "keep": "note"}
    job = manifest_job(tmp_path, "m.jsonl", data)
    run(job | {"input": job["input"] | fields})
    found = rows(tmp_path / "out")
    assert [id.partition("#")[0] for id in sorted(found)] == ["m.jsonl", "minus", "nan", "zero"]
    assert {(row["samples"], row["language"], row["input_note"]) for row in found.values()} == {
        (16000, None, None)
    }


@pytest.mark.parametrize(
    ("name", "data", "settings"),
    [
        ("m.csv", (TABLE.replace(",", ";") + ";;\r\n").encode("utf-8-sig"), {}),
        ("m.csv", TABLE.replace(",", "\t").replace("\r\n", "\r").encode(), {}),
        ("m.csv", TABLE.replace(",", ":").encode(), {"input__delimiter": ":"}),
        ("m.csv", TABLE.encode("cp1252"), {"input__encoding": "cp1252"}),
        ("m.tsv", TABLE.replace(",", "\t").encode("utf-16"), {"input__encoding": "utf-16"}),
        ("m.csv.gz", gzip.compress(TABLE.encode("utf-16")), {"input__encoding": "utf-16"}),
        ("m.csv", f"Calls, March\r\n\r\n{TABLE}".encode(), {"input__skip_rows": 2}),
    ],
)
@pytest.mark.parametrize("unit_rows", [1, 10])
def test_tables_as_spreadsheets_save_them(tmp_path, name, data, settings, unit_rows):
    job = manifest_job(tmp_path, name, data, input__keep="note", **settings)
    run(changed(job, resources__unit_rows=unit_rows), tuned(decompress_chunk_bytes=7))
    found = {id: (row["input_note"], row["error"]) for id, row in rows(tmp_path / "out").items()}
    assert found == {"1": ("café", None), "2": ("tea", None)}
    assert verify(job["output"]).ok


@pytest.mark.parametrize(
    ("data", "setting"),
    [
        (TABLE.encode("utf-16"), "input.encoding"),
        (f"Calls\r\n{TABLE}".encode(), "input.skip_rows"),
        (f"Calls,,\r\n{TABLE}".encode(), "input.skip_rows"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_setting(tmp_path, data, setting):
    with pytest.raises(JobError, match=setting):
        run(manifest_job(tmp_path, "m.csv", data))


def test_among_others_a_table_in_another_encoding_is_one_row(tmp_path):
    job = manifest_job(tmp_path, "m.csv", TABLE, input__uri=f"{tmp_path}/in")
    put(tmp_path / "in/wide.csv", TABLE.encode("utf-16"))
    assert run(job).rows == 3
    assert "input.encoding" in rows(tmp_path / "out")["wide.csv#0"]["error_message"]


def test_media_root_and_paths_from_windows(tmp_path):
    put(tmp_path / "clips/sub/b.wav", wav())
    put(tmp_path / "clips/odd\\name.wav", wav())
    table = "id,path\r\n1,sub/b.wav\r\n2,sub\\b.wav\r\n3,odd\\name.wav\r\n4,C:\\sub\\b.wav\r\n"
    job = manifest_job(tmp_path, "m.csv", table)
    assert run(job).failed == 4
    run(changed(job, input__media_root=tmp_path / "clips"), retry=True)
    assert errors(tmp_path / "out") == {"4": "missing"}
    assert "backslashes" in rows(tmp_path / "out")["4"]["error_message"]


def test_sparks_folder_of_json(tmp_path):
    put(tmp_path / "in/_SUCCESS", "")
    put(tmp_path / "in/.part-0.json.crc", "crc")
    put(tmp_path / "in/part-0.json", jsonl([{"id": 1}, {"id": 2}]))
    put(tmp_path / "in/part-1.json.gz", gzip.compress(jsonl([{"id": 3}])))
    assert run(echo_job(tmp_path)).succeeded == 3


def snapshots(*operations):
    return json.dumps({"snapshots": [{"summary": {"operation": one}} for one in operations]})


@pytest.mark.parametrize(
    ("name", "appended", "rewritten"),
    [
        (
            "Delta",
            {"day=1/a.parquet": None, "_delta_log/0.json": jsonl([{"add": {"path": "remove"}}])},
            {"_delta_log/1.json": jsonl([{"remove": {"path": "a"}}])},
        ),
        (
            "Iceberg",
            {"data/day=1/a.parquet": None, "metadata/v9.metadata.json": snapshots("append")},
            {"metadata/v10.metadata.json": snapshots("append", "delete")},
        ),
        (
            "Hudi",
            {"us/f-0_0-1-2_2026.parquet": None, ".hoodie/2026.commit": "{}"},
            {"us/f-0_0-3-4_2027.parquet": None},
        ),
    ],
)
def test_a_table_is_read_only_while_it_has_only_grown(tmp_path, name, appended, rewritten):
    def write(files):
        for path, data in files.items():
            put(tmp_path / "in" / path, data or as_parquet([{"id": 1}]))

    write(appended)
    assert run(echo_job(tmp_path)).succeeded == 1
    write(rewritten)
    with pytest.raises(JobError, match=f"the {name} format"):
        run(echo_job(tmp_path))


@pytest.mark.parametrize("uri", ["in", "in/*.jsonl"])
def test_allow_empty_makes_nothing_a_finished_run(tmp_path, uri):
    job = echo_job(tmp_path, input__uri=f"{tmp_path}/{uri}", input__allow_empty=True)
    assert run(job).complete
    assert (tmp_path / "out/_SUCCESS").exists()
    assert verify(job["output"]).ok
    put(tmp_path / "in/a.jsonl", jsonl([{"id": 1}]))
    assert run(job).succeeded == 1


class Shape:
    columns = pa.schema([("shape", pa.string())])

    def __call__(self, batch):
        return [
            {
                "shape": f"{one['n']} {one['file']['path'].shape}"
                if type(one) is dict
                else str(one.shape)
            }
            for one in batch
        ]


def png():
    Image.new("RGB", (4, 3)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "name", "data", "shape"),
    [("audio", "a.wav", wav(1), "(16000,)"), ("image", "a.png", png(), "(3, 4, 3)")],
    ids=["audio", "image"],
)
def test_predict_reads_media_of_a_kind(tmp_path, http, kind, name, data, shape):
    put(tmp_path / "in" / name, data)
    put(tmp_path / f"in/bad-{name}", "noise")
    job = echo_job(
        tmp_path, input={"uri": f"{tmp_path}/in", "kind": kind}, backend={"class": Shape}
    )
    run(job := changed(job, limits__max_failure_rate=1))
    assert rows(tmp_path / "out")[name]["shape"] == shape
    assert errors(tmp_path / "out") == {f"bad-{name}": "corrupt"}

    http.answer = lambda request: {"size": len(request.body)}
    run(job | {"backend": http.job(tmp_path, "predict")["backend"]}, overwrite=True)
    assert [request.body for request in http.requests] == [data]
    assert errors(tmp_path / "out") == {f"bad-{name}": "corrupt"}

    put(tmp_path / "in/m.jsonl", jsonl([{"n": 5, "file": {"path": name}}]))
    run(changed(job, input__media="file.path"), overwrite=True)
    assert rows(tmp_path / "out")["m.jsonl#0"]["shape"] == f"5 {shape}"

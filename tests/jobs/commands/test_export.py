"""`export`: the same rows in other formats, with ids and text that stay what they are."""

import csv
import io
import json
import posixpath
import shutil

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwork.connectors.errors import FatalError, SetupError
from shardwork.jobs.commands.export import export as exporting
from shardwork.jobs.commands.export import names
from tests.support.harness import cli, rows
from tests.support.outputs import detections, transcripts

IDS = ["../../up.wav", "/etc/passwd", "calls/a.wav", "calls/A.mp3", "=1+1", "C:\\x", "failed"]
HYPOTHESES = [
    "=cmd|' /C calc'!A0",
    " +1",
    '-ish, "so"\nto say',
    "@x",
    "<i>a</i> --> b\n\nc",
    "é",
    "raise",
]


def export(output, to, format=None, **options):
    return exporting.export(str(output), str(to), format=format, **options)


@pytest.fixture
def output(tmp_path):
    return transcripts(tmp_path / "job", ["reference"] * 7, HYPOTHESES, ids=IDS)


def test_json_lines_in_every_store(output, store):
    assert export(output, f"{store.uri}/all.JSONL").rows == 7
    found = {row["id"]: row for row in map(json.loads, store.get("all.JSONL").splitlines())}
    assert found == {
        id: row | {"processed_at": row["processed_at"].isoformat()}
        for id, row in rows(output).items()
    }
    with pytest.raises(SetupError, match="--overwrite"):
        export(output, f"{store.uri}/all.JSONL")


def test_no_cell_is_a_formula(output, tmp_path):
    assert cli("export", output, tmp_path, "--format", "csv").returncode == 0
    table = list(
        csv.DictReader(io.StringIO((tmp_path / "results.csv").read_bytes().decode("utf-8-sig")))
    )
    assert [row["text"] for row in table] == [
        *(f"'{text}" for text in HYPOTHESES[:4]),
        *HYPOTHESES[4:6],
        "",
    ]
    assert (table[4]["id"], json.loads(table[5]["segments"])[0]["text"]) == ("'=1+1", "é")


def test_parquet_is_compacted_and_leaves_no_older_file(output, tmp_path):
    tiny = exporting.ExportSizes(batch_rows=4, row_group_bytes=1, file_bytes=1)
    assert export(output, tmp_path / "few", "parquet", sizes=tiny).files == 3
    assert pq.read_table(tmp_path / "few").to_pylist() == pq.read_table(output).to_pylist()
    assert export(output, tmp_path / "few", "parquet", overwrite=True).files == 1
    export(output, tmp_path / "days/day=1", "parquet")
    assert "stayed" in export(output, tmp_path / "days", "parquet", overwrite=True).warnings[-1]
    assert (tmp_path / "days/day=1/data-00000.parquet").exists()
    export(output, tmp_path / "one.parquet")
    assert (
        pq.read_table(tmp_path / "few")
        == pq.read_table(tmp_path / "one.parquet")
        == pq.read_table(output)
    )


def test_subtitles(output, tmp_path):
    for format in ("srt", "vtt"):
        result = export(output, tmp_path / "a/b" / format, format)
        assert (result.files, result.left_out) == (6, {"failed row": 1})
        assert (
            len(list(tmp_path.rglob(f"*.{format}")))
            == len(list(tmp_path.glob(f"a/b/{format}/**/*.*")))
            == 6
        )
    assert (tmp_path / "a/b/vtt/=1+1.vtt").read_text() == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\n&lt;i&gt;a&lt;/i&gt; --&gt; b c\n\n"
        "01:01:01.000 --> 01:01:02.000\n!\n"
    )
    text = (tmp_path / "a/b/srt/=1+1.srt").read_text()
    assert (text.count("-->"), "<i>" in text) == (2, False)
    assert text.replace("\u2060", "").startswith(
        "1\n00:00:00,000 --> 00:00:01,500\n<i>a</i> --> b c\n\n2\n"
    )


@given(st.text(st.sampled_from("./\\ a\x00é:"), max_size=12) | st.text(max_size=400))
def test_no_id_leaves_the_folder(id):
    name = names.stem(id) + ".srt"
    assert posixpath.normpath(f"/dest/{name}") == f"/dest/{name}"
    assert not any(part.startswith(".") or len(part.encode()) > 200 for part in name.split("/"))


def test_coco_with_no_annotations_and_formats_that_do_not_fit(tmp_path):
    output = detections(tmp_path, label="cow")
    assert export(output, tmp_path / "found.json").left_out == {"failed row": 1}
    first = json.loads((tmp_path / "found.json").read_text())[0]
    assert (first["image_id"], first["category_id"], first["bbox"]) == (1, 21, [20, 30, 40, 60])
    for to, format, words in [
        ("x", "srt", "does not apply to task: detect. Use one of parquet, jsonl, csv, coco"),
        ("x", None, "Give --format"),
        ("out/x", "csv", "inside the output"),
    ]:
        with pytest.raises(SetupError, match=words):
            export(output, tmp_path / to, format)


def test_no_input_is_replaced_and_no_stray_part_is_exported(output, tmp_path):
    with pytest.raises(SetupError, match="own input"):
        export(output, tmp_path / "job/in/m.jsonl", overwrite=True)
    shutil.copy(f"{output}/part-00000-000000.parquet", f"{output}/part-00009-000000.parquet")
    with pytest.raises(FatalError, match="twice"):
        export(output, tmp_path / "all.csv")

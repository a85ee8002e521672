"""Manifests that point at media, at slices of it, or embed it."""

import json
from functools import partial
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from shardwork import JobError
from tests.support.harness import (
    changed,
    echo_job,
    errors,
    files,
    jsonl,
    listener_job,
    put,
    rows,
    run,
    tuned,
    wav,
)
from tests.support.servers import WebServer


def manifest_job(base, **settings):
    return listener_job(base, input__media="audio", input__id="id", **settings)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.jsonl", '{"id": "a", "audio": "../clips/a b.wav"}\n{"id": "b", "audio": "no.wav"}\n'),
        ("m.csv", "id,audio\r\na,../clips/a b.wav\r\nb,no.wav\r\n"),
        ("m.TSV", "id\taudio\na\t../clips/a b.wav\nb\tno.wav"),
    ],
)
def test_paths_are_relative_to_the_manifest(store, name, text):
    store.put("clips/a b.wav", wav())
    store.put(f"in/{name}", text.encode())
    run(manifest_job(store.uri, limits__max_failure_rate=1))
    written = {row["id"]: (row["samples"], row["error"]) for row in store.rows("out")}
    assert written == {"a": (1600, None), "b": (None, "missing")}


def test_embedded_media(tmp_path):
    put(tmp_path / "in/b.wav", wav(0.2))
    audio = [{"bytes": wav(0.1), "path": "x.wav"}, {"bytes": None, "path": "b.wav"}, None]
    pq.write_table(pa.table({"id": list("abc"), "audio": audio}), tmp_path / "in/hub.parquet")
    pq.write_table(pa.table({"id": ["d"], "audio": [wav(0.3)]}), tmp_path / "in/raw.parquet")
    run(manifest_job(tmp_path, limits__max_failure_rate=1))
    samples = {id: row["samples"] for id, row in rows(tmp_path / "out").items()}
    assert samples == {"a": 1600, "b": 3200, "c": None, "d": 4800}
    assert errors(tmp_path / "out") == {"c": "invalid_record"}


@pytest.mark.parametrize("head_bytes", [16 << 20, 100], ids=["fetched whole", "read by range"])
@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "ogg"])
def test_slices(tmp_path, extension, head_bytes):
    # Each second is louder than the one before, so a slice's peak tells where it ends.
    time = np.arange(20 * 16000) / 16000
    (tmp_path / "in").mkdir()
    signal = (time // 1 + 1) / 25 * np.sin(2 * np.pi * 440 * time)
    soundfile.write(tmp_path / f"in/a.{extension}", signal, 16000)
    slices = {"a": (0, 0.9), "b": ("11.1", 2.8), "c": (18.5, None), "d": (19.5, 9)}
    bad = {"late": (25, 1), "negative": (-1, 1), "word": (0, "long")}
    manifest = [
        {"id": id, "audio": f"a.{extension}", "start": start, "length": length}
        for id, (start, length) in (slices | bad).items()
    ]
    put(tmp_path / "in/m.jsonl", jsonl(manifest))
    job = manifest_job(
        tmp_path, input__offset="start", input__duration="length", limits__max_failure_rate=1
    )
    run(job, tuned(media_head_bytes=head_bytes))
    written = rows(tmp_path / "out")
    assert [written[id]["duration"] for id in slices] == pytest.approx(
        [0.9, 2.8, 1.5, 0.5], abs=0.03
    )
    assert [25 * written[id]["peak"] for id in slices] == pytest.approx([1, 14, 20, 20], abs=0.6)
    assert errors(tmp_path / "out") == dict.fromkeys(bad, "invalid_record")


def test_media_past_the_shard_budget_gives_the_same_rows(tmp_path):
    stores = tuned(shard_bytes=10_000)
    for name in "abc":
        put(tmp_path / f"in/{name}.wav", wav(0.1, rate=44100))
    put(tmp_path / "in/m.jsonl", jsonl({"id": name, "audio": f"{name}.wav"} for name in "abc"))
    run(manifest_job(tmp_path), stores)
    assert len({(row["samples"], row["peak"]) for row in rows(tmp_path / "out").values()}) == 1
    run(echo_job(tmp_path, input__media="audio"), stores, overwrite=True)
    given = [json.loads(row["seen"])["audio"] for row in rows(tmp_path / "out").values()]
    assert given == [repr(wav(0.1, rate=44100))] * 3


def test_mistakes_in_field_names_are_reported_before_work(tmp_path):
    put(tmp_path / "in/a.wav", wav())
    put(tmp_path / "in/m.jsonl", jsonl([{"audio": "a.wav", "offset": 0}]))
    with pytest.raises(JobError, match=r"no field 'path'.*\['audio', 'offset'\]"):
        run(changed(manifest_job(tmp_path), input__media="path"))
    warnings = run(changed(manifest_job(tmp_path), input__id=None, input__keep=["typo"])).warnings
    assert "no field 'typo'" in warnings[0]
    assert "input.offset is not set" in warnings[1]


def test_an_unknown_separator_is_named_as_the_cause(tmp_path):
    put(tmp_path / "in/m.csv", "id:audio\na:a.wav\n")
    with pytest.raises(JobError, match=r"input\.delimiter"):
        run(manifest_job(tmp_path))


class SignedFiles(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.path.endswith("?sig=hunter22"):
            return super().send_head()
        return self.send_error(403)

    def log_message(self, *arguments):
        pass


def test_signed_urls_work_and_are_not_stored(tmp_path):
    with WebServer(partial(SignedFiles, directory=tmp_path / "site")) as site:
        put(tmp_path / "site/a.wav", wav())
        urls = {
            "a": "a.wav?sig=hunter22",
            "gone": "b.wav?sig=hunter22",
            "bad": "a.wav?sig=hunter33",
        }
        manifest = [{"id": id, "audio": f"{site.url}/{url}"} for id, url in urls.items()]
        put(tmp_path / "site/m.jsonl", jsonl(manifest))
        uri = f"{site.url}/m.jsonl?sig=hunter22"
        summary = run(manifest_job(tmp_path, input__uri=uri, limits__max_failure_rate=1))
    assert rows(tmp_path / "out")["a"]["source"] == f"{site.url}/m.jsonl#0"
    assert errors(tmp_path / "out") == {"gone": "missing", "bad": "denied"}
    assert "hunter" not in f"{summary} {rows(tmp_path / 'out')} {files(tmp_path / 'out')}"

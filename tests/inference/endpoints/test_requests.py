"""What reaches an endpoint for a row, and what happens to a row that is too big for it."""

import base64
import datetime
import io
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

from shardwork import JobError
from shardwork.connectors.errors import SetupError
from tests.support.endpoints import Reply, Vertex, aws_error
from tests.support.harness import changed, errors, jsonl, numbered, put, rows, run, tuned, wav

SAID = {"text": "hello"}


def photo(width=64, height=48, format="JPEG", **options):
    """Noise, which does not compress, with a red patch from a quarter to a half of each side."""
    pixels = np.random.default_rng(0).integers(0, 120, (height, width, 3), np.uint8)
    pixels[height // 4 : height // 2, width // 4 : width // 2] = 255, 0, 0
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def red_patch(data):
    """A detector that, like many, ignores the EXIF tag."""
    pixels = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    ys, xs = np.nonzero(pixels[..., 0] > 170)
    box = {"xmin": xs.min(), "ymin": ys.min(), "xmax": xs.max() + 1, "ymax": ys.max() + 1}
    return [{"label": "patch", "score": 0.9, "box": {k: int(v) for k, v in box.items()}}]


def beeps(count):
    """Each lasts 2 s, and is followed by a second of silence."""
    one = np.concatenate([np.sin(np.arange(88200) * 0.1) / 2, np.zeros(44100)])
    file = io.BytesIO()
    soundfile.write(file, np.tile(one, count), 44100, format="WAV")
    return file.getvalue()


def transcribe_beeps(data):
    samples, rate = soundfile.read(io.BytesIO(data))
    frames = np.abs(samples[: len(samples) // (rate // 100) * (rate // 100)])
    loud = frames.reshape(-1, rate // 100).max(axis=1) > 0.1
    edges = np.flatnonzero(np.diff(loud, prepend=False, append=False)).reshape(-1, 2) / 100
    chunks = [{"text": "beep", "timestamp": span} for span in edges.tolist()]
    return {"text": " ".join(chunk["text"] for chunk in chunks), "chunks": chunks}


def test_raw_is_the_original_bytes_with_the_type_of_their_content(tmp_path, http):
    sent = {
        "audio/wav": wav(),
        "audio/flac": wav(format="FLAC"),
        "audio/mpeg": wav(1, format="MP3"),
    }
    for number, data in enumerate(sent.values()):
        put(tmp_path / f"in/{number}.OGG", data)
    put(tmp_path / "in/broken.wav", wav(5)[:5000])
    http.answer = lambda request: SAID
    job = http.job(tmp_path, "transcribe", limits__max_failure_rate=0.5)
    run(job)
    assert {one.headers["Content-Type"]: one.body for one in http.requests} == sent
    assert errors(tmp_path / "out") == {"broken.wav": "corrupt"}
    assert rows(tmp_path / "out")["0.OGG"]["duration"] == 0.1

    run(changed(job, backend__request__content_type="audio/x-wav"), overwrite=True)
    assert {one.headers["Content-Type"] for one in http.requests[3:]} == {"audio/x-wav"}


def test_json_holds_the_media_once_encoded_beside_the_params(tmp_path, http):
    put(tmp_path / "in/a.png", image := photo(format="PNG"))
    http.answer = lambda request: []
    request = {"encoding": "json", "field": "inputs", "params": {"threshold": 0.5}}
    run(http.job(tmp_path, "detect", backend__request=request))
    (got,) = http.requests
    assert got.json == {"inputs": base64.b64encode(image).decode(), "threshold": 0.5}
    assert got.headers["Content-Type"] == "application/json"


def test_hex_and_a_nested_body(tmp_path, http):
    put(tmp_path / "in/a.wav", wav())
    http.answer = lambda request: SAID
    request = {"binary": "hex", "body": "{input: {audio_input: audio}}"}
    run(http.job(tmp_path, "transcribe", backend__request=request))
    assert http.requests[0].json == {"input": {"audio_input": wav().hex()}}


def test_openai_gets_a_form_in_a_format_that_it_takes(tmp_path, http):
    put(tmp_path / "in/a.flac", flac := wav(format="FLAC"))
    put(tmp_path / "in/b.aiff", wav(format="AIFF"))
    manifest = [{"file": "a.flac", "lang": "de", "private": "x"}, {"file": "b.aiff"}]
    put(tmp_path / "in/list.jsonl", jsonl(manifest))
    http.answer = lambda request: SAID
    backend = {"type": "openai", "url": f"{http.url}/v1/", "model": "m", "api_key": "sk-12345\n"}
    backend["request"] = {"params": {"timestamp_granularities": ["word", "segment"]}}
    given = {"uri": f"{tmp_path}/in/list.jsonl", "media": "file", "language": "lang", "id": "file"}
    run(http.job(tmp_path, "transcribe", backend=backend, input=given))
    first, second = sorted(http.requests, key=lambda request: -len(request.form))
    assert first.path == "/v1/audio/transcriptions"
    assert first.headers["Authorization"] == "Bearer sk-12345"
    assert first.form == [
        ("timestamp_granularities[]", None, None, b"word"),
        ("timestamp_granularities[]", None, None, b"segment"),
        ("model", None, None, b"m"),
        ("language", None, None, b"de"),
        ("file", "media.flac", "audio/flac", flac),
    ]
    assert second.form[-1][1:3] == ("media.wav", "audio/wav")
    assert rows(tmp_path / "out")["a.flac"]["language"] == "de"


@pytest.mark.parametrize("params", [{"language": "fr"}, {"languages": ["fr"]}])
def test_gpt_transcribe_gets_a_list_of_languages(tmp_path, http, params):
    put(tmp_path / "in/a.wav", wav())
    put(tmp_path / "in/list.jsonl", jsonl([{"file": "a.wav", "lang": "de"}, {"file": "a.wav"}]))
    http.answer = lambda request: SAID
    backend = {"type": "openai", "url": http.url, "model": "gpt-transcribe"}
    given = {"uri": f"{tmp_path}/in/list.jsonl", "media": "file", "language": "lang"}
    job = http.job(tmp_path, "transcribe", backend=backend, input=given)
    run(changed(job, backend__request__params=params))
    sent = [field[::3] for got in http.requests for field in got.form if "lang" in field[0]]
    assert sorted(sent) == [("languages[]", b"de"), ("languages[]", b"fr")]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "refused"), [("gpt-4o-transcribe", 0), ("my-deployment", 1)])
def test_a_small_file_that_is_too_long_for_the_model_is_cut(tmp_path, http, model, refused):
    put(tmp_path / "in/a.wav", wav(1410, rate=8000))
    lengths = []

    def answer(request):
        start = request.body.index(b"RIFF")
        lengths.append(seconds := soundfile.info(io.BytesIO(request.body[start:])).duration)
        message = f"audio duration {seconds} seconds is longer than 1400 seconds which is the max"
        return SAID if seconds <= 1400 else Reply(400, {"error": {"message": message}})

    http.answer = answer
    backend = {"type": "openai", "url": http.url, "model": model}
    assert run(http.job(tmp_path, "transcribe", backend=backend)).succeeded == 1
    assert sum(seconds > 1400 for seconds in lengths) == refused
    assert sum(seconds for seconds in lengths if seconds <= 1400) == pytest.approx(1410, abs=0.1)


def test_a_serverless_endpoints_oversize_body_is_split(tmp_path, sagemaker):
    put(tmp_path / "in/a.jsonl", jsonl({"id": n, "x": "x" * 300 * n} for n in range(5)))
    oversize = aws_error(400, "ValidationError", "Request 9f2c has oversize body.")
    sagemaker.answer = lambda request: oversize if len(request.body) > 1000 else request.body
    request = {"content_type": "application/jsonlines", "batch_size": 5}
    run(sagemaker.job(tmp_path, backend__request=request, limits__max_failure_rate=0.5))
    assert errors(tmp_path / "out") == {"4": "too_large"}


def test_a_record_arrives_unchanged(tmp_path, http):
    record = {"id": 2**70 + 1, "n": 3, "text": "caf\u00e9 \u2028 \ud83d", "deep": [{"a": None}]}
    put(tmp_path / "in/a.jsonl", jsonl([record]))
    run(http.job(tmp_path))
    assert http.requests[0].json == record
    assert json.loads(rows(tmp_path / "out")[str(2**70 + 1)]["prediction"]) == record


def test_a_parquet_record_with_media(tmp_path, http):
    table = pa.table({"id": [1], "day": [datetime.date(2026, 1, 2)], "file": [photo()]})
    pq.write_table(table, put(tmp_path / "in/a.parquet", b""))
    http.answer = lambda request: {}
    job = http.job(tmp_path, input__media="file")
    run(job)
    run(changed(job, backend__request__encoding="raw"), overwrite=True)
    as_json, raw = http.requests
    assert as_json.json == {
        "id": 1,
        "day": "2026-01-02",
        "file": base64.b64encode(photo()).decode(),
    }
    assert (raw.body, raw.headers["Content-Type"]) == (photo(), "image/jpeg")


def test_only_what_the_body_names_leaves(tmp_path, vertex):
    put(tmp_path / "in/a.jsonl", jsonl([{"id": 1, "body": "hi", "ssn": "123"}, {"id": 2}]))
    request = {"body": "{content: body}", "params": {"top": 3}}
    run(vertex.job(tmp_path, backend__request=request, limits__max_failure_rate=0.5))
    assert [request.json for request in vertex.requests] == [
        {"instances": [{"content": "hi"}], "parameters": {"top": 3}}
    ]
    assert errors(tmp_path / "out") == {"2": "invalid_record"}


def test_a_text_body_and_a_field_that_is_not_there(tmp_path, http):
    put(tmp_path / "in/a.jsonl", jsonl([{"id": 1, "a": "1,2"}]))
    http.answer = lambda request: 0.5
    request = {"content_type": "text/csv", "body": "a || typo.x[0]"}
    (warning,) = run(http.job(tmp_path, backend__request=request)).warnings
    assert (http.requests[0].body, "'typo'" in warning) == (b"1,2", True)


def test_transcoding_and_slices(tmp_path, http):
    put(tmp_path / "in/a.flac", wav(4, rate=44100, format="FLAC"))
    put(tmp_path / "list.jsonl", jsonl([{"file": "in/a.flac", "at": 1, "for": 2}]))
    http.answer = lambda request: SAID
    run(http.job(tmp_path, "transcribe", backend__request__transcode="wav"))
    given = {"uri": f"{tmp_path}/list.jsonl", "media": "file", "offset": "at", "duration": "for"}
    run(http.job(tmp_path, "transcribe", input=given), overwrite=True)
    sounds = [soundfile.info(io.BytesIO(request.body)) for request in http.requests]
    assert [(s.format, s.subtype, s.samplerate, s.channels, s.duration) for s in sounds] == [
        ("WAV", "PCM_16", 16000, 1, seconds) for seconds in (4, 2)
    ]


@pytest.mark.parametrize(
    ("task", "backend", "message"),
    [
        ("detect", {"request": {"content_type": "application/json"}}, "such as image/jpeg, or set"),
        ("detect", {"request": {"encoding": "raw", "params": {"a": 1}}}, "or use encoding: json"),
        ("detect", {"request": {"encoding": "json", "content_type": "image/png"}}, "encoding: raw"),
        ("detect", {"request": {"transcode": "wav"}}, "only for task: transcribe"),
        ("detect", {"request": {"body": "{a: photo, b: `1`}"}}, "leaves the media out"),
        ("detect", {"type": "openai", "model": "m"}, "only transcribes"),
        ("detect", {"response": {"width": "w"}}, "measures this itself"),
        ("predict", {"request": {"encoding": "raw"}}, "needs media"),
        ("predict", {"request": {"batch_size": 4}}, "set request.list_field"),
        ("predict", {"request": {"body": "{a: "}}, "backend.request.body: not a JMESPath"),
        ("predict", {"request": {"feild": "a"}}, "Did you mean backend.request.field?"),
        ("predict", {"batch_size": 4}, "Did you mean backend.request.batch_size?"),
        ("predict", {"rate": 100}, "backend.rate must be auto, or a mapping"),
        ("predict", {"rate": {"request_per_second": 1}}, "backend.rate.requests_per_second?"),
        ("predict", {"rate": {"max_concurrency": 0}}, "backend.rate.max_concurrency: should be"),
        ("predict", {"response": {"a": "lenght(b)"}}, "no function lenght"),
        ("predict", {"response": {"a": {"path": "a", "type": "text"}}}, "text is not a type"),
        ("predict", {"response": {"a": {"pth": "a"}}}, "Did you mean backend.response.a.path?"),
        ("predict", {"response": {"error": "a"}}, "two columns named error"),
        ("predict", {"headers": {"X-Key": "a\r\nX-Other: b"}}, "only ASCII, on one line"),
        ("predict", {"url": "localhost:80"}, "write it as http://"),
    ],
)
def test_what_cannot_work_is_refused_before_any_call(tmp_path, http, task, backend, message):
    put(tmp_path / "in/a.jpg", photo())
    put(tmp_path / "in/a.jsonl", numbered(1))
    with pytest.raises((SetupError, JobError), match=re.escape(message)):
        run(http.job(tmp_path, task, backend=http.backend | backend))
    assert not http.requests


def test_sagemakers_targets(tmp_path, sagemaker):
    put(tmp_path / "in/a.jsonl", numbered(1))
    targets = {"variant": "b", "target_model": "x.tar.gz", "inference_component": "c"}
    run(sagemaker.job(tmp_path, backend=sagemaker.backend | targets | {"region": "eu-west-1"}))
    headers = sagemaker.requests[0].headers
    names = ("Target-Variant", "Target-Model", "Inference-Component", "Custom-Attributes")
    assert [headers[f"X-Amzn-SageMaker-{name}"] for name in names] == [*targets.values(), None]
    assert "/eu-west-1/sagemaker/" in headers["Authorization"]


def test_vertex_instances_and_raw_predict(tmp_path, vertex):
    for name in "abc":
        put(tmp_path / f"in/{name}.wav", wav())
    vertex.answer = lambda request: {"predictions": [SAID] * len(request.json["instances"])}
    run(vertex.job(tmp_path, "transcribe", backend__request__batch_size=2))
    instance = {"b64": base64.b64encode(wav()).decode()}
    assert sorted((r.json["instances"] for r in vertex.requests), key=len) == [
        [instance],
        [instance] * 2,
    ]
    vertex.answer = lambda request: SAID
    job = vertex.job(tmp_path, "transcribe", backend__request__encoding="raw")
    assert run(job, overwrite=True).succeeded == 3
    assert (vertex.requests[-1].path, vertex.requests[-1].body) == (
        f"{Vertex.NAME}:rawPredict",
        wav(),
    )


def test_a_dedicated_vertex_endpoint_is_found_and_takes_more(tmp_path, vertex):
    put(tmp_path / "in/a.jsonl", jsonl([{"id": 1, "text": "x" * 2_000_000}]))
    with Vertex() as own:
        vertex.dedicated, own.most_bytes = own.url.replace("http", "https"), 10_000_000
        job = vertex.job(tmp_path, backend__endpoint=Vertex.NAME[4:])
        assert run(job).succeeded == len(own.requests) == 1
        assert run(job).processed == 0


@pytest.mark.parametrize("size", [1, 2, 8])
def test_json_lines_at_any_batch_size(tmp_path, sagemaker, size):
    put(tmp_path / "in/a.jsonl", numbered(5))
    sagemaker.answer = lambda request: request.body
    request = {"content_type": "application/jsonlines", "batch_size": size}
    run(sagemaker.job(tmp_path, backend__request=request))
    written = rows(tmp_path / "out")
    assert [json.loads(written[str(n)]["prediction"])["id"] for n in range(5)] == list("01234")
    assert len(sagemaker.requests) == -(-5 // size)


@pytest.mark.parametrize("how", ["bytes", "seconds", "found out", "not carried"])
def test_long_audio_is_split_at_pauses_and_joined(tmp_path, http, how):
    put(tmp_path / "in/a.wav", beeps(20))
    limit = 450_000

    def answer(request):
        fits = len(request.body) <= limit
        return transcribe_beeps(base64.b64decode(request.json["audio"])) if fits else Reply(413)

    http.answer = answer
    request = {"seconds": {"max_seconds": 10}, "found out": {}}.get(how, {"max_bytes": limit})
    stores = tuned(shard_bytes=1000) if how == "not carried" else tuned()
    request["encoding"] = "json"
    job = http.job(tmp_path, "transcribe", backend__request=request, backend__keep_response=True)
    run(job, stores=stores)
    row = rows(tmp_path / "out")["a.wav"]
    assert (row["text"], row["duration"]) == (" ".join(["beep"] * 20), 60)
    times = [(segment["start"], segment["end"]) for segment in row["segments"]]
    assert np.allclose(times, [(3 * n, 3 * n + 2) for n in range(20)], atol=0.03)
    assert len(json.loads(row["raw_response"])) > 5
    assert any(len(request.body) > limit for request in http.requests) == (how == "found out")


@pytest.mark.parametrize("request_", [{"max_bytes": 60_000}, {"max_side": 400}, {}])
def test_a_large_photo_is_shrunk_and_its_boxes_mapped_back(tmp_path, http, request_):
    put(tmp_path / "in/a.png", photo(1600, 1200, "PNG"))
    http.answer = lambda got: red_patch(got.body) if len(got.body) <= 100_000 else Reply(413)
    run(http.job(tmp_path, "detect", backend__request=request_))
    row = rows(tmp_path / "out")["a.png"]
    assert (row["width"], row["height"]) == (1600, 1200)
    assert np.allclose(row["detections"][0]["box"], [400, 300, 800, 600], atol=6)
    assert (len(http.requests) == 1) == bool(request_)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_rotated_photo_is_sent_upright(tmp_path, http, format):
    exif = Image.Exif()
    exif[274] = 6
    put(tmp_path / "in/a.jpg", photo(160, 80, format, exif=exif))
    http.answer = lambda request: red_patch(request.body)
    run(http.job(tmp_path, "detect"))
    row = rows(tmp_path / "out")["a.jpg"]
    assert (row["width"], row["height"]) == (80, 160)
    assert np.allclose(row["detections"][0]["box"], [40, 40, 60, 80], atol=2)
    assert http.requests[0].headers["Content-Type"] == "image/jpeg"


@pytest.mark.parametrize("stated", [True, False])
def test_a_batch_is_split_and_only_what_is_left_is_too_large(tmp_path, vertex, stated):
    sizes = [400_000] * 9 + [1_600_000]
    put(tmp_path / "in/a.jsonl", jsonl({"id": n, "x": "x" * size} for n, size in enumerate(sizes)))
    request = {"batch_size": 10} | ({} if stated else {"max_bytes": 10_000_000})
    run(vertex.job(tmp_path, backend__request=request, resources__unit_rows=10))
    assert errors(tmp_path / "out") == {"9": "too_large"}
    assert sum(len(request.json["instances"]) for request in vertex.requests) == 9
    assert len(vertex.requests) == 3 or not stated


@pytest.mark.slow
def test_every_awkward_file_is_sent_or_named(tmp_path, http, data):
    """As a server with only libsndfile and Pillow needs them."""
    for task, transcode in (("transcribe", "wav"), ("detect", "png")):
        http.answer = lambda request, task=task: SAID if task == "transcribe" else []
        outputs = []
        for request in ({}, {"transcode": transcode}):
            job = http.job(tmp_path, task, input=str(data / "formats"), backend__request=request)
            run(changed(job, limits__max_failure_rate=1), overwrite=True)
            written = rows(tmp_path / "out")
            outputs.append({id: (r["error"], r.get("duration")) for id, r in written.items()})
        assert outputs[0] == outputs[1]
        assert all(id.startswith("broken/") for id, (error, _) in outputs[0].items() if error)
    assert all(r.headers["Content-Type"].startswith(("audio/", "image/")) for r in http.requests)

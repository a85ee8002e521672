"""From what servers answer to the task's columns."""

import gzip
import json

import pytest

from shardwork import Stopped
from tests.inference.endpoints.test_requests import photo
from tests.support.endpoints import Reply
from tests.support.harness import changed, errors, numbered, put, rows, run, wav

COW = {"label": "cow", "score": 0.5, "box": [20, 20, 100, 60]}
NAMED_BOX = {"xmin": 20, "ymin": 20, "xmax": 100, "ymax": 60}
SCALED = [0.1, 0.2, 0.5, 0.6]


@pytest.fixture
def row_for(tmp_path, http):
    def row_for(task, reply, **response):
        name, data = {"transcribe": ("a.wav", wav(2)), "detect": ("a.jpg", photo(200, 100))}.get(
            task, ("a.jsonl", numbered(1))
        )
        put(tmp_path / "in" / name, data)
        http.answer = lambda request: reply
        run(http.job(tmp_path, task, backend__response=response, limits__max_failure_rate=1))
        (row,) = rows(tmp_path / "out").values()
        return row

    return row_for


@pytest.mark.parametrize(
    "reply",
    [
        {"text": " hello there "},
        {"text": [" hello", " there"]},
        {"transcript": "hello there", "processed_transcript": "Hello there."},
        {"results": {"transcripts": [{"transcript": "hello there"}]}},
        {"processed_transcript": "hello there"},
        [{"text": "hello there"}],
        {"predictions": ["hello there"]},
        {"text": "hello there", "words": [{"word": "hello", "start": 250, "end": 1400}]},
        [json.dumps({"text": "hello there"}), "application/json"],
        b'\xef\xbb\xbf{"text": "hello there", "language": "Klingon", "confidence": -3}',
    ],
)
def test_well_known_transcripts(row_for, reply):
    row = row_for("transcribe", reply)
    columns = ("error", "text", "language", "confidence", "segments", "duration")
    assert [row[name] for name in columns] == [None, "hello there", None, None, None, 2]


def test_silence_is_empty_text(row_for):
    assert row_for("transcribe", {"text": "", "transcript": "x"})["text"] == ""


def test_chunks_with_an_open_end(row_for):
    chunks = [{"text": " a", "timestamp": [0, 1]}, {"text": " b", "timestamp": [1, None]}]
    assert row_for("transcribe", {"text": "a b", "chunks": chunks})["segments"] == [
        {"start": 0, "end": 1, "text": "a", "channel": None, "words": None},
        {"start": 1, "end": 2, "text": "b", "channel": None, "words": None},
    ]


@pytest.mark.parametrize(("languages", "language"), [([{"code": "de"}], "de"), ([], None)])
def test_the_first_of_the_detected_languages(row_for, languages, language):
    row = row_for("transcribe", {"text": "hallo", "languages": languages})
    assert (row["text"], row["language"]) == ("hallo", language)


def test_openais_verbose_json(row_for):
    spans = [{"start": 0, "end": 1}, {"start": 1, "end": 2}]
    reply = {
        "text": "a b",
        "language": "german",
        "segments": [span | {"text": text} for span, text in zip(spans, "ab", strict=True)],
        "words": [span | {"word": text} for span, text in zip(spans, "ab", strict=True)],
    }
    row = row_for("transcribe", reply)
    assert row["language"] == "de"
    assert [one["words"] for one in row["segments"]] == [[one] for one in reply["segments"]]


@pytest.mark.parametrize(
    ("reply", "detections"),
    [
        ([COW | {"box": NAMED_BOX}], None),
        ([[COW | {"box": NAMED_BOX}]], None),
        ({"detections": [COW]}, None),
        ({"prediction": [[1.0, 0.5, *SCALED], [-1, 0, 0, 0, 0, 0]]}, {"names": ["cat", "cow"]}),
        (
            {"normalized_boxes": [SCALED], "classes": [1], "scores": [0.5], "labels": ["x", "cow"]},
            None,
        ),
        ({"found": [COW]}, "found"),
        ({"f": [{"n": "cow", "p": 0.5, "at": NAMED_BOX}]}, "f[].{label: n, score: p, box: at}"),
        *(
            (
                {"b": [box], "s": [0.5], "l": ["cow"]},
                {"boxes": "b", "scores": "s", "labels": "l"} | how,
            )
            for box, how in [
                ([20, 20, 100, 60], {"format": "corners"}),
                ([20, 20, 80, 40], {"format": "xywh"}),
                ([0.1, 0.2, 0.4, 0.4], {"format": "xywh", "normalized": True}),
                ([60, 40, 80, 40], {"format": "cxcywh"}),
                ([0.2, 0.1, 0.6, 0.5], {"format": "yxyx", "normalized": True}),
                ([20, 100, 20, 60], {"format": "xxyy"}),
            ]
        ),
    ],
)
def test_boxes(row_for, reply, detections):
    row = row_for("detect", reply, **({"detections": detections} if detections else {}))
    assert (row["error_message"], row["width"], row["height"]) == (None, 200, 100)
    assert row["detections"] == [COW | {"box": pytest.approx(COW["box"])}]


@pytest.mark.parametrize("reply", [[], {"prediction": []}, {"predictions": [[]]}])
def test_nothing_found(row_for, reply):
    assert row_for("detect", reply)["detections"] == []


def test_added_columns(row_for):
    reply = {"scores": [{"name": "good", "p": 1}], "vector": [1, 2.5], "token": 2**60 + 1}
    row = row_for(
        "predict",
        reply,
        label="scores[0].name",
        p={"path": "scores[0].p", "type": "float64"},
        vector={"path": "vector", "type": "list<float32>"},
        token={"path": "token", "type": "int64"},
        note={"path": "note", "optional": True},
    )
    assert json.loads(row["prediction"]) == reply
    assert list(row.values())[-5:] == ["good", 1, [1, 2.5], 2**60 + 1, None]


@pytest.mark.parametrize(
    ("task", "reply", "response", "message"),
    [
        ("transcribe", {"words": "hi"}, {}, 'Set response.text. {"words": "hi"}'),
        ("transcribe", {"text": None}, {}, "has none of text"),
        ("transcribe", {"text": []}, {}, "not a string"),
        ("transcribe", {"text": 5}, {}, "not a string"),
        ("transcribe", {"text": "hi"}, {"text": "said"}, "nothing at said"),
        ("transcribe", {"text": "hi", "c": 97}, {"confidence": "c"}, "between 0 and 1"),
        ("transcribe", b"<html>Back soon</html>", {}, "not JSON. <html>Back soon"),
        ("transcribe", b"", {}, "not JSON. (empty)"),
        ("transcribe", {"p": [{"a": 1}]}, {"text": "join(' ', p[*].text)"}, "nothing at"),
        ("detect", [{"class": "cow", "confidence": 1, "bbox": [1, 2, 3, 4]}], {}, "Set response"),
        ("detect", {"prediction": [[100.5, 50, 200, 150, 0.9, 16]]}, {}, "Set response"),
        ("detect", [COW | {"box": [30, 20, 5, 4]}], {}, "ends before it begins"),
        ("detect", {"error": "no model"}, {}, "no model"),
        ("detect", [{"label": "cow", "score": 1}], {}, "Set response.detections"),
        ("detect", [COW | {"box": [1, 2, 3]}], {}, "not four numbers"),
        ("detect", [COW | {"score": "high"}], {}, "score is not a number"),
        ("detect", {"normalized_boxes": [SCALED], "classes": [], "scores": [1]}, {}, "as long as"),
        ("predict", {"n": 1.5}, {"n": {"path": "n", "type": "int64"}}, "not int64"),
        ("predict", {"n": 1}, {"n": "length(n)"}, "length()"),
        ("predict", b"[" * 100_000, {}, "not JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_reply_that_cannot_be_used_is_a_bad_response(row_for, task, reply, response, message):
    row = row_for(task, reply, **response)
    assert (row["error"], row.get("text"), row.get("detections")) == ("bad_response", None, None)
    assert message in row["error_message"]


def test_a_date(row_for):
    row = row_for("predict", {"d": "2026-01-02"}, day={"path": "d", "type": "date32"})
    assert row["day"].isoformat() == "2026-01-02"


def test_a_wrong_count_gives_no_row_another_rows_answer(tmp_path, vertex):
    put(tmp_path / "in/a.jsonl", numbered(16))

    def answer(request):
        ids = [one["id"] for one in request.json["instances"] if one["id"] != "3"]
        return {"predictions": [{"other" if id == "9" else "n": id} for id in ids]}

    vertex.answer = answer
    job = vertex.job(tmp_path, backend__request__batch_size=8, backend__response={"n": "n"})
    run(changed(job, limits__max_failure_rate=0.5))
    written = rows(tmp_path / "out")
    assert errors(tmp_path / "out") == {"3": "bad_response", "9": "bad_response"}
    assert "0 answer(s) for 1 row(s)" in written["3"]["error_message"]
    assert all(row["n"] == id for id, row in written.items() if not row["error"])


@pytest.mark.parametrize("service", ["http", "sagemaker"])
def test_a_reply_past_the_limit(tmp_path, request, service):
    server, long = request.getfixturevalue(service), b'"%s"' % (b"x" * 5_000_000)
    put(tmp_path / "in/a.jsonl", numbered(2))
    packed = Reply(200, gzip.compress(long), {"Content-Encoding": "gzip"})
    server.answer = lambda got: (
        {} if got.json["id"] == "0" else packed if service == "http" else long
    )
    run(server.job(tmp_path, backend__max_response_bytes=100_000, limits__max_failure_rate=0.5))
    assert "over backend.max_response_bytes" in rows(tmp_path / "out")["1"]["error_message"]


@pytest.mark.parametrize("unit_rows", [3, 300])
def test_rows_that_all_fail_alike_stay_pending(tmp_path, http, unit_rows):
    put(tmp_path / "in/a.jsonl", numbered(300))
    http.answer = lambda request: {"label": "good"}
    job = http.job(tmp_path, backend__response={"label": "name"}, resources__unit_rows=unit_rows)
    with pytest.raises(Stopped) as stop:
        run(job)
    assert '{"label": "good"}' in str(stop.value)
    assert "application/json, {id: text, do: null}" in str(stop.value)
    assert (stop.value.summary.rows, stop.value.summary.pending) == (0, 300)
    assert len(http.requests) < 200
    assert run(changed(job, backend__response={"label": "label"})).succeeded == 300

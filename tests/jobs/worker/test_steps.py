"""Steps and `drop`, after each kind of backend and in the server."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from demo import redact
from shardwork import JobError, Stopped, TooManyFailures
from shardwork.connectors.errors import SetupError
from shardwork.jobs.commands.compare.compare import compare
from shardwork.jobs.commands.export.export import export
from shardwork.jobs.commands.report.report import report
from shardwork.jobs.commands.status import job_to_retry
from shardwork.jobs.commands.verify.verify import verify
from shardwork.jobs.config.load import read_job
from shardwork.jobs.deploy.serve import load_service
from tests.inference.serving.test_serving import b64
from tests.support import outputs
from tests.support.harness import (
    changed,
    cli,
    echo_job,
    errors,
    files,
    job_file,
    jsonl,
    listener_job,
    numbered,
    put,
    rows,
    run,
    wav,
)
from tests.support.steps import SECRET, transcript

REDACT = "demo.redact:row"
FRAGILE = "tests.support.steps:fragile"
MEASURE = {"class": "tests.support.steps:Measure"}


def calls(base, lengths=(1, 8), **settings):
    records = [{"id": n, "audio": f"{n}.wav", "note": f"for {SECRET}"} for n in lengths]
    put(base / "in/m.jsonl", jsonl(records))
    for tenths in lengths:
        put(base / f"in/{tenths}.wav", wav(tenths / 10))
    input = {"uri": f"{base}/in/m.jsonl", "media": "audio", "id": "id"}
    job = listener_job(base, input=input, backend__class="tests.support.steps:Teller")
    return changed(job, **settings)


def stored_text(folder):
    """All that is in a folder, with Parquet decoded."""
    return "".join(
        str(pq.read_table(path).to_pylist()) if data[:4] == b"PAR1" else str(data)
        for path, data in files(folder).items()
    )


@pytest.fixture(params=["python", "http", "batch"])
def any_backend(request, tmp_path):
    """Makes the job of `calls` for a backend that gives the same transcripts."""

    def build(*arguments, **settings):
        job = calls(tmp_path, *arguments)
        if request.param == "http":
            http = request.getfixturevalue("http")
            http.answer = lambda request: transcript(len(request.body) // 3200)
            job["backend"] = http.backend
        elif request.param == "batch":
            service = request.getfixturevalue("transform")
            service.container = lambda body, kind: (
                200,
                json.dumps(transcript(len(body) // 3200)).encode(),
            )
            job["backend"] = service.job(tmp_path, "transcribe")["backend"]
        return changed(job, **settings)

    return build


def test_steps_run_in_order_after_any_backend(tmp_path, any_backend):
    steps = [{"type": "speakers", "function": "tests.support.steps:halves"}, REDACT, MEASURE]
    steps.append("tests.support.steps:blank_note")
    run(any_backend(steps=steps, clean="spaces", drop="raw_text", input__keep="note"))
    row = rows(tmp_path / "out")["8"]
    assert list(row)[5:] == [
        *("input_note", "text", "language", "duration", "confidence", "segments", "item", "batch")
    ]
    assert (row["text"], row["input_note"]) == ("Hello, Mr. [redacted]. 8", "-")
    said = [(one["speaker"], one["text"], len(one["words"])) for one in row["segments"]]
    assert said == [("A", "Hello, Mr.", 2), ("7", "[redacted]. 8", 2)]
    assert row["item"] == "(dtype('float32'), (12800,))"
    assert SECRET not in stored_text(tmp_path / "out")
    assert verify(str(tmp_path / "out")).ok


def test_a_failing_step_quotes_nothing(tmp_path, any_backend, capfd, caplog):
    steps = [FRAGILE, REDACT, "tests.support.steps:blank_note"]
    run(any_backend(range(1, 7), steps=steps, input__keep="note", limits__max_failure_rate=1))
    assert errors(tmp_path / "out") == dict.fromkeys("2345", "model_error")
    messages = {id: row["error_message"] for id, row in rows(tmp_path / "out").items()}
    assert f"steps.0: {FRAGILE} failed. KeyError in steps.py, line" in messages["2"]
    assert "'confidence' is not double" in messages["3"]
    assert "as a dict, not str" in messages["5"]
    assert SECRET not in stored_text(tmp_path / "out") + str(capfd.readouterr()) + caplog.text


@pytest.mark.slow
def test_a_crash_leaves_no_text_and_pays_for_nothing_twice(tmp_path, http, executor, monkeypatch):
    monkeypatch.setenv("DEADLY", "1")
    monkeypatch.setenv("WATCHED", str(tmp_path / "out"))
    monkeypatch.setenv("TMPDIR", str(tmp_path)) if executor == "local" else None
    http.answer = lambda request: transcript(len(request.body) // 3200)
    steps = ["tests.support.steps:watch_output", FRAGILE, REDACT]
    job = calls(tmp_path, (1, 6, 7, 8), backend=http.backend, steps=steps)
    job |= {"limits": {"row_timeout": 2, "max_failure_rate": 0.6}}
    job |= {"resources": {"executor": executor, "unit_rows": 4, "workers": 1}}
    result = cli("run", job_file(tmp_path, job))
    assert result.returncode == 0, result.stderr
    assert errors(tmp_path / "out") == {"6": "worker_crash", "7": "timeout"}
    assert rows(tmp_path / "out")["1"]["text"] == "Hello, Mr. [redacted]. 1"
    assert len([one for one in http.requests if len(one.body) // 3200 in (6, 7)]) == 2
    checkpoints = [path.read_bytes() for path in tmp_path.glob("seen-*")]
    assert checkpoints
    assert all(data.startswith(b"gAAAA") for data in checkpoints), "as Fernet's tokens do"
    (tmp_path / "in/m.jsonl").unlink()
    assert SECRET not in stored_text(tmp_path) + result.stdout + result.stderr


def test_a_reply_that_cannot_be_read_is_not_quoted(tmp_path, http):
    http.answer = lambda request: {"text": "fine"} if len(request.body) < 9000 else {"x": SECRET}
    job = calls(tmp_path, backend=http.backend, limits__max_failure_rate=1)
    run(job)
    assert SECRET in rows(tmp_path / "out")["8"]["error_message"]
    run(changed(job, drop="segments"), overwrite=True)
    assert errors(tmp_path / "out") == {"8": "bad_response"}
    assert SECRET not in stored_text(tmp_path / "out")


def test_a_row_alone_in_its_unit_is_judged_by_other_units(tmp_path):
    job = calls(tmp_path, (2, 8, 9), steps=FRAGILE, resources__unit_rows=1)
    job = changed(job, limits__max_failure_rate=0.7)
    assert run(job).causes == {"model_error": 1}
    with pytest.raises(TooManyFailures) as retried:
        run(job_to_retry(job["output"], ()).model_dump(), retry=True)
    assert (retried.value.summary.failed, retried.value.summary.pending) == (1, 0)


def test_a_step_that_always_fails_fails_no_row_and_may_be_replaced(tmp_path):
    job = calls(tmp_path, (2, 12), steps=FRAGILE)
    with pytest.raises(Stopped, match="KeyError") as stopped:
        run(job)
    assert (stopped.value.summary.rows, SECRET in str(stopped.value)) == (0, False)
    assert run(changed(job, steps=[MEASURE])).succeeded == 2
    with pytest.raises(JobError, match="steps: "):
        run(changed(job, steps=[MEASURE, REDACT]))


@pytest.mark.parametrize("backend", ["models:Echo", "steps:Lengths", "http"])
def test_a_class_gets_whole_records(tmp_path, backend, http):
    put(tmp_path / "in/a.jsonl", numbered(70))
    backend = http.backend if backend == "http" else {"class": f"tests.support.{backend}"}
    steps = [MEASURE | {"options": {"prefix": "of "}}]
    run(echo_job(tmp_path, backend=backend, steps=steps, resources__unit_rows=70))
    found = {(row["item"], row["batch"]) for row in rows(tmp_path / "out").values()}
    assert found == {("of ['do', 'id']", 64), ("of ['do', 'id']", 6)}


def test_a_class_gets_the_pixels(tmp_path):
    put(tmp_path / "in/a.jpg", outputs.photo((1, 2, 30, 40), rotated=True))
    backend = {"class": "tests.support.models:Boxer"}
    run(listener_job(tmp_path, task="detect", backend=backend, steps=[MEASURE]))
    assert rows(tmp_path / "out")["a.jpg"]["item"] == "(dtype('uint8'), (200, 300, 3))"


def test_a_dropped_field_keeps_its_type_in_later_runs(tmp_path):
    steps = "tests.support.steps:record_type"
    job = echo_job(tmp_path, input__keep="n", steps=steps, drop="input_n")
    (tmp_path / "in").mkdir()
    for name in "ab":
        pq.write_table(pa.table({"id": [name], "do": [""], "n": [1]}), tmp_path / f"in/{name}.pq")
        run(job)
    written = rows(tmp_path / "out").values()
    assert [(row["tag"], "input_n" in row) for row in written] == [("int", False)] * 2


@pytest.mark.parametrize(
    ("task", "column"),
    [
        *(("transcribe", name) for name in ("text", "segments", "duration", "input_note")),
        *(("detect", name) for name in ("width", "detections")),
    ],
)
def test_every_command_reads_an_output_without_a_column(tmp_path, task, column):
    job = calls(tmp_path, input__keep="note", steps=[{"type": "wer", "reference": "note"}])
    if task == "detect":
        put(tmp_path / "photos/a.jpg", outputs.photo((1, 2, 30, 40)))
        backend = {"class": "tests.support.models:Boxer"}
        job = listener_job(tmp_path, task=task, input=f"{tmp_path}/photos", backend=backend)
    run(changed(job, output=f"{tmp_path}/whole"))
    run(changed(job, drop=column))
    output = job["output"]
    assert column not in pq.read_table(output).column_names
    assert verify(output).ok
    assert report(output)["failed"] == 0
    assert compare(f"{tmp_path}/whole", output, to=f"{tmp_path}/page.html")
    assert export(output, f"{tmp_path}/all.csv").rows


def test_the_server_runs_the_same_steps(tmp_path):
    steps = [FRAGILE, {"type": "wer", "reference": "note"}, REDACT, MEASURE]
    job = calls(tmp_path, steps=steps, input__keep="note", drop=["language", "batch"])
    run(job)
    service = load_service(read_job(str(job_file(tmp_path, job)), for_serving=True))
    body = [{"audio": b64(wav(n / 10)), "note": f"for {SECRET}"} for n in (8, 2, 3)]
    good, *bad = service.answer(
        service.dialect.parse(json.dumps(body).encode(), "application/json")
    )
    served, row = json.loads(good), rows(tmp_path / "out")["8"]
    assert served.pop("transcript") == served.pop("processed_transcript") == row["text"]
    assert served == dict(list(row.items())[6:])
    assert [(one.cause, SECRET in one.message) for one in bad] == [("model_error", False)] * 2


def test_an_image_gets_a_steps_variables_where_it_runs(tmp_path):
    job = calls(tmp_path, steps=[MEASURE | {"options": {"api_key": "${UNSET_KEY}"}}])
    (step,) = read_job(str(job_file(tmp_path, job)), for_serving=True, portable=True).steps
    assert step.options == {"api_key": "${UNSET_KEY}"}


@pytest.mark.parametrize(
    ("raw", "cleaned", "expected"),
    [
        ("This is Dr. Alice Smith.", "this is dr alice smith", "this is dr * *"),
        ("My name is José Álvarez, hi.", "my name is josé álvarez hi", "my name is * * hi"),
        ("Write to al.b@example.org", "write to al b example org", "write to * b * *"),
    ],
)
def test_the_recipe_finds_in_a_cleaned_text_what_the_raw_one_shows(raw, cleaned, expected):
    row = redact.row({"text": cleaned, "raw_text": raw})
    assert row["text"] == expected.replace("*", redact.MARK)
    assert redact.MARK in row["raw_text"]


def test_a_steps_secret_is_not_stored(tmp_path):
    run(calls(tmp_path, steps=[MEASURE | {"options": {"api_key": "sesame-1234"}}]))
    assert "sesame" not in stored_text(tmp_path / "out")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"steps": ["redact"]}, "steps.0.function: write it as module:name"),
        ({"steps": ["nowhere:row"]}, "steps.0: nowhere:row cannot be imported"),
        ({"steps": [MEASURE["class"]]}, "is a class"),
        ({"steps": [{"class": FRAGILE}]}, r"__call__\(self, items, rows\)"),
        ({"steps": [MEASURE | {"options": {"k": 3}}]}, "steps.0.options do not fit"),
        ({"steps": [MEASURE, MEASURE]}, "two columns named item"),
        ({"steps": [{"type": "were"}]}, "type must be one of function, class, wer, speakers"),
        ({"steps": ["wer"]}, "steps.0.reference is missing"),
        ({"steps": [{"type": "wer", "referense": "a"}]}, "Did you mean steps.0.reference"),
        ({"steps": [{"type": "wer", "reference": "note"}]}, "Add it to input.keep"),
        ({"steps": [{"type": "speakers"}]}, "either a function or a model"),
        ({"drop": ["source"]}, "drop: source is not a column that can be dropped"),
        ({"drop": ["raw_text"]}, "Those are text, language"),
        ({"backend": {"channel_names": ["a"]}}, "needs backend.channels: split"),
    ],
)
def test_a_mistake_is_refused_before_any_work(tmp_path, settings, words):
    with pytest.raises((JobError, SetupError), match=words):
        run(calls(tmp_path, **settings))
    assert not rows(tmp_path / "out")

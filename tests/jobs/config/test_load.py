"""Reading a job file, and what is said of its mistakes."""

import re
from codecs import BOM_UTF8

import pytest

from shardwork.connectors.errors import SetupError
from shardwork.jobs.config.load import read_job
from tests.support.harness import put

JOB = "task: transcribe\ninput: in\noutput: out\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            JOB + "backend: {modle: x}",
            "backend.modle is not a setting. Did you mean backend.model?",
        ),
        (JOB + "workers: 2", "workers is not a setting. Did you mean resources.workers?"),
        (JOB + "backend: {type: onnx}", "backend.type must be one of 'torch', 'python'"),
        (JOB + "backend: whisper", "backend must be a mapping"),
        (JOB + "backend: {class: model.py}", "backend.class: write it as module:Name"),
        (JOB + "backend: {language: German}", "not an ISO 639 language code"),
        (JOB + "resources: {workers: many}", "resources.workers must be a number above 0"),
        (JOB + "resources: {workers: [3, 2]}", "min cannot be above max"),
        (JOB + "limits: {max_failure_rate: 10}", "limits.max_failure_rate: should be less than"),
        (JOB + "output: other", "line 4: not valid YAML: output is set twice"),
        (JOB + "backend:\n\tmodel: x", "line 5: not valid YAML"),
        (JOB + "backend: {model: '${NOT_SET}'}", "${NOT_SET} is not set"),
        (JOB.replace("transcribe", "predict"), "predict needs a backend"),
        ("task: transcribe\ninput: in", "output is missing"),
        ("", "not a job file"),
        (b"task: caf\xe9", "Save it as UTF-8"),
    ],
)
def test_a_mistake_in_a_job_file_is_named(tmp_path, text, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        read_job(str(put(tmp_path / "job.yaml", text)))


def test_a_job_file_with_variables_and_overrides(store, monkeypatch):
    monkeypatch.setenv("DAY", "a: b")
    text = "task: transcribe\r\ninput: in/${DAY}\r\noutput: $${DAY}\r\nbackend: {language: no}\r\n"
    store.put("job.yaml", BOM_UTF8 + text.encode())
    job = read_job(f"{store.uri}/job.yaml", ["input.keep=[a, b]", "resources.workers=[1, 4]"])
    assert (job.input.uri, job.input.keep, job.output) == (["in/a: b"], ["a", "b"], "${DAY}")
    assert (job.resources.workers, job.backend.language) == ((1, 4), "no")
    assert job.backend.model == "openai/whisper-small"

"""An output records the precision of its first run, and keeps it on any machine."""

import json
import shutil

import pytest

from shardwork.inference.backends import torch as torch_backend
from shardwork.inference.models.cpu import Cpu
from shardwork.jobs.config.job import build_backend
from shardwork.jobs.config.load import build_job
from tests.support.harness import TINY, changed, rows, run
from tests.support.speech import CLIP, save_small_parakeet, whisper_job


@pytest.fixture
def on_cpu(monkeypatch):
    return lambda cpu: monkeypatch.setattr(torch_backend, "this_cpu", lambda: cpu)


@pytest.fixture
def job(tmp_path):
    save_small_parakeet(tmp_path / "model")
    (tmp_path / "in").mkdir()
    for name in "abc":
        shutil.copy(CLIP, tmp_path / f"in/{name}.flac")
    backend = {"model": str(tmp_path / "model"), "mode": "fast"}
    return whisper_job(tmp_path, tmp_path / "in", backend=backend)


def stored(tmp_path):
    return json.loads((tmp_path / "out/_shardwork/job.json").read_text())


def confidences(tmp_path):
    return [round(row["confidence"], 5) for _, row in sorted(rows(tmp_path / "out").items())]


@pytest.mark.parametrize(
    ("first", "later", "precision"), [(Cpu("AVX2"), Cpu(), "int8"), (Cpu(), Cpu("AVX2"), "float32")]
)
def test_another_cpu_keeps_to_the_first(job, tmp_path, on_cpu, capsys, first, later, precision):
    on_cpu(first)
    run(job, limit=1)
    on_cpu(later)
    run(job, limit=2)
    assert stored(tmp_path)["precision"] == precision
    assert capsys.readouterr().err.count(f"Precision: {precision}") == 2
    # Another mode or dtype is chosen for anew.
    run(changed(job, backend__dtype="bfloat16"), allow_change=True)
    assert stored(tmp_path)["precision"] == "bfloat16"
    one, two, three = confidences(tmp_path)
    assert one == two != three


def test_an_output_with_no_record_goes_on_as_it_began(job, tmp_path, on_cpu):
    on_cpu(Cpu())
    run(job, limit=1)
    released = {key: value for key, value in stored(tmp_path).items() if key != "precision"}
    (tmp_path / "out/_shardwork/job.json").write_text(json.dumps(released))
    on_cpu(Cpu("AVX2"))
    run(job)
    assert "precision" not in stored(tmp_path)
    (in_float32,) = set(confidences(tmp_path))
    run(job, overwrite=True)
    assert in_float32 not in confidences(tmp_path)


@pytest.mark.parametrize(
    ("backend", "cpu", "gpu", "expected"),
    [
        ({}, Cpu("AMX", "AMX"), False, "float32"),
        ({"mode": "fast"}, Cpu("AMX", "AMX"), False, "bfloat16"),
        ({"mode": "fast"}, Cpu("AMX", "AMX"), True, "float16"),
        ({"mode": "fast"}, Cpu("AVX2"), False, "float32"),
        ({"mode": "fast", "dtype": "float32"}, Cpu("AMX", "AMX"), False, "float32"),
        ({"mode": "fast", "generate": {"num_beams": 2}}, Cpu("AMX", "AMX"), False, "float32"),
    ],
)
def test_what_whisper_tiny_is_given(tmp_path, on_cpu, backend, cpu, gpu, expected):
    on_cpu(cpu)
    job = build_job(whisper_job(tmp_path, CLIP, backend={"model": TINY, **backend}))
    assert build_backend(job).precision(None, gpu) == expected

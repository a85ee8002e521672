"""The API for notebooks: frames, objects as models and steps, `plan`, `retry` and `Output`."""

import json

import nbclient
import nbformat
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import shardwork
from shardwork.inference.user_objects import object_digest
from tests.support.harness import changed, echo_job, journal, put, wav
from tests.support.loopback import ROOT

RECORDS = [{"id": n, "text": "a " * n, "more": {"x": [n]}} for n in range(5)]


@pytest.fixture
def job(tmp_path):
    job = echo_job(tmp_path, input={"id": "id"}, resources={"workers": 1, "executor": "local"})
    return changed(job, backend__options={"journal": f"{tmp_path}/seen"})


@pytest.mark.parametrize(
    "make",
    [pd.DataFrame, pl.DataFrame, pytest.param(pa.Table.from_pylist, marks=pytest.mark.slow)],
)
def test_a_frame_runs_once(job, make):
    assert shardwork.run(job, input=make(RECORDS), limit=3).pending == 2
    assert shardwork.run(job, input=RECORDS[::-1]).processed == 2
    output = shardwork.Output(job["output"])
    seen = output.to_pandas().sort_values("id")["seen"]
    assert list(map(json.loads, seen)) == RECORDS
    assert (output.status().complete, output.verify().ok, output.failures()) == (True, True, [])


def test_a_changed_frame_follows_on_change(job, tmp_path):
    def run(records, on_change):
        return shardwork.run(changed(job, input__on_change=on_change), input=records)

    run(RECORDS[:3], "stop")
    with pytest.raises(shardwork.Stopped, match="frame has changed"):
        run(RECORDS, "stop")
    assert run(RECORDS, "keep").rows == 3
    assert run(RECORDS[1:], "by_id").rows == len(journal(tmp_path / "seen")) == 5
    assert run(RECORDS[:2], "replace").rows == 2
    assert len(list((tmp_path / "out/.input").iterdir())) == 1


def test_a_missing_id_in_pandas_is_one_failure_and_changes_no_other(job):
    job = changed(job, input__on_change="by_id", limits__max_failure_rate=1)
    for ids in ([1, 2], [1, 2, None], [1, 2, None, 3]):
        summary = shardwork.run(job, input=pd.DataFrame({"id": ids}))
    assert (summary.succeeded, summary.failed) == (3, 1)


def test_an_edit_to_an_object_changes_its_digest():
    def digest(attribute=1, default=1, constant=1):
        cell = f"""
LIMIT = {constant}
def helper(): return LIMIT
class Model:
    threshold = {attribute}
    def __call__(self, batch, k={default}): return helper()
"""
        exec(cell, names := {"__name__": "__main__"})
        return object_digest(names["Model"])

    assert digest() == digest()
    assert len({digest(), digest(attribute=2), digest(default=2), digest(constant=2)}) == 4


def test_objects_plan_and_retry(tmp_path, monkeypatch):
    class Length:
        columns = pa.schema([("samples", pa.int64())])

        def __call__(self, batch):
            return [{"text": "a", "samples": len(one) + extra} for one in batch]

    extra = 1
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "a.wav", wav(1))
    job = {
        "task": "transcribe",
        "input": {"media": "path"},
        "output": "out",
        "backend": {"class": Length},
        "steps": [lambda row: row | {"text": "b"}, lambda row: row | {"text": row["text"] + "c"}],
        "resources": {"workers": 1, "executor": "local"},
        "limits": {"max_failure_rate": 1},
    }
    frame = [{"path": "a.wav"}, {"path": tmp_path / "b.wav"}]
    assert shardwork.plan(job, input=frame).failures["missing"].expected == 1
    assert not list(tmp_path.glob("out/**/*.pq"))
    shardwork.run(job, input=frame)
    output = shardwork.Output("out")
    assert [row["id"] for row in output.failures(["missing"])] == ["frame.pq#1"]
    put(tmp_path / "b.wav", wav(1))
    assert shardwork.retry(job, causes=["missing"]).processed == 1
    assert (
        output.to_arrow(["text", "samples"]).to_pylist() == [{"text": "bc", "samples": 16001}] * 2
    )
    extra = 2
    assert shardwork.run(job, input=frame).processed == 0


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        ([], "no rows"),
        ("corpus/", "A path goes in"),
        ([{"id": 1}, {"id": "a"}], "In 'id'"),
        (pd.DataFrame({"id": [1, "a"]}), "one type"),
    ],
)
def test_what_is_no_frame(job, frame, words):
    with pytest.raises(shardwork.JobError, match=words):
        shardwork.run(job, input=frame)


def test_mistakes_raise_the_public_errors(job, tmp_path):
    with pytest.raises(shardwork.JobError, match="not a Shardwork output"):
        shardwork.Output(tmp_path).to_arrow()
    with pytest.raises(shardwork.JobError, match="corupt is not one of"):
        shardwork.retry(job, causes=["corupt"])


def executed(notebook, folder):
    resources = {"metadata": {"path": str(folder)}}
    return nbclient.NotebookClient(notebook, timeout=200, resources=resources).execute()


def test_the_example_notebook_runs_in_a_kernel(tmp_path):
    notebook = nbformat.read(ROOT / "demo/notebook.ipynb", 4)
    interrupted = """
import os, signal, threading, time
class Slow(Words):
    def __call__(self, batch):
        time.sleep(60)
threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
shardwork.run(job | {"output": "slow", "backend": {"class": Slow}}, input=reviews)
"""
    notebook.cells.append(
        nbformat.v4.new_code_cell(interrupted, metadata={"tags": ["raises-exception"]})
    )
    *cells, last = [cell for cell in executed(notebook, tmp_path).cells if "outputs" in cell]
    runs = [cell.outputs for cell in cells if "shardwork.run(" in cell.source]
    for outputs in runs:
        assert [one.output_type for one in outputs].count("display_data") == 1
    texts = [outputs[-1].data["text/plain"] for outputs in runs]
    assert "Complete: 3 rows" in texts[0]
    assert "This call did 1 row" in texts[1]
    assert last.outputs[-1].traceback[0] == "Stopped: Interrupted."
    assert not shardwork.Output(tmp_path / "slow").status().running

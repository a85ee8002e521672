"""`plan`, `report`, `compare` and `export` on labels, embeddings and a chat model's replies."""

import csv
import json

import pytest

from shardwork.jobs.commands.plan.estimate import EstimateOptions, estimate
from shardwork.jobs.config.load import build_job
from tests.support.chat import chat_job, completion, prompt_of
from tests.support.harness import changed, invoke, jsonl, put, rows, run, runtime


class Labeller:
    """A text's label is its first word."""

    def __init__(self, wrong=None):
        self.wrong = wrong

    def __call__(self, texts):
        labels = ["dog" if text == self.wrong else text.split()[0] for text in texts]
        return [
            {"labels": [{"label": "other", "score": 0.1}, {"label": one, "score": 0.9}]}
            for one in labels
        ]


class Embedder:
    def __init__(self, turned=None, size=2):
        self.turned, self.size = turned, size

    def __call__(self, texts):
        vectors = ([0, 1] if text == self.turned else [len(text), 0] for text in texts)
        return [{"embedding": vector + [0] * (self.size - 2)} for vector in vectors]


@pytest.fixture
def job(tmp_path):
    truths = {"cat 1": "Cat ", "cat 2": "cat", "dog 3": "cat", "dog <b>": None, None: "dog"}
    records = [
        {"id": n, "body": body, "truth": truth, "shop": n // 2}
        for n, (body, truth) in enumerate(truths.items())
    ]
    put(tmp_path / "in/a.jsonl", jsonl(records))
    given = {"uri": f"{tmp_path}/in", "id": "id", "text": "body", "keep": ["truth", "shop"]}
    return {"input": given, "output": f"{tmp_path}/out", "limits": {"max_failure_rate": 0.5}}


def with_class(job, task, name, output=None, **options):
    backend = {"class": f"{__name__}:{name}", "options": options}
    return job | {"task": task, "backend": backend, "output": str(output or job["output"])}


def command(*arguments):
    result = invoke(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_labels_are_counted_scored_and_compared(tmp_path, job):
    a, b = tmp_path / "out", tmp_path / "b"
    first = with_class(job, "classify", "Labeller")
    planned = estimate(build_job(first), EstimateOptions(), runtime())
    assert planned.results[0] == {"id": "0", "label": "cat"}
    run(first)
    assert (rows(a)["0"]["label"], rows(a)["0"]["score"]) == ("cat", 0.9)
    report = command("report", a, "--reference", "truth", "--by", "shop")
    assert report["distributions"]["Labels"] == {"cat": 2, "dog": 2}
    accuracy = report["accuracy"]
    assert (accuracy["value"], accuracy["without_failed"]) == (0.5, pytest.approx(2 / 3))
    assert (accuracy["rows"], accuracy["failed"], accuracy["unscored"]) == (4, 1, 1)
    assert [(group["name"], group["value"]) for group in accuracy["groups"]][-1] == ("0", 1)
    assert "Should be cat." in (a / "_shardwork/report.html").read_text()
    assert command("report", a, "--reference", "truth", "--raw")["accuracy"]["value"] == 0.25

    run(with_class(job, "classify", "Labeller", b, wrong="cat 2"))
    compared = command("compare", a, b, "--reference", "truth", "--to", tmp_path / "page.html")
    assert (compared["agreeing"], compared["accuracy"]["change"]) == (3, -0.25)
    assert compared["largest_differences"] == [{"id": "1", "a": "cat", "b": "dog"}]
    assert command("export", a, tmp_path / "rows.csv", "--where", "label = 'cat'")["rows"] == 2


def test_embeddings_are_compared_by_their_cosine(tmp_path, job):
    a, b = tmp_path / "out", tmp_path / "b"
    run(with_class(job, "embed", "Embedder"))
    assert command("report", a)["distributions"]["Dimensions"] == {"2": 4}
    run(with_class(job, "embed", "Embedder", b, turned="cat 2"))
    compared = command("compare", a, b, "--to", tmp_path / "page.html")
    assert (compared["agreeing"], compared["mean_cosine"]) == (3, 0.75)
    assert "cosine of 0.0000" in compared["largest_differences"][0]["b"]
    command("export", a, tmp_path / "rows.jsonl")
    assert json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0])["embedding"] == [5, 0]
    run(with_class(job, "embed", "Embedder", b, size=3), overwrite=True)
    assert "differ in length" in invoke("compare", a, b).stderr


def test_prepared_texts_and_another_jobs_output_can_be_embedded(tmp_path, job):
    embed = with_class(job, "embed", "Embedder")
    run(changed(embed, backend={"type": "prepare"}, output=f"{tmp_path}/prepared"))
    assert run(changed(embed, input__uri=f"{tmp_path}/prepared")).succeeded == 4
    run(with_class(job, "classify", "Labeller", tmp_path / "labels"))
    chained = embed | {"input": {"output": f"{tmp_path}/labels", "text": "label"}}
    run(chained, overwrite=True)
    assert rows(tmp_path / "out")["2"]["embedding"] == [3, 0]


def test_replies_are_scored_and_compared_by_their_typed_columns(tmp_path, job, http):
    def answer(request):
        word, number = prompt_of(request).split()
        text = json.dumps({"kind": word, "n": 1}, indent=request.json.get("seed"))
        return completion(text, "length" if number == "2" else "stop", (10, len(text)))

    http.answer = answer
    a, b = tmp_path / "out", tmp_path / "b"
    schema = {"kind": ["cat", "dog"], "n": "int64"}
    job = chat_job(
        http, tmp_path, input__keep=["truth"], backend__schema=schema, limits=job["limits"]
    )
    run(job)
    run(changed(job, output=str(b), backend__request={"params": {"seed": 2}}))
    report = command("report", a, "--reference", "truth")
    assert (report["accuracy"]["value"], report["input_tokens"]) == (0.25, 40)
    assert {"input_tokens", "output_tokens"} <= report["distributions"].keys()
    assert command("report", a, "--reference", "n=truth")["accuracy"]["value"] == 0
    compared = command("compare", a, b, "--reference", "truth")
    assert (compared["agreement"], compared["accuracy"]["change"]) == (1, 0)
    command("export", a, tmp_path / "rows.csv")
    with open(tmp_path / "rows.csv", encoding="utf-8-sig") as file:
        assert [row["kind"] for row in csv.DictReader(file)] == ["cat", "", "dog", "dog", ""]

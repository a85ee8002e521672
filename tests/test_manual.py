"""The manual: its commands run, its links lead somewhere, and its reference is the code's own."""

import json
import re
import shlex
import shutil
import subprocess

import jsonschema
import pyarrow.parquet as pq
import pytest
import typer.main
import yaml

from docs import generate
from shardwork import Output
from shardwork.jobs.cli import app
from shardwork.jobs.config.fields import changeable_settings, dotted
from shardwork.jobs.config.load import VARIABLE, build_job
from tests.support.chat import triage
from tests.support.harness import put
from tests.support.loopback import ROOT
from tests.support.tars import tar

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
SOURCE_PATH = re.compile(
    r"`((?:\.ci|benchmarks|configs|connectors|demo|docs|inference|jobs|shardwork|tests)/[\w./*-]*)`"
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [line for line in lines if line.startswith("shardwork ")]


def test_the_reference_and_the_schema_are_current():
    assert (ROOT / "docs/reference.md").read_text() == generate.reference(), "run `make docs`"
    assert (ROOT / "docs/job.schema.json").read_text() == generate.schema(), "run `make docs`"


def test_every_file_in_configs_loads_and_every_job_fits_the_schema():
    schema, jobs = json.loads(generate.schema()), []
    for path in (path for path in ROOT.glob("configs/**/*.*") if path.suffix in (".yaml", ".json")):
        jobs += [
            one
            for one in yaml.safe_load_all(VARIABLE.sub("name", path.read_text()))
            if "task" in one
        ]
    written = [yaml.safe_load(block) for page in PAGES for block in blocks(page, "yaml")]
    written = [job for job in written if {"task", "input", "output"} <= job.keys()]
    assert (len(jobs) > 12, len(written) > 0) == (True, True)
    for job in jobs + written:
        jsonschema.validate(job, schema)
    build_job(written[0])
    for mistake in ({"backend": {"modle": "x"}}, {"task": "sing"}, {"backend": {"type": "http"}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(written[0] | mistake, schema)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    known = typer.main.get_command(app).commands
    for line in commands(page):
        _, name, *arguments = shlex.split(line.removesuffix("&"), comments=True)
        known[name].make_context(name, arguments)
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in titles
            ], link


def test_the_manual_is_short_and_the_readme_links_every_page():
    pages = {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
    in_table = re.findall(r"^\| \[.*?\]\((.*?)\) \|", README.read_text(), re.MULTILINE)
    assert len(pages) <= 14
    assert set(in_table) == pages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    paths = SOURCE_PATH.findall(page.read_text())
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("/")))] == []


def test_settings_are_tabled_only_in_the_reference():
    with_tables = [page.name for page in PAGES if "| Setting |" in page.read_text()]
    assert with_tables == ["reference.md"]


@pytest.mark.parametrize("page", ["README.md", "docs/endpoints.md", "docs/batch-services.md"])
def test_the_reference_marks_the_settings_that_may_change(page):
    job = build_job(yaml.safe_load(blocks(ROOT / page, "yaml")[0]))
    marked = set(re.findall(rf"`([\w.]+)`{generate.MAY_CHANGE}", generate.reference()))
    assert marked & dotted(job.model_dump()).keys() == changeable_settings(job)


def test_troubleshooting_quotes_real_messages():
    table = (ROOT / "docs/failures.md").read_text().partition("## Troubleshooting")[2]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
    quoted = re.findall(r"`(.*?)`", first_cells)
    files = [*ROOT.glob("jobs/**/*.py"), *ROOT.glob("connectors/**/*.py")]
    source = "".join(file.read_text() for file in files)
    assert quoted
    assert [text for text in quoted if text not in source] == []


def add_the_recipes_corpora(folder, data):
    """Two shards, in which one transcript is wrong, and two days of photos."""
    clips = list(map(json.loads, (ROOT / "demo/manifest.jsonl").read_text().splitlines()))[:4]
    clips[1]["text"] = "Something else entirely."
    for number in (0, 1):
        members = {}
        for key, clip in list(enumerate(clips))[number::2]:
            members[f"{key}.wav"] = (ROOT / "demo" / clip["audio"]).read_bytes()
            members[f"{key}.txt"] = clip["text"]
        put(folder / f"shards/speech-{number:03}.tar", tar(members))
    for day, photo in enumerate(sorted(data.glob("detection/images/*"))[:2], 1):
        put(folder / f"photos/date=2026-03-0{day}/a.jpg", photo.read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README.md", "docs/guide.md"])
def test_the_commands_run(name, tmp_path, data, http, monkeypatch):
    """Run all of the guide's commands, and the README's first block."""
    for folder in ("configs", "demo"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    add_the_recipes_corpora(tmp_path, data)
    http.answer = triage
    for variable, value in {"URL": http.url, "MODEL": "model", "API_KEY": "testing"}.items():
        monkeypatch.setenv(variable, value)
    lines = commands(ROOT / name)
    if name == "README.md":
        first = blocks(README, "sh")[0]
        lines = ["shardwork run configs/demo.yaml", *(line for line in lines if line in first)]
    for line in lines:
        before = set(tmp_path.glob("out/*"))
        result = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == (3 if "# exits 3" in line else 0), line + result.stderr
        if line.startswith("shardwork plan "):
            assert set(tmp_path.glob("out/*")) == before
    outputs = [path.parent for path in tmp_path.glob("out/*/_SUCCESS")]
    assert outputs
    assert all(Output(output).verify().rows for output in outputs)
    if name == "docs/guide.md":
        lines = list(map(json.loads, (tmp_path / "out/train.json").read_text().splitlines()))
        found = {line["audio_filepath"]: line["shard_id"] for line in lines}
        assert found == {"0.wav": 0, "2.wav": 0, "3.wav": 1}
        assert all(line["duration"] > 1 and line["text"] and line["pred_text"] for line in lines)
        boxes = pq.read_table(tmp_path / "out/boxes.parquet").to_pylist()
        assert {box["date"] for box in boxes} == {"2026-03-02"}

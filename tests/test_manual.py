"""The manual: its commands run, its links lead somewhere, and its reference is the code's own."""

import json
import re
import shlex
import shutil
import subprocess

import jsonschema
import pytest
import typer.main
import yaml

from docs import generate
from shardwork.jobs.cli import app
from shardwork.jobs.config.load import VARIABLE, build_job
from tests.support.harness import rows
from tests.support.loopback import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["README.md", "docs/planning.md", "docs/results.md", "docs/recipes.md"]
)
def test_the_commands_run(name, tmp_path):
    """Of the README, those of its first screen."""
    for folder in ("configs", "demo"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    lines = commands(ROOT / name)
    if name == "README.md":
        first = blocks(ROOT / name, "sh")[0]
        lines = ["shardwork run configs/demo.yaml", *(line for line in lines if line in first)]
    for line in lines:
        result = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == (3 if "# exits 3" in line else 0), line + result.stderr
    outputs = [path.parent for path in tmp_path.glob("out/*/_SUCCESS")]
    assert bool(outputs) == ("planning" not in name)
    assert all(map(rows, outputs))

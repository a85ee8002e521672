"""Lists the public surface, one promise a line. `python -m tests.golden.surface` adds new ones.

It looks only through public names, so it lists a release as well as today's code.
"""

import importlib
import inspect
import json
import re
import tempfile
from pathlib import Path
from typing import get_args, get_type_hints

import typer.main
import yaml
from typer.testing import CliRunner

import shardwork
from shardwork.connectors.errors import Cause
from shardwork.inference.serving.app import Server
from shardwork.jobs.cli import app

RECORDED = Path(__file__).with_name("surface.txt")
GOLDEN = Path(__file__).with_name("format1")

# The handlers that `render container` wrote import these, and users keep edited copies of them.
HANDLER_IMPORTS = (
    "shardwork.inference.serving.requests:Refusal",
    "shardwork.inference.serving.requests:reply",
    "shardwork.jobs.jobfile:read_job",
    "shardwork.jobs.serve:load_service",
    "shardwork.jobs.cli:main",
)
# Their keys are a corpus's own.
MAPPINGS = ("causes", "examples", "formats", "passed_over", "distributions", "left_out")


def python_names():
    for name in shardwork.__all__:
        yield f"python {name}"
    for place, parameter in enumerate(inspect.signature(shardwork.run).parameters.values()):
        position = "by keyword" if parameter.kind == parameter.KEYWORD_ONLY else f"at {place}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default}"
        yield f"python run {parameter.name} {position}{default}"
    for name, field in shardwork.Summary.model_fields.items():
        yield f"python Summary.{name} = {shardwork.Summary()[name]!r}"
        assert not field.is_required()
    for name, _ in inspect.getmembers(shardwork.Job, lambda one: isinstance(one, property)):
        if not name.startswith(("_", "model_")):
            yield f"python Job.{name}"
    for name in ("Stopped", "JobError", "TooManyFailures"):
        error = getattr(shardwork, name)("message")
        assert isinstance(error, shardwork.ShardworkError)
        assert isinstance(error.summary, shardwork.Summary)
        yield f"python {name} exits {error.exit_status}"
    for reference in HANDLER_IMPORTS:
        module, _, name = reference.partition(":")
        assert callable(getattr(importlib.import_module(module), name))
        yield f"python {reference}"


def choices(hint):
    if isinstance(hint, str):
        yield hint
    for inner in get_args(hint):
        yield from choices(inner)


def flags():
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        hints = get_type_hints(inspect.unwrap(command.callback)) if command.callback else {}
        for place, parameter in enumerate(command.params):
            is_option = parameter.param_type_name == "option"
            for flag in parameter.opts if is_option else [f"argument {place}"]:
                line = " ".join(f"command {name} {flag}".split())
                yield line
                if not parameter.required:
                    yield f"{line} = {parameter.default}"
                yield from (f"{line} takes {one}" for one in choices(hints.get(parameter.name)))
                variables = parameter.envvar or []
                for variable in [variables] if isinstance(variables, str) else variables:
                    yield f"{line} reads {variable}"


def settings():
    schema = shardwork.Job.model_json_schema()

    def walk(node, name):
        if "default" in node and not isinstance(node["default"], dict):
            yield f"setting {name} = {json.dumps(node['default'])}"
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        for value in node.get("enum", [node["const"]] if "const" in node else []):
            yield f"setting {name} takes {json.dumps(value)}"
        if "type" in node and name:
            yield f"setting {name} takes {node['type']}"
        for choice in node.get("anyOf", []) + node.get("oneOf", []):
            yield from walk(choice, name)
        if isinstance(node.get("additionalProperties"), dict):
            yield from walk(node["additionalProperties"], f"{name}.*")
        properties = node.get("properties", {})
        kind = f"[{properties['type']['const']}]" if name == "backend" and properties else ""
        for key, inner in properties.items():
            yield from walk(inner, f"{name}{kind}.{key}".lstrip("."))

    yield from walk(schema, "")
    yield from (f"cause {cause}" for cause in get_args(Cause))


def json_keys(folder):
    def keys(value, name):
        if isinstance(value, list):
            for inner in value:
                yield from keys(inner, name)
        elif isinstance(value, dict):
            for key, inner in value.items():
                yield f"{name}.{key}"
                if key not in MAPPINGS and not name.endswith("plan .failures"):
                    yield from keys(inner, f"{name}.{key}")

    records, clips = (str(GOLDEN / case / "files/out") for case in ("complete", "transcribe"))
    (folder / "in.jsonl").write_text('{"a": 1}\n')
    backend = {"type": "sagemaker-batch", "model": "m", "staging": "s3://bucket/staging"}
    job = {"task": "predict", "input": f"{folder}/in.jsonl", "output": f"{folder}/out"}
    (folder / "job.yaml").write_text(yaml.safe_dump(job | {"backend": backend}))
    photos = str(GOLDEN / "detect/files/out")
    truth = {
        "images": [{"id": 1, "file_name": "1.png"}],
        "categories": [{"id": 1, "name": "a"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1]}],
    }
    (folder / "truth.json").write_text(json.dumps(truth))
    scored = ["--reference", f"{folder}/truth.json"]
    for arguments in (
        ["plan", f"{folder}/job.yaml", "--price-per-request", "1"],
        ["status", records],
        ["failures", records],
        ["verify", clips],
        ["report", photos, "--to", f"{folder}/report.html", *scored],
        ["compare", photos, photos, *scored],
        ["compare", records, str(GOLDEN / "changed_files/files/out")],
        ["export", records, f"{folder}/rows.csv"],
    ):
        printed = CliRunner().invoke(app, [*arguments, "--json"]).stdout
        yield from keys(json.loads(printed), f"json {arguments[0]} ")


def routes():
    limits = shardwork.Job(task="transcribe", input="in", output="out").limits
    for route in Server(limits, {}).app.routes:
        yield from (f"route {method} {route.path}" for method in route.methods)


def metrics():
    folder = Path(importlib.import_module("shardwork.jobs").__path__[0])
    for source in folder.rglob("metrics.py"):
        yield from (
            f"metric {name}" for name in re.findall(r'"(shardwork_\w+)"', source.read_text())
        )


def surface(folder):
    return {*python_names(), *flags(), *settings(), *json_keys(folder), *routes(), *metrics()}


def recorded():
    return set(RECORDED.read_text().splitlines())


if __name__ == "__main__":
    from tests.support.loopback import confine

    with tempfile.TemporaryDirectory() as scratch:
        confine(Path(scratch))
        lines = surface(Path(scratch)) | recorded()
    RECORDED.write_text("".join(f"{line}\n" for line in sorted(lines)))

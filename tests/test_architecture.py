"""The rules of the layout that import-linter cannot check."""

import ast
import re
import tomllib
from collections import defaultdict

from shardwork.inference.backends.registry import BACKENDS
from shardwork.inference.tasks.registry import TASKS
from shardwork.jobs.deploy.ray_version import OLDEST_RAY
from tests.support.loopback import ROOT

PACKAGES = ("connectors", "inference", "jobs", "shardwork")
SOURCES = sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
ENGINE = [
    path
    for path in (ROOT / "jobs").rglob("*")
    if path.suffix in (".py", ".html", ".template") and path.parent != ROOT / "jobs/config"
]


def lines_matching(pattern):
    return [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path in ENGINE
        for line in path.read_text().splitlines()
        if re.search(pattern, line)
    ]


def classes():
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                yield str(path.relative_to(ROOT)), node


def test_jobs_has_few_modules_of_its_own():
    assert 3 < len(list((ROOT / "jobs").glob("*.py"))) <= 8


def test_the_engine_hardly_knows_a_tasks_name():
    quoted = "|".join(f"[\"']{name}[\"']" for name in TASKS)
    found = lines_matching(rf"{quoted}|(\.task|task_name|task\.name) *(==|!=|in )")
    # The `transcribe` and `detect` commands build a job of their task, and compare nothing.
    found = [line for line in found if not line.startswith("jobs/cli/run.py: _execute(")]
    assert 0 < len(found) <= 3, found


def test_the_engine_hardly_knows_a_backends_kind():
    # As plain words, these name other things too.
    quoted = "|".join(f"[\"']{name}[\"']" for name in BACKENDS.keys() - {"http", "python", "torch"})
    found = lines_matching(
        rf"backend\.type\W* *(==|!=|in )|job\.(endpoint|managed)\b|(==|!=|in) \(?({quoted})"
        r"|isinstance\(.*(Backend|Settings)\b"
    )
    found = [line for line in found if ".server " not in line]
    assert 0 < len(found) <= 5, found


def test_one_module_deletes_or_replaces_what_an_output_holds():
    found = {line.partition(":")[0] for line in lines_matching(r"stores\.(delete|move)\b")}
    # `export --overwrite` clears its own destination.
    assert found == {"jobs/output/deletion.py", "jobs/commands/export/target.py"}


def test_a_class_name_has_one_meaning():
    places = defaultdict(list)
    for path, node in classes():
        places[node.name.lstrip("_")].append(path)
    assert len(places) > 200
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_every_module_and_class_says_what_it_is():
    modules = [str(path) for path in SOURCES if not ast.get_docstring(ast.parse(path.read_text()))]
    assert (
        modules + [f"{path}: {n.name}" for path, n in classes() if not ast.get_docstring(n)] == []
    )


def dotted_names(tree):
    """What a piece of code imports, the attributes that it reads, and its dotted strings."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{node.module}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield node.lineno, ast.unparse(node)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"\w+(\.\w+)+", str(node.value)):
            yield node.lineno, str(node.value)


def test_the_source_uses_no_mock():
    assert [
        f"{path}:{line}"
        for path in SOURCES
        for line, name in dotted_names(ast.parse(path.read_text()))
        if "mock" in name.split(".")
    ] == []


def test_one_function_holds_all_of_rays_private_names():
    places = set()
    for path in SOURCES:
        tree = ast.parse(path.read_text())
        names = list(dotted_names(tree))
        if not any(name.split(".")[0] == "ray" for _, name in names):
            continue
        # In a module that uses Ray, any object's private attribute may be one of Ray's.
        private = r"^ray\.dashboard|(?<!^self)\._(?!_|replace$|asdict$)"
        lines = [line for line, name in names if re.search(private, name)]
        keywords = [node for node in ast.walk(tree) if isinstance(node, ast.keyword)]
        lines += [node.lineno for node in keywords if (node.arg or "").startswith("_")]
        for line in lines:
            top = next(node for node in tree.body if line <= node.end_lineno)
            places.add((str(path.relative_to(ROOT)), getattr(top, "name", line)))
    assert places == {("jobs/executors/ray/private_ray.py", "start_private_ray")}


def test_pip_and_submit_agree_on_the_oldest_ray():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"ray[data]>={OLDEST_RAY}" in project["dependencies"]


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT).parts for path in SOURCES} - {("shardwork",)}
    assert sorted(listed) == sorted(["shardwork", *(".".join(["shardwork", *f]) for f in folders)])

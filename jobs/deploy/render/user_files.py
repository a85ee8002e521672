"""Finds the user's own code and files that a served job needs, and the packages that it imports."""

import ast
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from shardwork.jobs.config.job import Job
from shardwork.jobs.deploy.packaging import included, named_modules

_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("purelib", "platlib", "stdlib")]


def files(job: Job) -> dict[Path, Path]:
    """Where each goes, and where it is. The modules that the job names must have been imported."""
    modules = {name: Path(file) for name, file in _module_files() if file.endswith(".py")}
    modules = {
        n: file for n, file in modules.items() if not any(map(file.is_relative_to, _INSTALLED))
    }
    places = {name: Path(*file.parts[-_depth(name, file) :]) for name, file in modules.items()}
    roots = {name: file.parents[_depth(name, file) - 1] for name, file in modules.items()}
    # Those that were found from here, or from wherever the named ones were.
    homes = {Path.cwd(), *(roots[name] for name in named_modules(job) & roots.keys())}
    found = {places[name]: modules[name] for name in modules if roots[name] in homes}
    found = found if named_modules(job) else {}
    for name in job.container.include:
        path = included("container.include", name)
        found[path] = Path.cwd() / path
    return found


def packages(job: Job, sources: Iterable[Path]) -> set[str]:
    """The installed distributions that the job names, or that these files import."""
    modules = named_modules(job)
    for source in (source for source in sources if source.suffix == ".py"):
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.add(node.module)
    owners = metadata.packages_distributions() if modules else {}
    # A namespace such as `google` has many owners, and which is meant cannot be told.
    found = (set(owners.get(module.partition(".")[0], ())) for module in modules)
    return {names.pop().lower() for names in found if len(names) == 1} - {"shardwork"}


def paths_left_out(value: Any, copied: Iterable[Path]) -> Iterator[str]:
    """The options that name something on this machine which the container will not have there."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from paths_left_out(inner, copied)
    elif isinstance(value, str) and not any(map(Path(value).is_relative_to, copied)):
        yield from filter(os.path.exists, [value])


def _module_files() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if (
            isinstance(file, str)
            and os.path.isabs(file)
            and not name.startswith(("shardwork", "__"))
        ):
            yield name, file


def _depth(name: str, file: Path) -> int:
    return min(name.count(".") + 1 + (file.stem == "__init__"), len(file.parents))

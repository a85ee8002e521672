"""The search for the user's code and files that a served job needs, and their packages."""

import ast
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from shardwork.jobs.config.job import Job
from shardwork.jobs.deploy.packaging import included_path, named_modules

_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("purelib", "platlib", "stdlib")]


def files(job: Job) -> dict[Path, Path]:
    """Map the path of each user file in the container to its path here.

    The modules that the job names must have been imported.
    """
    found = _imported_files(named_modules(job))
    for name in job.container.include:
        path = included_path("container.include", name)
        found[path] = Path.cwd() / path
    return found


def packages(job: Job, sources: Iterable[Path]) -> set[str]:
    """Return the installed distributions that the job names, or that these files import."""
    modules = named_modules(job)
    for source in sources:
        if source.suffix != ".py":
            continue
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.add(node.module)
    owners = metadata.packages_distributions() if modules else {}
    # A namespace such as `google` has many owners, so it is ambiguous and is skipped.
    found = (set(owners.get(module.partition(".")[0], ())) for module in modules)
    return {names.pop().lower() for names in found if len(names) == 1} - {"shardwork"}


def paths_left_out(value: Any, copied: Iterable[Path]) -> Iterator[str]:
    """Yield the options that name a file here which the container will not have."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from paths_left_out(inner, copied)
    elif isinstance(value, str):
        is_copied = any(Path(value).is_relative_to(path) for path in copied)
        if not is_copied and os.path.exists(value):
            yield value


def _imported_files(named: set[str]) -> dict[Path, Path]:
    """Find the modules that were imported from the current folder, or from beside a named one."""
    if not named:
        return {}
    modules = dict(_user_modules())
    roots = {name: _import_root(name, file) for name, file in modules.items()}
    user_roots = {Path.cwd(), *(roots[name] for name in named & roots.keys())}
    return {
        file.relative_to(roots[name]): file
        for name, file in modules.items()
        if roots[name] in user_roots
    }


def _user_modules() -> Iterator[tuple[str, Path]]:
    """Yield the name and file of each imported module that is not an installed one."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.startswith(("shardwork", "__")):
            continue
        is_source = os.path.isabs(file) and file.endswith(".py")
        if is_source and not any(Path(file).is_relative_to(folder) for folder in _INSTALLED):
            yield name, Path(file)


def _import_root(name: str, file: Path) -> Path:
    """Return the entry of `sys.path` from which a module was imported."""
    depth = name.count(".")
    if file.stem == "__init__":
        depth += 1
    return file.parents[min(depth, len(file.parents) - 1)]

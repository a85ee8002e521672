"""The packaging of Shardwork and the user's code into a folder for another machine."""

import importlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import shardwork
from shardwork.connectors.errors import SetupError
from shardwork.inference.user_code import module_of
from shardwork.jobs.config.job import Job, build_backend, build_steps

NOT_CODE = shutil.ignore_patterns("__pycache__", ".*")


def copy_shardwork(target: Path) -> None:
    """Copy the running Shardwork package to `target`."""
    shutil.copytree(Path(shardwork.__file__).parent, target, ignore=NOT_CODE)
    # In a checkout these are beside the package, and not in it.
    for name in ("connectors", "inference", "jobs"):
        folder = Path(importlib.import_module(f"shardwork.{name}").__path__[0])
        shutil.copytree(folder, target / name, ignore=NOT_CODE, dirs_exist_ok=True)


def copy(source: Path, target: Path) -> None:
    """Copy a file, or a folder without its caches and hidden files."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=NOT_CODE, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def named_modules(job: Job) -> set[str]:
    """Return the user's modules that the job names."""
    steps = {module_of(step.reference) for step, _ in build_steps(job) if step.reference}
    return steps.union(build_backend(job).profile.modules)


def included_path(setting: str, name: str) -> Path:
    """Validate a path that the user named, and return it relative to the current folder."""
    path = Path(os.path.abspath(name))
    if not (path.exists() and path.is_relative_to(Path.cwd()) and path != Path.cwd()):
        raise SetupError(f"{setting}: {name} is not a file or folder below this one.")
    return path.relative_to(Path.cwd())


def python_files(job: Job) -> Iterator[Path]:
    """Yield every file that the job's modules could import from here, without importing any."""
    top_level = {module.partition(".")[0] for module in named_modules(job)}
    if not any(Path(name).is_dir() or Path(f"{name}.py").is_file() for name in top_level):
        return
    for folder, subfolders, names in os.walk("."):
        code = [Path(folder, name) for name in names if name.endswith(".py")]
        parts = Path(folder).parts
        # A nested folder with no code is data, and may be huge.
        is_data = not code and len(parts) >= 2 and parts[0] not in top_level
        if is_data or "pyvenv.cfg" in names:
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if name.isidentifier() and name != "shardwork"]
        yield from code

"""Copies Shardwork and the user's code into a folder that another machine runs a job from."""

import importlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import shardwork
from shardwork.connectors.errors import SetupError
from shardwork.inference.cleaning import STEPS
from shardwork.inference.user_code import module_of
from shardwork.jobs.config.job import Job, build_backend

NOT_CODE = shutil.ignore_patterns("__pycache__", ".*")


def copy_shardwork(target: Path) -> None:
    shutil.copytree(Path(shardwork.__file__).parent, target, ignore=NOT_CODE)
    # In a checkout these lie beside the package, and not in it.
    for name in ("connectors", "inference", "jobs"):
        folder = Path(importlib.import_module(f"shardwork.{name}").__path__[0])
        shutil.copytree(folder, target / name, ignore=NOT_CODE, dirs_exist_ok=True)


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=NOT_CODE, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def named_modules(job: Job) -> set[str]:
    """The user's modules that the job names."""
    steps = {module_of(step) for step in job.clean if step not in STEPS}
    return steps.union(build_backend(job).profile.modules)


def included(setting: str, name: str) -> Path:
    """A file or folder that the user named, relative to the current one."""
    path = Path(os.path.abspath(name))
    if not (path.exists() and path.is_relative_to(Path.cwd()) and path != Path.cwd()):
        raise SetupError(f"{setting}: {name} is no file or folder below this one.")
    return path.relative_to(Path.cwd())


def python_files(job: Job) -> Iterator[Path]:
    """All that the job's own modules could import from here. None of it is imported to find out."""
    tops = {module.partition(".")[0] for module in named_modules(job)}
    if not any(Path(top).is_dir() or Path(f"{top}.py").is_file() for top in tops):
        return
    for folder, below, names in os.walk("."):
        code = [Path(folder, name) for name in names if name.endswith(".py")]
        # A folder with no code is data, and may be huge.
        if "pyvenv.cfg" in names or not (
            code or len(Path(folder).parts) < 2 or Path(folder).parts[0] in tops
        ):
            below.clear()
            continue
        below[:] = [name for name in below if name.isidentifier() and name != "shardwork"]
        yield from code

"""A folder from which a job's model is served with no Ray: ours, or for SageMaker's own image."""

import importlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata, resources
from pathlib import Path
from string import Template
from typing import Any

import yaml

import shardwork
from shardwork.connectors import secrets
from shardwork.connectors.errors import SetupError
from shardwork.inference.cleaning import STEPS, Cleaner
from shardwork.jobs.serve import local_backend
from shardwork.jobs.spec import Job

_NEEDED = (
    *("av", "filetype", "jmespath", "numpy", "pillow", "pillow-heif", "pyarrow", "pydantic"),
    *("pyyaml", "soundfile", "soxr", "urllib3"),
)
_FOR_OUR_SERVER = ("rich", "starlette", "typer", "uvicorn")
_FOR_TORCH = (
    "filelock",
    "huggingface-hub",
    "safetensors",
    "silero-vad",
    "tokenizers",
    "transformers",
)
_NOT_CODE = shutil.ignore_patterns("__pycache__", ".*")
_OTHER_FRAMEWORKS = (".h5", ".msgpack", ".nemo", ".onnx", ".ot", ".lock", ".tmp")


def render(job: Job, destination: Path) -> str:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise SetupError(f"{destination} is not an empty folder. Delete it, or choose another.")
    ours = job.container.server == "shardwork"
    commit = local_backend(job).check(None).commit
    Cleaner(job.clean, os.getcwd())
    settings, variables = _settings(job)
    destination.parent.mkdir(parents=True, exist_ok=True)
    # Built beside its place, so that a failure leaves nothing half made.
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".") as scratch:
        root = Path(scratch, "root")
        code = root if ours else root / "code"
        _copy_shardwork(code / "shardwork")
        _copy_modules(job, code)
        if job.backend.type == "torch":
            _copy_model(job, commit, root / "model")
        (code / "job.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        (code / "requirements.txt").write_text("".join(f"{one}\n" for one in _requirements(job)))
        if ours:
            python = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
            _from_template("Dockerfile", root, base_image=job.container.base_image or python)
            _from_template("serve", root).chmod(0o755)
        else:
            _from_template("inference.py", code)
        root.replace(destination)
    step = (
        f"docker build -t model {destination}"
        if ours
        else f"tar -czf model.tar.gz -C {destination} ."
    )
    needs = f"\nIts secrets are left out. Set {', '.join(variables)} where it runs." * bool(
        variables
    )
    return f"Wrote {destination}. Next: {step}{needs}"


def _settings(job: Job) -> tuple[dict[str, Any], list[str]]:
    """The job as the container reads it, and the variables that stand in for its secrets."""
    variables = []

    def portable(value: Any, hidden: Any, name: str) -> Any:
        if isinstance(value, dict):
            inner = hidden if isinstance(hidden, dict) else dict.fromkeys(value, hidden)
            return {key: portable(value[key], inner[key], f"{name}_{key}") for key in value}
        if isinstance(value, list):
            each = hidden if isinstance(hidden, list) else [hidden] * len(value)
            return [portable(value[n], each[n], f"{name}_{n}") for n in range(len(value))]
        if value != hidden:
            variable = "SHARDWORK" + name.removeprefix("_backend_options")
            variables.append(re.sub(r"\W", "_", variable, flags=re.ASCII).upper())
            return f"${{{variables[-1]}}}"
        return re.sub(r"\$(?=\{\w+\})", "$$", value) if isinstance(value, str) else value

    wanted = {"task", "backend", "clean", "limits"}
    settings = job.model_dump(mode="json", include=wanted, exclude_defaults=True)
    backend = settings["backend"] = {"type": job.backend.type, **settings.get("backend", {})}
    if job.backend.type == "torch":
        backend |= {"model": "./model", "revision": None}
    if job.input.media:
        settings["input"] = {"media": job.input.media}
    return portable(settings, secrets.redact(settings), ""), variables


def _requirements(job: Job) -> Iterator[str]:
    """At the versions installed here, with which the model has been tried."""
    ours = job.container.server == "shardwork"
    names = [*_NEEDED, *(_FOR_OUR_SERVER if ours else ())]
    if job.backend.type == "torch":
        # SageMaker's image has its own torch, built for its CUDA.
        names += [*_FOR_TORCH, *(["torch"] if ours else [])]
    for name in sorted(names):
        try:
            yield f"{name}=={metadata.version(name).partition('+')[0]}"
        except metadata.PackageNotFoundError:
            yield name
    yield 'backports.zstd; python_version < "3.14"'
    yield from job.container.requirements


def _copy_shardwork(target: Path) -> None:
    shutil.copytree(Path(shardwork.__file__).parent, target, ignore=_NOT_CODE)
    # In a checkout these lie beside the package, and not in it.
    for name in ("connectors", "inference", "jobs"):
        folder = Path(importlib.import_module(f"shardwork.{name}").__path__[0])
        shutil.copytree(folder, target / name, ignore=_NOT_CODE, dirs_exist_ok=True)


def _copy_modules(job: Job, target: Path) -> None:
    """The user's modules that the job names, those that they have imported, and `include`."""
    named = [step for step in job.clean if step not in STEPS]
    named += [job.backend.class_] if job.backend.type == "python" else []
    files = set()
    for name, module in list(sys.modules.items()) if named else ():
        # A module is the user's if its name is its path from here, which a library's never is.
        stem = Path(*name.split("."))
        for file in (Path(f"{stem}.py"), stem / "__init__.py"):
            if file.is_file() and file.samefile(getattr(module, "__file__", None) or os.devnull):
                files.add(file)
    for name in job.container.include:
        path = Path(os.path.abspath(name))
        if not (path.exists() and path.is_relative_to(Path.cwd()) and path != Path.cwd()):
            raise SetupError(f"container.include: {name} is no file or folder below this one.")
        files.add(path.relative_to(Path.cwd()))
    ours = ["model", "job.yaml", "requirements.txt", "Dockerfile", "serve"]
    ours += ["inference", "inference.py"] if job.container.server == "sagemaker" else []
    for file in sorted(file for file in files if file.parts[0] != "shardwork"):
        if file.parts[0] in ours[job.backend.type != "torch" :]:
            raise SetupError(f"{file} has a name that the container needs itself. Rename it.")
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        if file.is_dir():
            shutil.copytree(file, target / file, ignore=_NOT_CODE, dirs_exist_ok=True)
        else:
            shutil.copy(file, target / file)


def _copy_model(job: Job, commit: str | None, target: Path) -> None:
    from shardwork.inference.torch_backend import TorchBackend

    backend = local_backend(job)
    assert isinstance(backend, TorchBackend)
    files = [file for file in backend.files(commit).folder().iterdir() if file.is_file()]
    safe = any(file.suffix == ".safetensors" for file in files)
    unwanted = (*_OTHER_FRAMEWORKS, *([".bin"] if safe else []))
    target.mkdir(parents=True)
    for file in files:
        if file.suffix not in unwanted and not file.name.startswith("."):
            shutil.copyfile(file, target / file.name)


def _from_template(name: str, folder: Path, **values: str) -> Path:
    text = resources.files("shardwork.jobs.rendering").joinpath(f"{name}.template").read_text()
    (folder / name).write_text(Template(text).safe_substitute(values))
    return folder / name

"""The `container` target: a Docker build folder, or a model folder for SageMaker's own image."""

import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata, resources
from pathlib import Path
from string import Template
from typing import Any

import yaml

from shardwork.connectors.errors import SetupError
from shardwork.inference.backends.local import LocalBackend
from shardwork.jobs.config.input import ROW_SETTINGS
from shardwork.jobs.config.job import Job, build_backend, build_steps, with_absolute_paths
from shardwork.jobs.config.load import with_setting
from shardwork.jobs.deploy import packaging
from shardwork.jobs.deploy.job_export import secrets_as_variables, variables_in
from shardwork.jobs.deploy.render import user_files
from shardwork.jobs.deploy.serve import local_backend

_BASE_PACKAGES = (
    *("av", "filetype", "jmespath", "msgspec", "numpy", "pillow", "pillow-heif", "pyarrow"),
    *("pydantic", "pyyaml", "soundfile", "soxr", "urllib3"),
)
_SERVE_PACKAGES = ("rich", "starlette", "typer", "uvicorn")
# SageMaker refuses the OCI manifests that a plain `docker build` may write.
_BUILD = "docker buildx build --platform linux/amd64 --provenance=false --output type=docker"
_DRIVER_NOTE = (
    "On a GPU, a torch for CUDA 13 needs NVIDIA driver 580. Give a SageMaker endpoint "
    "InferenceAmiVersion=al2023-ami-sagemaker-inference-gpu-4-1."
)


def render(job: Job, destination: Path) -> str:
    """Write the folder, and return the text to print."""
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise SetupError(f"{destination} is not an empty folder. Delete it, or choose another.")
    uses_serve = job.container.server == "shardwork"
    backend = local_backend(job)
    pin = backend.check(None).pin
    # This imports the user's steps, so that their files are found.
    build_steps(with_absolute_paths(job)).check()
    model_files, places = _model_files(backend, pin)
    step_files, job = _step_models(job)
    model_files |= step_files
    settings = _settings(job, places)
    sources = user_files.files(job)
    requirements = list(_requirements(job, user_files.packages(job, sources.values())))
    destination.parent.mkdir(parents=True, exist_ok=True)
    # Built beside the destination, so that a failure leaves no partial folder.
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".") as scratch:
        root = Path(scratch, "root")
        code = root if uses_serve else root / "code"
        packaging.copy_shardwork(code / "shardwork")
        _copy_user_files(job, sources, code, has_model=bool(model_files))
        for file, source in model_files.items():
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, root / file)
        (code / "job.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        (code / "requirements.txt").write_text("".join(f"{one}\n" for one in requirements))
        if uses_serve:
            python = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
            _from_template("Dockerfile", root, base_image=job.container.base_image or python)
            _from_template("serve", root).chmod(0o755)
        else:
            _from_template("inference.py", code)
        root.replace(destination)
    lines = [f"Wrote {destination}."]
    if variables := variables_in(settings):
        lines.append(f"Set {', '.join(variables)} where it runs: no value is in the folder.")
    for path in user_files.paths_left_out(getattr(job.backend, "options", None), sources):
        lines.append(f"Warning: {path} is not copied. Add its relative path to container.include.")
    if uses_serve:
        if any(line.startswith("torch==") for line in requirements):
            lines.append(_DRIVER_NOTE)
        lines.append(f"Next: {_BUILD} -t IMAGE {shlex.quote(str(destination))}")
    else:
        lines.append(f"Next: tar -czf model.tar.gz -C {shlex.quote(str(destination))} .")
    return "\n".join(lines)


def _model_files(
    backend: LocalBackend[Any], pin: str | None
) -> tuple[dict[Path, Path], dict[str, str | None]]:
    """Map each model file in the container to its path here, with the settings that name them."""
    if of_model := backend.model_files(pin):
        copies = {Path("model", name): file for name, file in of_model.items()}
        return copies, {"model": "./model", "revision": None}
    copies = {}
    places: dict[str, str | None] = {}
    for setting, files in zip(backend.settings.paths(), backend.files(), strict=True):
        source = files.path()
        # A class may go by the name or the extension.
        target = Path("model", setting.rpartition(".")[2], source.name)
        copies |= {target / name: source / name for name in files.names}
        places[setting] = f"./{target}"
    return copies, places


def _step_models(job: Job) -> tuple[dict[Path, Path], Job]:
    """As `_model_files` for the steps' models, with the job that names the copies."""
    copies: dict[Path, Path] = {}
    steps = []
    for step, context in build_steps(with_absolute_paths(job).model_copy(update={"clean": []})):
        if folder := step.model_folder(context):
            target = Path("model", context.name)
            copies |= {target / file.name: file for file in folder.iterdir() if file.is_file()}
            step = step.with_model(f"./{target}")
        steps.append(step)
    return copies, job.model_copy(update={"steps": steps})


def _settings(job: Job, places: dict[str, str | None]) -> dict[str, Any]:
    """Return the job as the container reads it, with variables in place of its secrets."""
    wanted = {"task", "backend", "clean", "steps", "drop", "limits"}
    settings = job.model_dump(mode="json", include=wanted, exclude_defaults=True)
    settings["backend"] = {"type": job.backend.type, **settings.get("backend", {})}
    for name, value in places.items():
        settings = with_setting(settings, f"backend.{name}", value)
    served = {"gpus_per_worker", "cpus_per_worker"}
    if sizes := job.resources.model_dump(include=served, exclude_none=True):
        settings["resources"] = sizes
    read = set(ROW_SETTINGS) - (set() if job.steps or job.drop else {"keep"})
    if fields := job.input.model_dump(include=read, exclude_defaults=True):
        settings["input"] = fields
    return secrets_as_variables(settings)


def _requirements(job: Job, imported: set[str]) -> Iterator[str]:
    """Yield the lines of requirements.txt, pinned to the versions that are installed here."""
    names = {*_BASE_PACKAGES, *imported, *build_backend(job).profile.packages}
    names.update(package for step in job.steps for package in step.packages)
    if job.container.server == "shardwork":
        names.update(_SERVE_PACKAGES)
    else:
        # SageMaker's image has its own torch, built for its CUDA.
        names -= {"torch", "torchaudio", "torchvision"}
    # The user's own line for a package replaces the pinned one.
    names -= {re.split(r"[^\w.-]", line)[0].lower() for line in job.container.requirements}
    for name in sorted(names):
        try:
            yield f"{name}=={metadata.version(name).partition('+')[0]}"
        except metadata.PackageNotFoundError:
            yield name
    yield 'backports.zstd; python_version < "3.14"'
    yield from job.container.requirements


def _copy_user_files(job: Job, files: dict[Path, Path], target: Path, *, has_model: bool) -> None:
    reserved = ["job.yaml", "requirements.txt", "Dockerfile", "serve"]
    if job.container.server == "sagemaker":
        reserved += ["inference", "inference.py"]
    if has_model:
        reserved.append("model")
    for file, source in files.items():
        if file.parts[0] in reserved:
            raise SetupError(f"{file} has a name that the container needs itself. Rename it.")
        packaging.copy(source, target / file)


def _from_template(name: str, folder: Path, **values: str) -> Path:
    text = resources.files("shardwork.jobs.deploy.render").joinpath(f"{name}.template").read_text()
    (folder / name).write_text(Template(text).safe_substitute(values))
    return folder / name

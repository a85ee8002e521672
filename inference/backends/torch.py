"""The `torch` backend: a transformers model that the task knows how to load."""

from __future__ import annotations

import importlib.util
import json
import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, needs_extra
from shardwork.inference.backends.base import BackendCheck, BackendContext, BackendSettings, Profile
from shardwork.inference.backends.local import LocalBackend
from shardwork.inference.models.devices import keep_freed_memory
from shardwork.inference.models.folder import OTHER_FRAMEWORKS, model_folder
from shardwork.inference.models.settings import ModelSettings
from shardwork.inference.models.source import ModelSource
from shardwork.inference.pinned_files import PinnedFiles
from shardwork.inference.rows import Model, Preprocessor
from shardwork.inference.tasks.registry import all_tasks
from shardwork.inference.unit_size import UnitSize

if TYPE_CHECKING:
    from shardwork.inference.models.files import ModelFiles
    from shardwork.inference.tasks.base import Task, TorchSupport

# About what DETR or a base-sized wav2vec2 holds in a worker.
_USUAL_MEMORY = 2 << 30
_PACKAGES = (
    "filelock",
    "huggingface-hub",
    "safetensors",
    "silero-vad",
    "tokenizers",
    "torch",
    "transformers",
)


class TorchSettings(ModelSettings, BackendSettings):
    """A local model in the transformers layout."""

    type: Literal["torch"] = "torch"

    def build(self, context: BackendContext) -> TorchBackend:
        return TorchBackend(self, context)

    def with_defaults(self, task: Task) -> Self:
        if not task.torch or "model" in self.model_fields_set:
            return self
        settings = self.model_copy(update={"model": task.torch.default_model})
        # The model still counts as unset, so a later run keeps to the stored one.
        settings.model_fields_set.discard("model")
        return settings

    def check_task(self, task: Task, media_field: str | None) -> None:
        if not task.torch:
            raise ValueError(
                f"task: {task.name} needs a backend, such as "
                "{type: python, class: my_model:Name}. backend.type: torch has no model for it"
            )
        for other in all_tasks():
            if not other.torch:
                continue
            for name in other.torch.settings:
                is_set = getattr(self, name) != TorchSettings.model_fields[name].default
                if is_set and name not in task.torch.settings:
                    raise ValueError(f"backend.{name} is only for task: {other.name}")

    def paths(self) -> dict[str, str]:
        model = self.model
        is_path = "://" in model or model.startswith(("/", ".", "~")) or os.path.isdir(model)
        return {"model": model} if is_path else {}


class TorchBackend(LocalBackend[TorchSettings]):
    """Checks a model's files on the driver, and loads them in a worker."""

    @property
    def profile(self) -> Profile:
        # A model is far slower than decoding, and each decoding process takes seconds to start.
        return Profile(
            may_use_gpu=True, expects_gpu=True, workers_per_preprocessor=4, packages=_PACKAGES
        )

    def files(self) -> list[PinnedFiles]:
        return [model_folder(one.stores, one.location, one.pinned) for one in super().files()]

    def require_packages(self) -> None:
        _require_torch()

    def check(self, pin: str | None) -> BackendCheck:
        files = self._source(pin).files()
        pin = files.pin()
        memory = self._support.loader().check(self.settings, files, self._config(files))
        return BackendCheck(pin=pin, memory=memory or _USUAL_MEMORY)

    def unit_size(self, workers: int, gpu: bool) -> UnitSize:
        if self.settings.tile:
            return UnitSize(1, 4 if gpu else 1, 64 << 20, workers)
        return super().unit_size(workers, gpu)

    def preprocessor(self, pin: str | None) -> Preprocessor:
        return self._support.preprocessor(self._source(pin), self.context.limits)

    def load(self, pin: str | None, threads: int, gpu: bool) -> Model:
        source = self._source(pin)
        import torch

        torch.set_num_threads(threads)
        device = torch.device("cuda:0" if gpu else "cpu")
        if gpu and not torch.cuda.is_available():
            raise SetupError(
                "Ray gave this worker a GPU, but its torch cannot use CUDA. Install a CUDA build, "
                "or set resources.gpus_per_worker to 0."
            )
        automatic = "float16" if gpu else "float32"
        dtype = getattr(torch, self.settings.dtype.replace("auto", automatic))
        files = source.files()
        loader = self._support.loader()
        model = loader.load(self.settings, files, self._config(files), device, dtype)
        files.check_unchanged()
        keep_freed_memory()
        return model

    def model_files(self, pin: str | None) -> list[Path]:
        folder = self._source(pin).files().folder()
        files = [file for file in folder.iterdir() if file.is_file()]
        unwanted = {*OTHER_FRAMEWORKS, ".lock", ".tmp"}
        if any(file.suffix == ".safetensors" for file in files):
            unwanted.add(".bin")
        return [file for file in files if file.suffix not in unwanted and file.name[0] != "."]

    @property
    def _support(self) -> TorchSupport:
        assert self.context.task.torch
        return self.context.task.torch

    def _source(self, pin: str | None) -> ModelSource:
        self.require_packages()
        return ModelSource(
            self.settings, self.context.stores, pin, self.settings.pin_of("backend.model")
        )

    def _config(self, files: ModelFiles) -> dict[str, Any]:
        name = uris.display(self.settings.model)
        if not (path := files.file("config.json")):
            raise SetupError(f"backend.model: there is no config.json in {name}.")
        try:
            config = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise SetupError(f"backend.model: the config.json in {name}: {error}") from error
        if "auto_map" in config and not self.settings.trust_remote_code:
            from transformers import CONFIG_MAPPING

            if config.get("model_type") not in CONFIG_MAPPING:
                raise SetupError(
                    f"backend.model: {name} needs its own Python code. If you trust it, set "
                    "backend.trust_remote_code to true."
                )
        return config


@cache
def _require_torch() -> None:
    """Look for the packages without importing them, which would take the driver seconds."""
    with needs_extra("torch", "backend.type: torch"):
        for package in ("torch", "transformers", "silero_vad", "filelock", "huggingface_hub"):
            if not importlib.util.find_spec(package):
                raise ModuleNotFoundError(name=package)

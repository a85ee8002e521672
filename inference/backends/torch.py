"""The `torch` backend: a transformers model that the task knows how to load."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError, StoreError, needs_extra
from shardwork.inference.backends.base import (
    UNRECORDED,
    BackendCheck,
    BackendContext,
    BackendSettings,
    Profile,
)
from shardwork.inference.backends.local import LocalBackend
from shardwork.inference.models.checkpoint import ADAPTER_CONFIG, WEIGHT_FILES, read_json
from shardwork.inference.models.cpu import Precision, this_cpu
from shardwork.inference.models.devices import keep_freed_memory, open_gpu, why_torch_has_no_gpu
from shardwork.inference.models.folder import OTHER_FRAMEWORKS, is_in_module, model_folder
from shardwork.inference.models.other_formats import other_format
from shardwork.inference.models.settings import ModelSettings
from shardwork.inference.models.source import BASE_SETTING, ModelSource, is_path
from shardwork.inference.pinned_files import PinnedFiles
from shardwork.inference.rows import Model, Preprocessor
from shardwork.inference.tasks.registry import all_tasks, task_names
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
_NAMES_TO_LIST = 100

_log = logging.getLogger(__name__)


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
            example = "openai, url: ..., model: ..." if task.api else "python, class: my_model:Name"
            raise ValueError(
                f"task: {task.name} needs a backend, such as {{type: {example}}}. backend.type: "
                "torch has no model for it"
            )
        for other in all_tasks():
            if not other.torch:
                continue
            for name in other.torch.settings:
                is_set = getattr(self, name) != TorchSettings.model_fields[name].default
                if is_set and name not in task.torch.settings:
                    with_text = ", with input.text" if other.name == task.name else ""
                    tasks = task_names(lambda one: one.torch and name in one.torch.settings)  # noqa: B023
                    raise ValueError(f"backend.{name} is only for task: {tasks}{with_text}")
        if self.channel_names and self.channels != "split":
            raise ValueError("backend.channel_names needs backend.channels: split")

    @property
    def names_speakers(self) -> bool:
        return bool(self.channel_names)

    def with_word_times(self) -> Self:
        return self.model_copy(update={"timestamps": "words"})

    def paths(self) -> dict[str, str]:
        return {"model": self.model} if is_path(self.model) else {}

    @property
    def kept_precision(self) -> str | None:
        return self._precision


class TorchBackend(LocalBackend[TorchSettings]):
    """Checks a model's files on the driver, and loads them in a worker."""

    @property
    def profile(self) -> Profile:
        # A model is far slower than decoding, and each decoding process takes seconds to start.
        return Profile(
            may_use_gpu=True,
            expects_gpu=True,
            max_gpus=1,
            workers_per_preprocessor=4,
            has_plain_items=self.context.task.media.is_timed and self.settings.channels == "mix",
            packages=_PACKAGES,
        )

    def files(self) -> list[PinnedFiles]:
        files = [model_folder(one.stores, one.location, one.pinned) for one in super().files()]
        with self._naming_other_formats():
            if files and (base := self._source(None).base_folder()):
                pinned = self.settings.pin_of(BASE_SETTING)
                files.append(model_folder(self.context.stores, base, pinned, BASE_SETTING))
        return files

    def require_packages(self) -> None:
        _require_torch()

    def check(self, pin: str | None) -> BackendCheck:
        with self._naming_other_formats():
            files = self._source(pin).files()
            pin = files.pin()
            config = self._config(files)
        precision = self._precision(files, config, gpu=False)
        memory = self._support.loader().check(self.settings, files, config, precision)
        return BackendCheck(pin=pin, memory=memory or _USUAL_MEMORY)

    def precision(self, pin: str | None, gpu: bool) -> str:
        files = self._source(pin).files()
        return self._precision(files, self._config(files), gpu=gpu)

    def why_no_gpu(self) -> str | None:
        return why_torch_has_no_gpu()

    def unit_size(self, workers: int, gpu: bool) -> UnitSize:
        if self.settings.tile:
            return UnitSize(1, 4 if gpu else 1, 64 << 20, workers)
        size = super().unit_size(workers, gpu)
        # Rows whose decoded size bounds a unit are measured first.
        return replace(size, row_limit=size.max_rows) if size.max_decoded_bytes else size

    def preprocessor(self, pin: str | None) -> Preprocessor:
        return self._support.preprocessor(self._source(pin), self.context.limits)

    def load(self, pin: str | None, threads: int, gpu: bool) -> Model:
        source = self._source(pin)
        import torch

        from shardwork.inference.models.arithmetic import Arithmetic

        torch.set_num_threads(threads)
        if gpu and not torch.cuda.is_available():
            reason = self.why_no_gpu() or "its torch cannot use CUDA"
            if self.context.requires_gpu:
                raise SetupError(
                    f"Ray gave this worker a GPU, but {reason}. Install a CUDA build that fits the "
                    "driver, or set resources.gpus_per_worker to 0."
                )
            _log.warning(
                "Warning: a worker runs on one CPU, since %s. To use all cores, set "
                "resources.gpus_per_worker to 0.",
                reason,
            )
            gpu = False
        if gpu:
            open_gpu()
        files = source.files()
        config = self._config(files)
        device = torch.device("cuda:0" if gpu else "cpu")
        arithmetic = Arithmetic(device, self._precision(files, config, gpu=gpu))
        model = self._support.loader().load(self.settings, files, config, arithmetic)
        files.check_unchanged()
        keep_freed_memory()
        return model

    def model_files(self, pin: str | None) -> dict[str, Path]:
        folder = self._source(pin).files().folder()
        paths = (*folder.glob("*"), *folder.glob("*/*"))
        files = {str(path.relative_to(folder)): path for path in paths if path.is_file()}
        unwanted = {*OTHER_FRAMEWORKS, ".lock", ".tmp"}
        if any(name.endswith(".safetensors") and "/" not in name for name in files):
            unwanted.add(".bin")
        return {
            name: path
            for name, path in files.items()
            if is_in_module(name) or not ("/" in name or path.suffix in unwanted or name[0] == ".")
        }

    @property
    def _support(self) -> TorchSupport:
        assert self.context.task.torch
        return self.context.task.torch

    def _source(self, pin: str | None) -> ModelSource:
        self.require_packages()
        settings = self.settings
        pins = settings.pin_of("backend.model"), settings.pin_of(BASE_SETTING)
        is_old = settings.kept_precision == UNRECORDED
        return ModelSource(settings, self.context.stores, pin, *pins, was_unadapted=is_old)

    def _precision(self, files: ModelFiles, config: dict[str, Any], *, gpu: bool) -> Precision:
        settings, kept = self.settings, self.settings.kept_precision
        if settings.dtype != "auto":
            return settings.dtype
        if kept and kept != UNRECORDED:
            return cast(Precision, kept)
        if gpu:
            return "float16" if settings.mode == "fast" else self._support.exact_on_gpu
        if kept or settings.mode != "fast":
            return "float32"
        return self._support.loader().fast_precision(settings, files, config, this_cpu())

    @contextmanager
    def _naming_other_formats(self) -> Iterator[None]:
        """Where a model cannot be read since it has another format, say so."""
        model = self.settings.model
        try:
            yield
        except (SetupError, FatalError):
            names = [uris.name(model)]
            if is_path(model):
                with suppress(StoreError):
                    listed = self.context.stores.with_attempts(1).list(uris.absolute(model) + "/")
                    names += [uris.name(entry.uri) for entry in islice(listed, _NAMES_TO_LIST)]
            what = other_format(names)
            if not what or {*WEIGHT_FILES, ADAPTER_CONFIG}.intersection(names):
                raise
            raise SetupError(f"backend.model: {uris.display(model)} is {what}") from None

    def _config(self, files: ModelFiles) -> dict[str, Any]:
        name = uris.display(self.settings.model)
        if not (config := read_json(files.file, "config.json")):
            raise SetupError(
                f"backend.model: there is no config.json in {name}. It must be in the transformers "
                "layout, which a .nemo archive is not."
            )
        if "model_type" not in config and {"alignment_heads", "lang_ids", "suppress_ids"} & {
            *config
        }:
            raise SetupError(f"backend.model: {name} is {other_format(['model.bin'])}")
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

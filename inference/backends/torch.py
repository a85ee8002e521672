"""The `torch` backend: checks a model on the driver, and loads it in a worker."""

import importlib.util
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, needs_extra
from shardwork.connectors.stores.client import Stores
from shardwork.inference.backends.base import BackendCheck, Model
from shardwork.inference.media.images.picture import Photo, View
from shardwork.inference.models.devices import keep_freed_memory
from shardwork.inference.settings import MediaLimits, TaskName, TorchSettings
from shardwork.inference.tasks.base import Detect, LocalPreprocessor, Transcribe

with needs_extra("torch", "backend.type: torch"):
    for package in ("torch", "transformers", "silero_vad"):
        if not importlib.util.find_spec(package):
            raise ModuleNotFoundError(name=package)
    from shardwork.inference.models.detection import loading as detection
    from shardwork.inference.models.files import HubFiles, ModelFiles, StoredFiles
    from shardwork.inference.models.speech import loading as speech

if TYPE_CHECKING:
    from shardwork.inference.models.detection.framing import Framer

# About what DETR or a base-sized wav2vec2 holds in a worker.
_USUAL_MEMORY = 2 << 30


@dataclass(frozen=True)
class TorchBackend:
    settings: TorchSettings
    task_name: TaskName
    stores: Stores

    def check(self, commit: str | None) -> BackendCheck:
        files = self.files(commit)
        commit = files.pin()
        config = self._config(files)
        check = detection.check if self.task_name == "detect" else speech.check
        return BackendCheck(
            commit=commit, memory=check(self.settings, files, config) or _USUAL_MEMORY
        )

    def task(self, limits: MediaLimits, commit: str | None) -> LocalPreprocessor:
        settings = self.settings
        if self.task_name == "detect":
            framing = _ModelFraming(self, commit)
            return Detect(limits.max_image_pixels, framing, framing.framer().least_side)
        split = settings.channels == "split"
        return Transcribe(limits.max_audio_seconds, split, settings.speech_detection)

    def load(self, commit: str | None, threads: int, gpu: bool) -> Model:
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
        files = self.files(commit)
        load = detection.load if self.task_name == "detect" else speech.load
        model = load(self.settings, files, self._config(files), device, dtype)
        keep_freed_memory()
        return model

    def files(self, commit: str | None) -> ModelFiles:
        model = self.settings.model
        if "://" in model:
            return StoredFiles(self.stores, uris.redact(model))
        return HubFiles(model, commit or self.settings.revision)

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


@dataclass(frozen=True)
class _ModelFraming:
    """Travels with a picture, and loads the model's image processor once in each process."""

    backend: TorchBackend
    commit: str | None

    def __call__(self, photo: Photo) -> Iterator[View]:
        return self.framer()(photo)

    def framer(self) -> "Framer":
        settings = self.backend.settings
        key = (settings.model_dump_json(), self.commit)
        if key not in _framers:
            _framers[key] = detection.framer(settings, self.backend.files(self.commit))
        return _framers[key]


_framers: dict[tuple[str, str | None], "Framer"] = {}

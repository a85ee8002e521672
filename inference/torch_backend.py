"""The `torch` backend: checks a model on the driver, and loads it in a worker."""

import importlib.util
import json
from collections.abc import Sequence
from dataclasses import dataclass

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, needs_extra
from shardwork.connectors.stores import Stores
from shardwork.inference.audio.recording import Recording
from shardwork.inference.backend import Checked
from shardwork.inference.settings import TorchSettings
from shardwork.inference.speech import Recognizer, transcribe
from shardwork.inference.tasks import Answer

with needs_extra("torch", "backend.type: torch"):
    if not importlib.util.find_spec("torch"):
        raise ModuleNotFoundError(name="torch")
    from shardwork.inference.model_files import HubFiles, StoredFiles
    from shardwork.inference.whisper.checkpoint import Checkpoint

_CPU_BATCH = 16
_GPU_BATCH = 64


@dataclass(frozen=True)
class TorchBackend:
    settings: TorchSettings
    stores: Stores

    def check(self, commit: str | None) -> Checked:
        files = self._files(commit)
        commit = files.pin()
        if self._runs_its_own_code(files):
            return Checked(commit=commit)
        checkpoint = Checkpoint.read(files.file)
        language = self.settings.language
        if language and language not in checkpoint.languages:
            raise SetupError(
                f"backend.language: this model does not know {language!r}. "
                f"It knows {', '.join(sorted(checkpoint.languages))}."
            )
        return Checked(commit=commit, memory=checkpoint.memory())

    def load(self, commit: str | None, threads: int, gpu: bool) -> "_Transcriber":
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
        files = self._files(commit)
        recognizer: Recognizer
        if self._runs_its_own_code(files):
            from shardwork.inference.remote_code import RemoteCodeRecognizer

            recognizer = RemoteCodeRecognizer(files.folder(), device, dtype)
        else:
            from shardwork.inference.whisper.recognizer import WhisperRecognizer

            recognizer = WhisperRecognizer.load(files.file, device, dtype)
        batch_size = self.settings.batch_size or (_GPU_BATCH if gpu else _CPU_BATCH)
        return _Transcriber(recognizer, batch_size, self.settings.language)

    def _files(self, commit: str | None) -> HubFiles | StoredFiles:
        model = self.settings.model
        if "://" in model:
            return StoredFiles(self.stores, uris.public(model))
        return HubFiles(model, commit or self.settings.revision)

    def _runs_its_own_code(self, files: HubFiles | StoredFiles) -> bool:
        name = uris.shown(self.settings.model)
        if not (path := files.file("config.json")):
            raise SetupError(f"backend.model: there is no config.json in {name}.")
        config = json.loads(path.read_bytes())
        if "auto_map" in config and self.settings.trust_remote_code:
            return True
        if config.get("model_type") == "whisper":
            return False
        if "auto_map" in config:
            raise SetupError(
                f"backend.model: {name} needs its own Python code. If you trust it, set "
                "backend.trust_remote_code to true."
            )
        raise SetupError(
            f"backend.model: {name} is a {config.get('model_type')} model, and the torch backend "
            "runs Whisper. The python backend can run any model."
        )


@dataclass(frozen=True)
class _Transcriber:
    recognizer: Recognizer
    batch_size: int
    language: str | None

    def __call__(self, items: Sequence[Recording]) -> list[Answer]:
        return transcribe(self.recognizer, items, self.batch_size, self.language)

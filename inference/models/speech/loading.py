"""Chooses how a speech model is run, checks the job's settings against it, and loads it."""

from typing import TYPE_CHECKING, Any

from shardwork.connectors.errors import SetupError
from shardwork.inference.models.files import ModelFiles
from shardwork.inference.models.speech.recognizer import Asked, Recognizer
from shardwork.inference.models.speech.transcriber import Transcriber
from shardwork.inference.models.whisper.checkpoint import Checkpoint
from shardwork.inference.settings import TorchSettings

if TYPE_CHECKING:
    import torch

_WAV2VEC2_FAMILY = {"data2vec-audio", "hubert", "sew", "sew-d", "unispeech", "unispeech-sat"} | {
    "wav2vec2",
    "wav2vec2-conformer",
    "wavlm",
}
_SET_ELSEWHERE = {
    "language": "language",
    "task": "translate",
    "prompt_ids": "prompt",
    "return_timestamps": "timestamps",
}
_CPU_BATCH = 16
_GPU_BATCH = 128


def check(settings: TorchSettings, files: ModelFiles, config: dict[str, Any]) -> int | None:
    """Refuse what the model cannot do. Gives the memory that a worker needs, if that is known."""
    kind = config.get("model_type")
    if settings.generate and kind in _WAV2VEC2_FAMILY:
        raise SetupError(f"backend.generate: a {kind} model does not generate. Leave it unset.")
    if kind == "whisper":
        return _check_whisper(settings, Checkpoint.read(files.file))
    described = (files.file(name) for name in ("preprocessor_config.json", "processor_config.json"))
    if not any(path and b"sampling_rate" in path.read_bytes() for path in described):
        raise SetupError(
            f"backend.model: this {kind} model has no audio preprocessor_config.json, so it cannot "
            "transcribe. For photos use `shardwork detect`; for other models, the python backend."
        )
    for name in ("translate", "prompt"):
        if getattr(settings, name):
            raise SetupError(f"backend.{name} needs a Whisper model, and this one is {kind}.")
    is_ctc = any(name.endswith("ForCTC") for name in config.get("architectures") or [])
    if settings.timestamps == "words" and not (is_ctc or kind in _WAV2VEC2_FAMILY):
        raise SetupError(f"backend.timestamps: a {kind} model gives no word times. Use true.")
    if settings.language and config.get("adapter_attn_dim"):
        raise SetupError(
            "backend.language does not choose one of this model's adapters. Save the model with "
            "the adapter that you want, and leave the language unset."
        )
    return None


def _check_whisper(settings: TorchSettings, checkpoint: Checkpoint) -> int:
    if settings.language and settings.language not in checkpoint.languages:
        raise SetupError(
            f"backend.language: this model does not know {settings.language!r}. "
            f"It knows {', '.join(sorted(checkpoint.languages))}."
        )
    for argument, name in _SET_ELSEWHERE.items():
        if argument in settings.generate:
            raise SetupError(f"backend.generate.{argument}: use backend.{name} for that.")
    if settings.translate and not checkpoint.multilingual:
        raise SetupError("backend.translate: this model knows only English.")
    checkpoint.prompt_tokens(settings.prompt)
    return checkpoint.memory()


def load(
    settings: TorchSettings,
    files: ModelFiles,
    config: dict[str, Any],
    device: "torch.device",
    dtype: "torch.dtype",
) -> Transcriber:
    asked = Asked(
        fast=settings.mode == "fast",
        language=settings.language,
        timed=bool(settings.timestamps) or settings.channels == "split",
        words=settings.timestamps == "words",
        translate=settings.translate,
        prompt=settings.prompt,
    )
    kind = config.get("model_type")
    ours = not (settings.generate or (settings.trust_remote_code and "auto_map" in config))
    recognizer: Recognizer
    if ours and kind == "whisper":
        from shardwork.inference.models.whisper.recognizer import WhisperRecognizer

        recognizer = WhisperRecognizer.load(files.file, device, dtype, asked)
    elif ours and kind in _WAV2VEC2_FAMILY:
        from transformers import AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer

        from shardwork.inference.models.pretrained import pretrained
        from shardwork.inference.models.speech.ctc import CtcRecognizer

        folder = files.folder()
        recognizer = CtcRecognizer(
            pretrained(AutoModelForCTC, folder, device, dtype),
            AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False),
            AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
        )
    else:
        from transformers import pipeline

        from shardwork.inference.models.speech.pipeline import StockRecognizer

        stock = pipeline(
            "automatic-speech-recognition",
            str(files.folder()),
            device=device,
            dtype=dtype,
            trust_remote_code=settings.trust_remote_code,
        )
        whisper = Checkpoint.read(files.file) if kind == "whisper" else None
        recognizer = StockRecognizer(stock, asked, settings.generate, whisper)
    batch_size = settings.batch_size or (_CPU_BATCH if device.type == "cpu" else _GPU_BATCH)
    return Transcriber(recognizer, batch_size, asked)

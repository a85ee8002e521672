"""Validation and loading of speech models, including the choice of recognizer."""

from typing import TYPE_CHECKING, Any

from shardwork.connectors.errors import SetupError
from shardwork.inference.models.files import ModelFiles
from shardwork.inference.models.settings import ModelSettings
from shardwork.inference.models.speech.recognizer import DecodeOptions, Recognizer
from shardwork.inference.models.speech.transcriber import Transcriber
from shardwork.inference.models.speech.whisper.checkpoint import WhisperCheckpoint

if TYPE_CHECKING:
    import torch

_WAV2VEC2_FAMILY = {
    "data2vec-audio",
    "hubert",
    "sew",
    "sew-d",
    "unispeech",
    "unispeech-sat",
    "wav2vec2",
    "wav2vec2-conformer",
    "wavlm",
}
_SETTING_FOR_GENERATE_ARGUMENT = {
    "language": "language",
    "task": "translate",
    "prompt_ids": "prompt",
    "return_timestamps": "timestamps",
}
_CPU_BATCH = 16
_GPU_BATCH = 128


def check(settings: ModelSettings, files: ModelFiles, config: dict[str, Any]) -> int | None:
    """Raise SetupError if the model cannot honour the settings.

    Return the bytes of memory that a worker needs, if that is known.
    """
    model_type = config.get("model_type")
    if settings.generate and model_type in _WAV2VEC2_FAMILY:
        raise SetupError(
            f"backend.generate: a {model_type} model does not generate. Leave it unset."
        )
    if model_type == "whisper":
        return _check_whisper(settings, WhisperCheckpoint.read(files.file))
    processor_files = (
        files.file(name) for name in ("preprocessor_config.json", "processor_config.json")
    )
    if not any(path and b"sampling_rate" in path.read_bytes() for path in processor_files):
        raise SetupError(
            f"backend.model: this {model_type} model has no audio preprocessor_config.json, so it "
            "cannot transcribe. For photos use `shardwork detect`; for other models, the python "
            "backend."
        )
    for name in ("translate", "prompt"):
        if getattr(settings, name):
            raise SetupError(f"backend.{name} needs a Whisper model, and this one is {model_type}.")
    is_ctc = any(name.endswith("ForCTC") for name in config.get("architectures") or [])
    if settings.timestamps == "words" and not (is_ctc or model_type in _WAV2VEC2_FAMILY):
        raise SetupError(f"backend.timestamps: a {model_type} model gives no word times. Use true.")
    if settings.language and config.get("adapter_attn_dim"):
        raise SetupError(
            "backend.language does not choose one of this model's adapters. Save the model with "
            "the adapter that you want, and leave the language unset."
        )
    return None


def _check_whisper(settings: ModelSettings, checkpoint: WhisperCheckpoint) -> int:
    if settings.language and settings.language not in checkpoint.languages:
        raise SetupError(
            f"backend.language: this model does not support {settings.language!r}. "
            f"It supports {', '.join(sorted(checkpoint.languages))}."
        )
    for argument, name in _SETTING_FOR_GENERATE_ARGUMENT.items():
        if argument in settings.generate:
            raise SetupError(f"backend.generate.{argument}: use backend.{name} for that.")
    if settings.translate and not checkpoint.multilingual:
        raise SetupError("backend.translate: this model supports only English.")
    checkpoint.prompt_tokens(settings.prompt)
    return checkpoint.memory_bytes()


def decode_options(settings: ModelSettings) -> DecodeOptions:
    """Extract the settings that affect decoding."""
    return DecodeOptions(
        fast=settings.mode == "fast",
        language=settings.language,
        timestamps=bool(settings.timestamps) or settings.channels == "split",
        words=settings.timestamps == "words",
        translate=settings.translate,
        prompt=settings.prompt,
    )


def load(
    settings: ModelSettings,
    files: ModelFiles,
    config: dict[str, Any],
    device: "torch.device",
    dtype: "torch.dtype",
) -> Transcriber:
    """Load a transcriber: our own Whisper or CTC recognizer if possible, else the pipeline."""
    options = decode_options(settings)
    model_type = config.get("model_type")
    has_remote_code = settings.trust_remote_code and "auto_map" in config
    needs_pipeline = bool(settings.generate) or has_remote_code
    recognizer: Recognizer
    if model_type == "whisper" and not needs_pipeline:
        from shardwork.inference.models.speech.whisper.recognizer import WhisperRecognizer

        recognizer = WhisperRecognizer.load(files.file, device, dtype, options)
    elif model_type in _WAV2VEC2_FAMILY and not needs_pipeline:
        recognizer = _load_ctc(files, device, dtype)
    else:
        recognizer = _load_pipeline(settings, files, config, device, dtype)
    batch_size = settings.batch_size or (_CPU_BATCH if device.type == "cpu" else _GPU_BATCH)
    return Transcriber(recognizer, batch_size, options)


def _load_ctc(files: ModelFiles, device: "torch.device", dtype: "torch.dtype") -> Recognizer:
    from transformers import AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer

    from shardwork.inference.models.pretrained import load_pretrained
    from shardwork.inference.models.speech.ctc import CtcRecognizer

    folder = files.folder()
    return CtcRecognizer(
        load_pretrained(AutoModelForCTC, folder, device, dtype),
        AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False),
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
    )


def _load_pipeline(
    settings: ModelSettings,
    files: ModelFiles,
    config: dict[str, Any],
    device: "torch.device",
    dtype: "torch.dtype",
) -> Recognizer:
    import transformers

    from shardwork.inference.models.speech.pipeline import PipelineRecognizer

    pipeline = transformers.pipeline(
        "automatic-speech-recognition",
        str(files.folder()),
        device=device,
        dtype=dtype,
        trust_remote_code=settings.trust_remote_code,
    )
    whisper = WhisperCheckpoint.read(files.file) if config.get("model_type") == "whisper" else None
    return PipelineRecognizer(pipeline, decode_options(settings), settings.generate, whisper)

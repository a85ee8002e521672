"""Validation and loading of speech models, including the choice of recognizer and precision."""

import logging
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from shardwork.connectors.errors import SetupError
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.card import card_languages
from shardwork.inference.models.checkpoint import read_extractor_config, weight_files
from shardwork.inference.models.cpu import Cpu, Precision
from shardwork.inference.models.files import ModelFiles
from shardwork.inference.models.settings import ModelSettings
from shardwork.inference.models.speech.families import PARAKEET_FAMILY, WAV2VEC2_FAMILY
from shardwork.inference.models.speech.parakeet.checkpoint import ParakeetCheckpoint
from shardwork.inference.models.speech.recognizer import (
    GPU_BATCHES_AT_ONCE,
    DecodeOptions,
    Recognizer,
)
from shardwork.inference.models.speech.transcriber import Transcriber
from shardwork.inference.models.speech.whisper.checkpoint import WhisperCheckpoint

if TYPE_CHECKING:
    from shardwork.inference.models.arithmetic import Arithmetic

_SETTING_FOR_GENERATE_ARGUMENT = {
    "language": "language",
    "task": "translate",
    "prompt_ids": "prompt",
    "return_timestamps": "timestamps",
}
_CPU_BATCH = 16
_GPU_BATCH = 128
# Narrower models lose too many words to int8, and gain little.
_MIN_WHISPER_WIDTH_FOR_INT8 = 768

Checkpoint = WhisperCheckpoint | ParakeetCheckpoint

_log = logging.getLogger(__name__)


def check(
    settings: ModelSettings, files: ModelFiles, config: dict[str, Any], precision: Precision
) -> int | None:
    """Raise SetupError if the model cannot honour the settings.

    Return the bytes of memory that a worker needs, if that is known.
    """
    model_type = config.get("model_type")
    if settings.generate and model_type in WAV2VEC2_FAMILY:
        raise SetupError(
            f"backend.generate: a {model_type} model does not generate. Leave it unset."
        )
    checkpoint = _read_checkpoint(files, config)
    languages = _languages(files, checkpoint)
    if settings.language and languages and settings.language not in languages:
        raise SetupError(
            f"backend.language: this model does not support {settings.language!r}. "
            f"It supports {', '.join(sorted(languages))}."
        )
    if checkpoint and (unusual := checkpoint.unusual_settings):
        _log.info("The model sets %s, so it runs through transformers.", ", ".join(unusual))
    if isinstance(checkpoint, WhisperCheckpoint):
        _check_whisper(settings, checkpoint)
        return checkpoint.memory_bytes()
    if "sampling_rate" not in read_extractor_config(files.file):
        raise SetupError(
            f"backend.model: this {model_type} model has no audio preprocessor_config.json, so it "
            "cannot transcribe. For photos use `shardwork detect`; for other models, the python "
            "backend."
        )
    for name in ("translate", "prompt"):
        if getattr(settings, name):
            raise SetupError(f"backend.{name} needs a Whisper model, and this one is {model_type}.")
    has_word_times = _is_ctc(config) or _runs_our_network(settings, config, checkpoint)
    if settings.timestamps == "words" and not has_word_times:
        raise SetupError(f"backend.timestamps: a {model_type} model gives no word times. Use true.")
    if settings.language and config.get("adapter_attn_dim"):
        raise SetupError(
            "backend.language does not choose one of this model's adapters. Save the model with "
            "the adapter that you want, and leave the language unset."
        )
    return checkpoint.memory_bytes(precision) if checkpoint else None


def _check_whisper(settings: ModelSettings, checkpoint: WhisperCheckpoint) -> None:
    for argument, name in _SETTING_FOR_GENERATE_ARGUMENT.items():
        if argument in settings.generate:
            raise SetupError(f"backend.generate.{argument}: use backend.{name} for that.")
    if settings.translate and not checkpoint.multilingual:
        raise SetupError("backend.translate: this model supports only English.")
    checkpoint.prompt_tokens(settings.prompt)


def fast_precision(
    settings: ModelSettings, files: ModelFiles, config: dict[str, Any], cpu: Cpu
) -> Precision:
    """The precision at which this CPU runs fast mode quickest, and about as accurately."""
    checkpoint = _read_checkpoint(files, config)
    if not _runs_our_network(settings, config, checkpoint):
        return "float32"
    if isinstance(checkpoint, WhisperCheckpoint):
        if cpu.bfloat16:
            return "bfloat16"
        if config["d_model"] < _MIN_WHISPER_WIDTH_FOR_INT8:
            return "float32"
    return "int8" if cpu.int8 else "float32"


def decode_options(settings: ModelSettings, *, is_cpu: bool = True) -> DecodeOptions:
    """Extract the settings that affect decoding."""
    return DecodeOptions(
        fast=settings.mode == "fast",
        language=settings.language,
        timestamps=bool(settings.timestamps) or settings.channels == "split",
        words=settings.timestamps == "words",
        translate=settings.translate,
        prompt=settings.prompt,
        batch_size=settings.batch_size or (_CPU_BATCH if is_cpu else _GPU_BATCH),
    )


def load(
    settings: ModelSettings, files: ModelFiles, config: dict[str, Any], arithmetic: "Arithmetic"
) -> Transcriber:
    """Load a transcriber: one of our own recognizers if possible, else the pipeline."""
    options = decode_options(settings, is_cpu=arithmetic.is_cpu)
    checkpoint = _read_checkpoint(files, config)
    if checkpoint and _runs_our_network(settings, config, checkpoint):
        recognizer = _load_our_network(checkpoint, files, arithmetic, options)
    elif _is_plain_ctc(settings, files, config):
        recognizer = _load_ctc(settings, files, arithmetic, options)
    else:
        recognizer = _load_pipeline(settings, files, checkpoint, arithmetic, options)
    windows = options.batch_size * (1 if arithmetic.is_cpu else GPU_BATCHES_AT_ONCE)
    return Transcriber(recognizer, windows, options, _languages(files, checkpoint))


def _read_checkpoint(files: ModelFiles, config: dict[str, Any]) -> Checkpoint | None:
    if config.get("model_type") == "whisper":
        return WhisperCheckpoint.read(files.file)
    is_parakeet = config.get("model_type") in PARAKEET_FAMILY
    return ParakeetCheckpoint.read(files.file) if is_parakeet else None


def _languages(files: ModelFiles, checkpoint: Checkpoint | None) -> Collection[str]:
    """Those that the model can do. Empty if that is not known."""
    if isinstance(checkpoint, ParakeetCheckpoint):
        return card_languages(files) or checkpoint.languages
    return checkpoint.languages if checkpoint else ()


def _needs_pipeline(settings: ModelSettings, config: dict[str, Any]) -> bool:
    return bool(settings.generate) or (settings.trust_remote_code and "auto_map" in config)


def _runs_our_network(
    settings: ModelSettings, config: dict[str, Any], checkpoint: Checkpoint | None
) -> bool:
    return bool(
        checkpoint and not (checkpoint.unusual_settings or _needs_pipeline(settings, config))
    )


def _is_ctc(config: dict[str, Any]) -> bool:
    names = config.get("architectures") or []
    return config.get("model_type") in WAV2VEC2_FAMILY or any(n.endswith("ForCTC") for n in names)


def _is_plain_ctc(settings: ModelSettings, files: ModelFiles, config: dict[str, Any]) -> bool:
    if not _is_ctc(config) or _needs_pipeline(settings, config):
        return False
    if config.get("model_type") in WAV2VEC2_FAMILY:
        return True
    has_language_model = files.file("alphabet.json")
    return read_extractor_config(files.file)["sampling_rate"] == RATE and not has_language_model


def _load_our_network(
    checkpoint: Checkpoint, files: ModelFiles, arithmetic: "Arithmetic", options: DecodeOptions
) -> Recognizer:
    from shardwork.inference.models.speech.parakeet.recognizer import ParakeetRecognizer
    from shardwork.inference.models.speech.whisper.recognizer import WhisperRecognizer
    from shardwork.inference.models.weights import Weights

    if arithmetic.precision != "float32":
        print(f"Kernels: {arithmetic.describe()}.", file=sys.stderr, flush=True)
    weights = Weights.read(weight_files(files.file), arithmetic)
    if isinstance(checkpoint, WhisperCheckpoint):
        return WhisperRecognizer.build(checkpoint, weights, options)
    return ParakeetRecognizer(checkpoint, weights, options)


def _load_ctc(
    settings: ModelSettings, files: ModelFiles, arithmetic: "Arithmetic", options: DecodeOptions
) -> Recognizer:
    from transformers import AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer

    from shardwork.inference.models.pretrained import load_pretrained
    from shardwork.inference.models.speech.ctc import CtcRecognizer

    folder, dtype = files.folder(), arithmetic.dtype_for_transformers(settings.dtype)
    return CtcRecognizer(
        load_pretrained(AutoModelForCTC, folder, arithmetic.device, dtype),
        AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False),
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
        # On a CPU, one clip saturates the core, and a batch only adds padding.
        1 if arithmetic.is_cpu else options.batch_size,
    )


def _load_pipeline(
    settings: ModelSettings,
    files: ModelFiles,
    checkpoint: Checkpoint | None,
    arithmetic: "Arithmetic",
    options: DecodeOptions,
) -> Recognizer:
    import transformers

    from shardwork.inference.models.speech.pipeline import PipelineRecognizer

    pipeline = transformers.pipeline(
        "automatic-speech-recognition",
        str(files.folder()),
        device=arithmetic.device,
        dtype=arithmetic.dtype_for_transformers(settings.dtype),
        trust_remote_code=settings.trust_remote_code,
    )
    whisper = checkpoint if isinstance(checkpoint, WhisperCheckpoint) else None
    return PipelineRecognizer(pipeline, options, settings.generate, whisper)

"""Reads the files of a checkpoint in the transformers layout, which takes seconds to import."""

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from shardwork.connectors.errors import SetupError

FileLookup = Callable[[str], Path | None]
"""A function that returns the local path of a model's file, or None if there is no such file."""

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model"),
    *("spiece.model", "spm.model", "sentencepiece.bpe.model"),
)
"""A tokenizer's vocabulary is in one of these."""

# With these values, or None, a generation setting leaves greedy decoding as it is.
_NEUTRAL: dict[str, object] = {
    "do_sample": False,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1,
    "return_timestamps": False,
    "token_healing": False,
    **dict.fromkeys(
        [
            *("bad_words_ids", "compression_ratio_threshold", "constraints", "dola_layers"),
            *("exponential_decay_length_penalty", "force_words_ids", "forced_bos_token_id"),
            *("forced_eos_token_id", "logprob_threshold", "max_time", "no_speech_threshold"),
            *("penalty_alpha", "sequence_bias", "stop_strings", "watermarking_config"),
            *("begin_suppress_tokens", "max_length", "max_new_tokens"),
        ]
    ),
}


def read_json(files: FileLookup, name: str) -> dict[str, Any]:
    """A JSON file of the model, which is empty if the model lacks it."""
    path = files(name)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise SetupError(f"backend.model: its {name} is damaged: {error}") from error


def read_extractor_config(files: FileLookup) -> dict[str, Any]:
    """The settings of the model's feature extractor."""
    config = read_json(files, "processor_config.json").get("feature_extractor")
    return config or read_json(files, "preprocessor_config.json")


def weight_files(files: FileLookup) -> list[Path]:
    """Return the paths of the model's weights, in one file or sharded, preferring safetensors."""
    for name in WEIGHT_FILES:
        if single := files(name):
            return [single]
        if index := read_json(files, f"{name}.index.json"):
            paths = [files(file) for file in sorted(set(index["weight_map"].values()))]
            if all(paths):
                return [path for path in paths if path]
    raise SetupError("backend.model: the model's weights (model.safetensors) are missing.")


def beyond_greedy(generation: Mapping[str, Any], supported: Collection[str] = ()) -> list[str]:
    """The saved generation settings that change greedy decoding, apart from those `supported`."""
    return [
        name
        for name, neutral in _NEUTRAL.items()
        if name not in supported and generation.get(name) not in (None, neutral, [])
    ]


def differing(config: Mapping[str, Any], usual: Mapping[str, object]) -> list[str]:
    """The settings that a config gives another value than the usual one."""
    return [name for name, value in usual.items() if config.get(name, value) != value]

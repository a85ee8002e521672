"""A reader for Parakeet checkpoints in the transformers layout."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from shardwork.connectors.errors import SetupError
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.checkpoint import (
    FileLookup,
    beyond_greedy,
    differing,
    read_extractor_config,
    read_json,
)
from shardwork.inference.models.cpu import Precision

_USUAL_ENCODER = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
# A checkpoint does not name its languages, but parakeet-tdt-0.6b-v3 has a vocabulary of its own.
_V3_TOKENS = {"<|spltoken0|>": 244, "<blank>": 8192}
_V3_LANGUAGES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"


@dataclass(frozen=True)
class ParakeetCheckpoint:
    """A Parakeet model's settings and vocabulary, without its weights."""

    config: dict[str, Any]
    generation: dict[str, Any]
    extractor: dict[str, Any]
    tokenizer: Tokenizer

    @classmethod
    def read(cls, files: FileLookup) -> "ParakeetCheckpoint":
        config, extractor = read_json(files, "config.json"), read_extractor_config(files)
        if not (extractor and (path := files("tokenizer.json"))):
            raise SetupError(
                "backend.model: the model has no Parakeet tokenizer and feature extractor. Save "
                "its processor beside it."
            )
        generation = read_json(files, "generation_config.json") or config
        return cls(config, generation, extractor, Tokenizer.from_file(str(path)))

    @property
    def encoder(self) -> dict[str, Any]:
        encoder: dict[str, Any] = self.config["encoder_config"]
        return encoder

    @property
    def is_ctc(self) -> bool:
        return bool(self.config["model_type"] == "parakeet_ctc")

    @property
    def blank(self) -> int:
        return int(self.config["pad_token_id" if self.is_ctc else "blank_token_id"])

    @property
    def languages(self) -> list[str]:
        """Those that its vocabulary was made for, if that is known."""
        is_v3 = all(self.tokenizer.token_to_id(token) == id for token, id in _V3_TOKENS.items())
        return _V3_LANGUAGES.split() if is_v3 else []

    @property
    def unusual_settings(self) -> list[str]:
        """The saved settings that only transformers can honour."""
        durations = list(range(len(self.config.get("durations", ()))))
        usual_encoder = {"num_key_value_heads": self.encoder["num_attention_heads"]}
        unusual = differing(self.encoder, _USUAL_ENCODER | usual_encoder)
        unusual += differing(self.extractor, {"sampling_rate": RATE})
        if not self.is_ctc:
            unusual += differing(self.config, {"hidden_act": "relu", "durations": durations})
            unusual += beyond_greedy(self.generation)
        return unusual

    def memory_bytes(self, precision: Precision) -> int:
        """Estimate a worker's memory: the weights, a batch, and torch itself."""
        width, inner = self.encoder["hidden_size"], self.encoder["intermediate_size"]
        weights = self.encoder["num_hidden_layers"] * width * (4 * inner + 7 * width)
        return int(weights * (1 if precision == "int8" else 4) + (1 << 30))

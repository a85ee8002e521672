"""A reader for Whisper checkpoints in the transformers layout.

The files are read directly, since importing transformers costs each worker several seconds.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardwork.connectors.errors import RowError, SetupError
from shardwork.inference.languages import iso_code

FileLookup = Callable[[str], Path | None]
"""A function that returns the local path of a model's file, or None if there is no such file."""


@dataclass(frozen=True)
class WhisperCheckpoint:
    """A Whisper model's config, generation config and vocabulary, without its weights."""

    config: dict[str, Any]
    generation: dict[str, Any]
    tokens: dict[str, int]
    merges: Sequence[str | list[str]] = ()

    @classmethod
    def read(cls, files: FileLookup) -> "WhisperCheckpoint":
        config = _read_json(files, "config.json")
        if tokenizer := _read_json(files, "tokenizer.json"):
            added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
            tokens = tokenizer["model"]["vocab"] | added
            merges = tokenizer["model"]["merges"]
        else:
            tokens = _read_json(files, "vocab.json") | _read_json(files, "added_tokens.json")
            merges_file = files("merges.txt")
            merges = merges_file.read_text("utf-8").splitlines()[1:] if merges_file else []
        if "<|startoftranscript|>" not in tokens:
            raise SetupError(
                "backend.model: the model has no Whisper tokenizer. Save its processor beside it."
            )
        return cls(config, _read_json(files, "generation_config.json") or config, tokens, merges)

    @property
    def multilingual(self) -> bool:
        return bool(self.generation.get("is_multilingual", self.config["vocab_size"] >= 51865))

    @cached_property
    def languages(self) -> dict[str, int]:
        """The token of each language, by its ISO 639 code."""
        matches = (re.fullmatch(r"<\|([a-z]{2,3})\|>", token) for token in self.tokens)
        codes = {iso_code(match[1]): self.tokens[match[0]] for match in matches if match}
        return codes if self.multilingual else {"en": codes["en"]}

    @property
    def tuned_language(self) -> str | None:
        """The language that a fine-tuned model's generation config forces, if any."""
        name = str(self.generation.get("language") or "").strip("<|>").lower()
        if len(name) > 3 or name == "lao":
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            name = TO_LANGUAGE_CODE.get(name, "")
        return iso_code(name) if name and iso_code(name) in self.languages else None

    def require_language(self, code: str | None) -> None:
        """Raise RowError if a row's language is not one that the model supports."""
        if code and code not in self.languages:
            raise RowError("invalid_record", f"The model does not support the language {code!r}.")

    def language_name(self, code: str) -> str:
        """Return the text of a language's token, such as `<|de|>`."""
        return next(name for name, token in self.tokens.items() if token == self.languages[code])

    def special_token(self, *names: str) -> int:
        """Return a special token's id. `names` are its names in different Whisper releases."""
        return next(self.tokens[f"<|{name}|>"] for name in names if f"<|{name}|>" in self.tokens)

    @property
    def alignment_heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs for word alignment. By default, those of the later layers."""
        layers = self.config["decoder_layers"]
        heads = self.config["decoder_attention_heads"]
        # A distilled model may still list the heads of layers that were removed.
        configured = [(layer, head) for layer, head in self.generation.get("alignment_heads") or []]
        if configured and max(configured)[0] < layers:
            return configured
        return [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]

    def start_sequence(self, language: str, *, translate: bool) -> list[int]:
        """Return the special tokens that precede a transcript."""
        start = self.special_token("startoftranscript")
        no_timestamps = self.special_token("notimestamps")
        if not self.multilingual:
            return [start, no_timestamps]
        task = self.special_token("translate" if translate else "transcribe")
        return [start, self.languages[language], task, no_timestamps]

    def prompt_tokens(self, prompt: str | None) -> list[int]:
        """Encode the prompt as preceding speech, with any special tokens as plain text."""
        if not (prompt and prompt.strip()):
            return []
        pairs = (pair.split() if isinstance(pair, str) else pair for pair in self.merges)
        tokenizer = Tokenizer(models.BPE(self.tokens, [(left, right) for left, right in pairs]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokens = tokenizer.encode(prompt.strip()).ids
        max_tokens = self.config["max_target_positions"] // 2 - 1
        if len(tokens) > max_tokens:
            raise SetupError(
                f"backend.prompt: it has {len(tokens)} tokens, and this model takes {max_tokens}."
            )
        return [self.special_token("startofprev"), *tokens]

    def memory_bytes(self) -> int:
        """Estimate a worker's memory: float32 weights, a batch, and torch itself."""
        width = self.config["d_model"]
        matrices = 12 * self.config["encoder_layers"] + 16 * self.config["decoder_layers"]
        return int(6 * width * (matrices * width + self.config["vocab_size"]) + (1 << 30))

    def detokenizer(self) -> Callable[[Iterable[int]], str]:
        """Return a function from token ids to text, which skips special tokens."""
        end = self.special_token("endoftext")
        vocabulary = {index: token for token, index in self.tokens.items() if index < end}
        decoder = decoders.ByteLevel()
        return lambda ids: str(decoder.decode([vocabulary[i] for i in ids if i in vocabulary]))


def weight_files(files: FileLookup) -> list[Path]:
    """Return the paths of the model's weights, in one file or sharded, preferring safetensors."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := files(name):
            return [single]
        if index := _read_json(files, f"{name}.index.json"):
            paths = [files(file) for file in sorted(set(index["weight_map"].values()))]
            if all(paths):
                return [path for path in paths if path]
    raise SetupError("backend.model: the model's weights (model.safetensors) are missing.")


def _read_json(files: FileLookup, name: str) -> dict[str, Any]:
    path = files(name)
    return dict(json.loads(path.read_bytes())) if path else {}

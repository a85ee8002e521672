"""A Whisper checkpoint in the transformers layout: its shape, special tokens and vocabulary.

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

Files = Callable[[str], Path | None]
"""Gives the local path of one of the model's files, if it has that file."""


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    generation: dict[str, Any]
    tokens: dict[str, int]
    merges: Sequence[str | list[str]] = ()

    @classmethod
    def read(cls, files: Files) -> "Checkpoint":
        config = _json(files, "config.json")
        if tokenizer := _json(files, "tokenizer.json"):
            added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
            tokens = tokenizer["model"]["vocab"] | added
            merges = tokenizer["model"]["merges"]
        else:
            tokens = _json(files, "vocab.json") | _json(files, "added_tokens.json")
            listed = files("merges.txt")
            merges = listed.read_text("utf-8").splitlines()[1:] if listed else []
        if "<|startoftranscript|>" not in tokens:
            raise SetupError(
                "backend.model: the model has no Whisper tokenizer. Save its processor beside it."
            )
        return cls(config, _json(files, "generation_config.json") or config, tokens, merges)

    @property
    def multilingual(self) -> bool:
        return bool(self.generation.get("is_multilingual", self.config["vocab_size"] >= 51865))

    @cached_property
    def languages(self) -> dict[str, int]:
        """The token of each language, by its ISO 639 code."""
        found = (re.fullmatch(r"<\|([a-z]{2,3})\|>", token) for token in self.tokens)
        codes = {iso_code(match[1]): self.tokens[match[0]] for match in found if match}
        return codes if self.multilingual else {"en": codes["en"]}

    @property
    def tuned_language(self) -> str | None:
        """The language that a fine-tuned model asks for, in place of detection."""
        name = str(self.generation.get("language") or "").strip("<|>").lower()
        if len(name) > 3 or name == "lao":
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            name = TO_LANGUAGE_CODE.get(name, "")
        return iso_code(name) if name and iso_code(name) in self.languages else None

    def require_language(self, code: str | None) -> None:
        """Fail the row that names a language which the model does not know."""
        if code and code not in self.languages:
            raise RowError("invalid_record", f"The model does not know the language {code!r}.")

    def language_name(self, code: str) -> str:
        """The text of a language's token."""
        return next(name for name, token in self.tokens.items() if token == self.languages[code])

    def special(self, *names: str) -> int:
        """The id of a special token that releases of Whisper name differently."""
        return next(self.tokens[f"<|{name}|>"] for name in names if f"<|{name}|>" in self.tokens)

    @property
    def alignment_heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that follow the sound. Unless named, those of the later half."""
        layers, heads = self.config["decoder_layers"], self.config["decoder_attention_heads"]
        # A distilled model may still list the heads of layers that it has lost.
        named = [(at, head) for at, head in self.generation.get("alignment_heads") or []]
        every = [(at, head) for at in range(layers // 2, layers) for head in range(heads)]
        return named if named and max(named)[0] < layers else every

    def opening(self, language: str, translate: bool) -> list[int]:
        """The tokens that come before a transcript."""
        start, untimed = self.special("startoftranscript"), self.special("notimestamps")
        if not self.multilingual:
            return [start, untimed]
        task = self.special("translate" if translate else "transcribe")
        return [start, self.languages[language], task, untimed]

    def prompt_tokens(self, prompt: str | None) -> list[int]:
        """The prompt as earlier speech. Whatever looks like a special token in it stays text."""
        if not (prompt and prompt.strip()):
            return []
        pairs = (pair.split() if isinstance(pair, str) else pair for pair in self.merges)
        tokenizer = Tokenizer(models.BPE(self.tokens, [(left, right) for left, right in pairs]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokens = tokenizer.encode(prompt.strip()).ids
        if len(tokens) > (most := self.config["max_target_positions"] // 2 - 1):
            raise SetupError(
                f"backend.prompt: it has {len(tokens)} tokens, and this model takes {most}."
            )
        return [self.special("startofprev"), *tokens]

    def memory(self) -> int:
        """Roughly the bytes that a worker holds: float32 weights, a batch, and torch itself."""
        width = self.config["d_model"]
        matrices = 12 * self.config["encoder_layers"] + 16 * self.config["decoder_layers"]
        return int(6 * width * (matrices * width + self.config["vocab_size"]) + (1 << 30))

    def detokenizer(self) -> Callable[[Iterable[int]], str]:
        end = self.special("endoftext")
        pieces = {index: token for token, index in self.tokens.items() if index < end}
        decoder = decoders.ByteLevel()
        return lambda ids: str(decoder.decode([pieces[i] for i in ids if i in pieces]))


def weight_files(files: Files) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := files(name):
            return [single]
        if index := _json(files, f"{name}.index.json"):
            parts = [files(part) for part in sorted(set(index["weight_map"].values()))]
            if all(parts):
                return [part for part in parts if part]
    raise SetupError("backend.model: the model's weights (model.safetensors) are missing.")


def _json(files: Files, name: str) -> dict[str, Any]:
    path = files(name)
    return dict(json.loads(path.read_bytes())) if path else {}

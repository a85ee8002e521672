"""A reader for Whisper checkpoints in the transformers layout.

The files are read directly, since importing transformers costs each worker several seconds.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardwork.connectors.errors import SetupError
from shardwork.inference.languages import iso_code
from shardwork.inference.media.audio.recording import RATE
from shardwork.inference.models.checkpoint import (
    FileLookup,
    beyond_greedy,
    differing,
    read_extractor_config,
    read_json,
)

_SUPPORTED_GENERATION = ("begin_suppress_tokens", "max_length", "max_new_tokens")
_USUAL_EXTRACTOR = {
    "dither": 0,
    "hop_length": 160,
    "n_fft": 400,
    "padding_side": "right",
    "padding_value": 0,
    "sampling_rate": RATE,
}
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


@dataclass(frozen=True)
class WhisperCheckpoint:
    """A Whisper model's config, generation config and vocabulary, without its weights."""

    config: dict[str, Any]
    generation: dict[str, Any]
    tokens: dict[str, int]
    merges: Sequence[str | list[str]] = ()
    extractor: dict[str, Any] = field(default_factory=dict)
    special: frozenset[str] = frozenset()
    """The tokens that the tokenizer marks as special."""

    @classmethod
    def read(cls, files: FileLookup) -> "WhisperCheckpoint":
        config = read_json(files, "config.json")
        if tokenizer := read_json(files, "tokenizer.json"):
            added = tokenizer["added_tokens"]
            tokens = tokenizer["model"]["vocab"] | {one["content"]: one["id"] for one in added}
            merges = tokenizer["model"]["merges"]
        else:
            tokens = read_json(files, "vocab.json") | read_json(files, "added_tokens.json")
            added = (
                read_json(files, "tokenizer_config.json").get("added_tokens_decoder", {}).values()
            )
            merges_file = files("merges.txt")
            merges = merges_file.read_text("utf-8").splitlines()[1:] if merges_file else []
        if "<|startoftranscript|>" not in tokens:
            raise SetupError(
                "backend.model: the model has no Whisper tokenizer. Save its processor beside it."
            )
        generation = read_json(files, "generation_config.json") or config
        special = frozenset(one["content"] for one in added if one.get("special"))
        return cls(config, generation, tokens, merges, read_extractor_config(files), special)

    @property
    def unusual_settings(self) -> list[str]:
        """The saved settings that only transformers can honour."""
        ends = {"eos_token_id": self.special_token("endoftext")}
        start = {"decoder_start_token_id": self.special_token("startoftranscript")}
        return [
            *beyond_greedy(self.generation, _SUPPORTED_GENERATION),
            *differing(self.generation, ends | start),
            *differing(self.config, {"activation_function": "gelu"}),
            *differing(self.extractor, _USUAL_EXTRACTOR),
        ]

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
        forced = (code for code, token in self.languages.items() if token in self._forced)
        if not self.generation.get("language"):
            return next(forced, None)
        name = str(self.generation["language"]).strip("<|>").lower()
        if len(name) > 3 or name == "lao":
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            name = TO_LANGUAGE_CODE.get(name, "")
        return iso_code(name) if name and iso_code(name) in self.languages else None

    @property
    def translates(self) -> bool:
        """Whether the model was saved to translate."""
        is_forced = self.tokens.get("<|translate|>") in self._forced
        return self.multilingual and (is_forced or self.generation.get("task") == "translate")

    @cached_property
    def _forced(self) -> list[int]:
        """The tokens that older checkpoints force after the first, unless newer settings exist."""
        if self.generation.get("language") or self.generation.get("task"):
            return []
        pairs = self.generation.get("forced_decoder_ids") or self.config.get("forced_decoder_ids")
        return [token for _, token in pairs or () if token is not None]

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
        """Return the special tokens that precede a transcript.

        There is always a task. With none saved, transformers omits it, and the text is garbled.
        """
        start = self.special_token("startoftranscript")
        no_timestamps = self.special_token("notimestamps")
        # Such as a fine-tune's own tag for a domain or a speaker.
        own = [token for token in self._forced if not start < token <= no_timestamps]
        if self.multilingual:
            task = self.special_token("translate" if translate else "transcribe")
            own = [self.languages[language], task, *own]
        return [start, *own, no_timestamps]

    def max_tokens(self, prefix: int, max_positions: int) -> int:
        """How many tokens may follow a prefix of this length."""
        saved = self.generation.get("max_new_tokens") or self.generation.get("max_length")
        return min(max_positions - prefix, saved or max_positions)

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
        decoder = decoders.ByteLevel()
        return lambda ids: str(decoder.decode([self.words[i] for i in ids if i in self.words]))

    @cached_property
    def words(self) -> dict[int, str]:
        """The tokens that are text, by id: Whisper's own, and those that a fine-tune has added."""
        control = range(self.special_token("endoftext"), self.special_token("notimestamps") + 1)
        return {
            index: token
            for token, index in self.tokens.items()
            if not (index in control or token in self.special or _TIMESTAMP.fullmatch(token))
        }

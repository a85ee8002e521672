"""Turns a text or an image into a model's input arrays, with the model's own preprocessing."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardwork.connectors.errors import RowError, describe
from shardwork.connectors.media import Media
from shardwork.inference.media.texts import text_in
from shardwork.inference.rows import RowInput
from shardwork.inference.settings import MediaLimits

Arrays = dict[str, np.ndarray]
"""One row's inputs, by the model's argument names."""

# A text is tokenized only up to so many characters for each token that the model takes.
_CHARACTERS_PER_TOKEN = 32
# A cut can change the tokens just before it.
_TOKENS_BEFORE_A_CUT = 128
_MAX_ASPECT_RATIO = 200


@dataclass(frozen=True, slots=True)
class EncoderInput:
    """The item of a text or an image."""

    source: Arrays | Callable[[], Arrays]
    """The arrays or, if they are too large for a shard, a function that makes them again."""
    is_truncated: bool = False

    @property
    def nbytes(self) -> int:
        return 0 if callable(self.source) else sum(one.nbytes for one in self.source.values())

    def arrays(self) -> Arrays:
        return self.source() if callable(self.source) else self.source


class TextTokenizer:
    """The preprocessor of texts. A row's sort key is its number of tokens."""

    def __init__(
        self, tokenizer: Any, max_tokens: int, prompt: str = "", *, lower_case: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._prompt = prompt
        self._lower_case = lower_case
        # Each call changes the tokenizer's truncation.
        self._lock = threading.Lock()

    @property
    def prompt_tokens(self) -> int:
        """How many of a row's first tokens are the prompt's, with any that opens a text."""
        if not self._prompt:
            return 0
        ids = self.tokenize("").arrays()["input_ids"]
        return len(ids) - int(ids[-1] in self.tokenizer.all_special_ids)

    def encode(
        self, row: RowInput, media: Media | None, byte_budget: int
    ) -> tuple[EncoderInput, int]:
        item = self.tokenize(text_in(row))
        if not (count := len(item.arrays()["input_ids"])):
            raise RowError("invalid_record", "The text is empty, and the model needs a token.")
        return item, count

    def tokenize(self, text: str) -> EncoderInput:
        text = self._prompt + text
        text = text.lower() if self._lower_case else text
        limit = self._max_tokens
        enough = limit + _TOKENS_BEFORE_A_CUT
        if len(text) > (cut := enough * _CHARACTERS_PER_TOKEN):
            kept = text[:cut] if self.tokenizer.truncation_side == "right" else text[-cut:]
            if len(self._call(kept, enough)["input_ids"]) == enough:
                return EncoderInput(self._call(kept, limit), is_truncated=True)
        arrays = self._call(text, limit + 1)
        if len(arrays["input_ids"]) <= limit:
            return EncoderInput(arrays)
        return EncoderInput(self._call(text, limit), is_truncated=True)

    def _call(self, text: str, max_length: int) -> Arrays:
        with self._lock:
            encoded = self.tokenizer(
                text, truncation=True, max_length=max_length, return_attention_mask=False
            )
        return {name: np.array(values, np.int32) for name, values in encoded.items()}


@dataclass(frozen=True)
class ImageResizer:
    """The preprocessor of images. It travels with one that is too large for its shard."""

    processor: Callable[[], Any]
    limits: MediaLimits

    def encode(
        self, row: RowInput, media: Media | None, byte_budget: int
    ) -> tuple[EncoderInput, int]:
        assert media is not None
        item = EncoderInput(self._arrays(media))
        if (size := item.nbytes) > byte_budget:
            item = EncoderInput(partial(self._arrays, media.without_cache()))
        return item, size

    def _arrays(self, media: Media) -> Arrays:
        from shardwork.inference.media.images.decoding import decode

        return processed(self.processor(), decode(media, self.limits.max_image_pixels).pixels)


def processed(processor: Any, pixels: np.ndarray) -> Arrays:
    short, long = sorted(pixels.shape[:2])
    size = dict(getattr(processor, "size", None) or {})
    if long > _MAX_ASPECT_RATIO * short and size.get("shortest_edge"):
        message = f"One side is over {_MAX_ASPECT_RATIO} times the other, too thin for this model."
        raise RowError("too_large", message)
    try:
        inputs = processor(pixels, input_data_format="channels_last", return_tensors="pt")
    except (ValueError, TypeError, RuntimeError) as error:
        raise RowError("model_error", describe(error)) from error
    return {name: values[0].numpy() for name, values in inputs.items()}

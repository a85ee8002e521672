"""The `clean` step, which normalizes a transcript's `text`."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from shardwork.connectors.errors import SetupError
from shardwork.inference.rows import Answer
from shardwork.inference.steps.base import Step, StepCall, StepContext, StepError, row_by_row
from shardwork.inference.user_code import import_reference

if TYPE_CHECKING:
    import pyarrow as pa

RAW_TEXT = "raw_text"

# Unicode counts these as punctuation, but they are spoken.
_SPOKEN = "#%&@"


def spaces(text: str) -> str:
    """Collapse runs of whitespace, and strip the ends."""
    return " ".join(text.split())


def punctuation(text: str) -> str:
    """Replace punctuation with spaces, except in the likes of "don't", "3.5", "10:30" and "-4"."""
    padded = f" {text}  "
    characters = (
        character if _is_kept(padded[at], character, padded[at + 2 : at + 4]) else " "
        for at, character in enumerate(text)
    )
    return spaces("".join(characters))


def _is_kept(before: str, character: str, after: str) -> bool:
    """Whether `punctuation` keeps a character, given the one before it and the two after it."""
    if character in _SPOKEN or not unicodedata.category(character).startswith("P"):
        return True
    if character in "'\u2019":
        return before.isalnum() and after[0].isalpha()
    begins_number = character in "-." and not before.isalnum() and before != character
    if character == "-" and after[0] == "." and after[1:].isdigit():
        return begins_number
    return after[0].isdigit() and (before.isdigit() or begins_number)


CLEANERS: dict[str, Callable[[str], str]] = {
    "spaces": spaces,
    "punctuation": punctuation,
    "case": str.lower,
    "lower": str.lower,
    "upper": str.upper,
}


class CleanStep(Step):
    """One entry of `clean`. The first keeps the text that it was given as `raw_text`."""

    type: Literal["clean"] = "clean"
    name: str

    @property
    def reference(self) -> str | None:
        return None if self.name in CLEANERS else self.name

    def check(self, context: StepContext) -> Sequence[pa.Field]:
        self._function(context)
        return ()

    def load(self, context: StepContext, threads: int, gpu: bool) -> StepCall:
        function = self._function(context)

        def clean(item: Any, row: Answer) -> Answer:
            if (before := row["text"]) is None:
                return row
            if not isinstance(text := function(before), str):
                raise StepError(f"It gave {type(text).__name__}, not text.")
            raw = before if row[RAW_TEXT] is None else row[RAW_TEXT]
            return {**row, "text": text, RAW_TEXT: raw}

        return row_by_row(clean)

    def _function(self, context: StepContext) -> Any:
        function = CLEANERS.get(self.name) or import_reference(
            context.name, self.name, context.folder, context.import_timeout, context.objects
        )
        if not callable(function):
            raise SetupError(f"clean: {self.name} must be a function from text to text.")
        return function

"""Text normalization: the `clean` steps, which jobs and the server apply to transcripts."""

import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from shardwork.connectors.errors import RowError, SetupError, describe
from shardwork.inference.user_code import import_reference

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


STEPS: dict[str, Callable[[str], str]] = {
    "spaces": spaces,
    "punctuation": punctuation,
    "case": str.lower,
    "lower": str.lower,
    "upper": str.upper,
}


class UserCodeError(RowError):
    """An exception from a model or a function. The row may not be its cause."""


class Cleaner:
    """A job's `clean` steps: built-in ones, and the user's functions, imported from `folder`."""

    def __init__(self, steps: Sequence[str], folder: str) -> None:
        self._steps = [
            (name, STEPS.get(name) or import_reference("clean", name, folder)) for name in steps
        ]
        for name, step in self._steps:
            if not callable(step):
                raise SetupError(f"clean: {name} must be a function from text to text.")

    def __call__(self, answer: dict[str, Any]) -> dict[str, Any]:
        """Return the answer with `text` cleaned, and the original as `raw_text`."""
        text = answer.get("text")
        if not (self._steps and isinstance(text, str)):
            return answer
        for name, step in self._steps:
            try:
                text = step(text)
            except (Exception, SystemExit) as error:
                raise UserCodeError(
                    "model_error", f"clean: {name} failed. {describe(error)}"
                ) from error
            if not isinstance(text, str):
                raise RowError(
                    "model_error", f"clean: {name} gave {type(text).__name__}, not text."
                )
        return {**answer, "text": text, RAW_TEXT: answer["text"]}

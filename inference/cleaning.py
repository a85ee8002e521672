"""The steps of `clean`, which a transcript goes through in a job and in the server alike."""

import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from shardwork.connectors.errors import RowError, SetupError, describe
from shardwork.inference.user_code import import_reference

RAW_TEXT = "raw_text"

# Unicode counts these as punctuation, but they are spoken.
_SPOKEN = "#%&@"


def spaces(text: str) -> str:
    return " ".join(text.split())


def punctuation(text: str) -> str:
    """Keeps the marks in "don't", "3.5", "10:30" and "-4"."""

    def stays(before: str, mark: str, after: str) -> bool:
        if mark in _SPOKEN or not unicodedata.category(mark).startswith("P"):
            return True
        if mark in "'\u2019":
            return before.isalnum() and after[0].isalpha()
        begins_number = mark in "-." and not (
            before.isalnum() or (before in ".-" and mark == before)
        )
        if mark == "-" and after[0] == "." and after[1:].isdigit():
            return begins_number
        return after[0].isdigit() and (before.isdigit() or begins_number)

    padded = f" {text}  "
    around = ((padded[at], mark, padded[at + 2 : at + 4]) for at, mark in enumerate(text))
    return spaces("".join(three[1] if stays(*three) else " " for three in around))


STEPS: dict[str, Callable[[str], str]] = {
    "spaces": spaces,
    "punctuation": punctuation,
    "case": str.lower,
    "lower": str.lower,
    "upper": str.upper,
}


class Cleaner:
    def __init__(self, steps: Sequence[str], folder: str) -> None:
        self._steps = [
            (name, STEPS.get(name) or import_reference("clean", name, folder)) for name in steps
        ]
        if strange := [name for name, step in self._steps if not callable(step)]:
            raise SetupError(f"clean: {strange[0]} must be a function from text to text.")

    def __call__(self, answer: dict[str, Any]) -> dict[str, Any]:
        """With `text` cleaned, and the model's own words as `raw_text`."""
        text = answer.get("text")
        if not (self._steps and isinstance(text, str)):
            return answer
        for name, step in self._steps:
            try:
                text = step(text)
            except (Exception, SystemExit) as error:
                raise RowError("model_error", f"clean: {name} failed. {describe(error)}") from error
            if not isinstance(text, str):
                raise RowError(
                    "model_error", f"clean: {name} gave {type(text).__name__}, not text."
                )
        return {**answer, "text": text, RAW_TEXT: answer["text"]}

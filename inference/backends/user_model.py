"""Calls a user's class with plain dicts and arrays, and checks what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shardwork.inference.media.plain import in_bounded_batches, plain_copy
from shardwork.inference.rows import Answer


@dataclass(frozen=True)
class UserModel:
    """An instance of the user's class, which is given plain dicts and arrays."""

    call: Callable[[list[Any]], Sequence[Answer]]
    batch_size: int

    def __call__(self, items: Sequence[Any]) -> Sequence[Answer]:
        if set(map(type, items)) == {dict}:
            return self._call_checked(list(items))
        answers: list[Answer] = []
        for batch in in_bounded_batches(items):
            answers += self._call_checked([plain_copy(item) for item in batch])
        return answers

    def _call_checked(self, items: list[Any]) -> Sequence[Answer]:
        count = len(items)
        answers = self.call(items)
        if not isinstance(answers, list | tuple) or len(answers) != count:
            got = len(answers) if isinstance(answers, list) else f"a {type(answers).__name__}"
            raise TypeError(f"__call__ must return a list of {count} dicts, and gave {got}")
        return answers

"""Cuts a segment's text where its timed words begin, so that parts of it can be given times."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate, pairwise


def text_by_word(text: str, words: Sequence[str]) -> list[str]:
    """One piece of `text` for each word, with the space before it. Together they are the text.

    The words need not match: a server may leave out their punctuation, or a step may have changed
    the text alone. A piece is then the text at about that place, and may be empty.
    """
    bare = ["".join(word.split()) for word in words]
    if "".join(bare) == "".join(text.split()):
        starts = [match.start() for match in re.finditer(r"\s*\S", text)]
        firsts = list(accumulate(map(len, bare), initial=0))[:-1]
    else:
        tokens = list(re.finditer(r"\s*\S+", text))
        starts = [token.start() for token in tokens]
        firsts = _first_tokens(list(map(_key, words)), [_key(token[0]) for token in tokens])
    starts.append(len(text))
    cuts = [0, *(starts[first] for first in firsts[1:]), len(text)]
    return [text[start:end] for start, end in pairwise(cuts)]


def _first_tokens(words: Sequence[str], tokens: Sequence[str]) -> list[int]:
    firsts: list[int] = []
    for _, start, end, first, last in SequenceMatcher(None, words, tokens).get_opcodes():
        count = end - start
        firsts += [first - (-index * (last - first) // count) for index in range(count)]
    return firsts


def _key(word: str) -> str:
    return re.sub(r"\W", "", word).casefold()

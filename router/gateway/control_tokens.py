"""Keeps a control token that a client spells out, such as `<|im_end|>`, from becoming that token.

A client's text gets a mark inside each such spelling before the template sees it. So every spelling that is
whole afterwards is the template's own.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from router.gateway.vocabulary import Vocabulary

_USUAL_OPENING = "<|"


class ControlTokens:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # A single character has no inside, and a blank may be a model's ordinary one.
        spellings = {each for each in vocabulary.control_spellings.values() if len(each.strip()) > 1}
        self._whole = re.compile(f"({_longest_of(spellings)})")
        # Marking the opening alone also covers a spelling that the template joins from pieces.
        starts = {_USUAL_OPENING if each.startswith(_USUAL_OPENING) else each for each in spellings}
        self._start = re.compile(f"(?=(?:{_longest_of(starts)})).", re.DOTALL)
        # Digits pass unchanged through `tojson`, `trim` and changes of case.
        self._mark = f"{secrets.randbits(96):029}"

    def shield(self, value: Any) -> Any:
        """A JSON value, with marks in all its strings."""
        if isinstance(value, str):
            return self._start.sub(rf"\g<0>{self._mark}", value)
        if isinstance(value, list):
            return [self.shield(item) for item in value]
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        return value

    def unmarked(self, text: str) -> str:
        return text.replace(self._mark, "")

    def tokenize(self, text: str) -> list[int]:
        """Of a rendered prompt."""
        if self._mark not in text:
            return self._vocabulary.tokenize(text)
        tokens: list[int] = []
        for is_marked, parts in groupby(self._whole.split(text), key=lambda part: self._mark in part):
            tokens += self._vocabulary.tokenize_part(
                self.unmarked("".join(parts)), parse_control=not is_marked
            )
        return self._vocabulary.opened(tokens)


def _longest_of(words: Iterable[str]) -> str:
    """As a trie: some vocabularies have thousands, and a plain alternation would try each in turn."""
    branches = []
    words = sorted(words)
    for first, group in groupby(filter(None, words), key=lambda word: word[0]):
        branches.append(re.escape(first) + _longest_of(word[1:] for word in group))
    if not branches:
        return "" if words else "(?!)"
    if words[0] and len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'' if words[0] else '?'}"

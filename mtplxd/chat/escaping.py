"""Special-token escaping: the control tokens that a client's text quotes stay text."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from mtplxd.checkpoints.vocabulary import CUT, Vocabulary
from mtplxd.schema.conversation import PastCall, Turn

# A placeholder in a rendered prompt, which escaping removes from clients' text.
MARK = "\ufdd1"

_BARRED = re.compile("<[|\uff5c].*|.*[|\uff5c]>")


class Escaper:
    """A function that keeps a special token which a user, a tool or a file quotes as plain text.

    It puts a `CUT` inside the token, which hides it from the chat template too.
    """

    def __init__(self, vocabulary: Vocabulary, markup: str) -> None:
        """`markup` is text that names the model's markers, such as its template.

        Not every added token is special: Gemma has tokens for HTML tags, and many for indentation.
        """
        self.special_tokens = {
            text
            for text in vocabulary.added
            if len(text) > 1
            and text.strip("▁ \t\r\n")
            and (
                text in vocabulary.special
                or _BARRED.fullmatch(text)
                or (not text.isalnum() and text in markup)
            )
        }
        # Each match is a token's first character, since tokens may overlap.
        firsts = "".join({re.escape(text[0]) for text in self.special_tokens})
        pattern = f"[{firsts}](?<=(?={_any_of(self.special_tokens)}).)" if firsts else "(?!)"
        self._starts = re.compile(pattern, re.DOTALL)

    def __call__(self, value: Any) -> Any:
        """An escaped copy of a text, a turn, or anything that JSON holds."""
        match value:
            case str():
                return self._starts.sub(lambda first: first[0] + CUT, value.replace(MARK, "\ufffd"))
            case dict():
                return {self(key): self(item) for key, item in value.items()}
            case list() | tuple():
                return type(value)(map(self, value))
            case Turn() | PastCall():
                return replace(value, **self(vars(value)))
        return value


def _any_of(texts: Iterable[str]) -> str:
    """A pattern that branches at each character, since Gemma has thousands of special tokens."""
    ordered = sorted(texts)
    if not ordered or not ordered[0]:
        return ""
    if len(ordered) == 1:
        return re.escape(ordered[0])
    groups = groupby(ordered, lambda text: text[0])
    branches = (re.escape(first) + _any_of(t[1:] for t in group) for first, group in groups)
    return f"(?:{'|'.join(branches)})"

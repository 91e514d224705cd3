"""A tokenizer's vocabulary: text to tokens, each token's bytes, and special-token escaping."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

from mtplxd.schema.conversation import PastCall, Turn

# Marks a place in a text that no token may span. Unicode keeps this code for programs' own use.
CUT = "\ufdd0"
# A placeholder in a rendered prompt, which escaping removes from clients' text.
MARK = "\ufdd1"

_BARRED = re.compile("<[|\uff5c].*|.*[|\uff5c]>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SLICE = 32_768  # characters
_TOKENS_ADDED_BY_A_SLICE = 32  # at most


class Vocabulary:
    """An index of one tokenizer's tokens. Several threads may use it at once."""

    def __init__(self, tokenizer: Any, eos_tokens: Collection[int]) -> None:
        # Not at the top: transformers prints a notice unless mlx-lm was imported first.
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._byte_alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}
        self.tokenizer, self.eos_tokens = tokenizer, eos_tokens
        self._pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
        self.added: dict[str, int] = dict(tokenizer.get_added_vocab())
        special = {*tokenizer.all_special_ids, *eos_tokens}
        with suppress(NotImplementedError):  # Mistral's own tokenizers
            special |= {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special = {text for text, token in self.added.items() if token in special}
        join = tokenizer.convert_tokens_to_string
        self._is_byte_level = join(["a", "Ġ", "b"]) == "a b"
        # Gemma 2 and 3 add their runs of spaces as tokens, with SentencePiece's ▁.
        self._bytes = {
            token: text.encode()
            for text, token in self.added.items()
            if self._is_byte_level or text.strip("▁")
        }
        self._bytes |= dict.fromkeys(eos_tokens, b"")
        # SentencePiece models open a text with a space that is no part of it.
        self.has_opening_space: bool = join(["▁a"]) == "a"
        # The first call may reconfigure the tokenizer, which fails while another is running.
        self._newline = self.encode("\n")

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The tokens of a text, in which each `CUT` ends a token and is itself left out."""
        first, *rest = text.split(CUT)
        tokens = self._encode(first, add_special_tokens)
        known = {piece: self._encode_midway(piece) for piece in set(rest)}
        tokens += chain.from_iterable(known[piece] for piece in rest)
        opening = self.tokenizer.bos_token_id
        # The text brought the token that the tokenizer adds.
        return tokens[1:] if add_special_tokens and tokens[:2] == [opening] * 2 else tokens

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(
            self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    def _encode_midway(self, text: str) -> list[int]:
        """Encode a part of a text, without the space that SentencePiece puts before a whole one."""
        if not self._is_byte_level:
            tokens = self._encode("\n" + text)
            if tokens[: len(self._newline)] == self._newline:
                return tokens[len(self._newline) :]
        return self._encode(text)

    def estimate_if_over(self, text: str, limit: int) -> int | None:
        """The rough length of a text that is surely over `limit` tokens, judged by its start."""
        if len(text) >= max(_SLICE, 5 * limit):
            count = 0
            for slices, end in enumerate(range(_SLICE, len(text) + _SLICE, _SLICE), 1):
                count += len(self.encode(text[end - _SLICE : end]))
                if count - slices * _TOKENS_ADDED_BY_A_SLICE > limit:
                    return count * len(text) // min(end, len(text))
        return None

    def name_of(self, token: int) -> str:
        return str(self._pieces.get(token, ""))

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes: none for an end token, or for a row that pads the vocabulary."""
        if token not in self._bytes:
            self._bytes[token] = self._decode(self._pieces.get(token, ""))
        return self._bytes[token]

    def _decode(self, piece: str) -> bytes:
        if self._is_byte_level:
            if all(letter in self._byte_alphabet for letter in piece):
                return bytes(self._byte_alphabet[letter] for letter in piece)
            return piece.encode()
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()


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

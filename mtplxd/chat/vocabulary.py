"""Text to tokens, and each token's exact bytes."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from typing import Any

# A noncharacter: Unicode keeps these for a program's own use.
CUT = "\ufdd0"

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SLICE = 32_768  # characters
_TOKENS_ADDED_BY_A_SLICE = 32  # at most


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a visible byte as itself, and the others from U+0100 up."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    hidden = sorted(set(range(256)) - visible)
    return {chr(b): b for b in visible} | {chr(0x100 + i): b for i, b in enumerate(hidden)}


class Vocabulary:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Any, eos_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
        self.added: dict[str, int] = dict(tokenizer.get_added_vocab())
        special = {*tokenizer.all_special_ids, *eos_tokens}
        with suppress(NotImplementedError):  # Mistral's own tokenizers
            special |= {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special = {text for text, token in self.added.items() if token in special}
        join = tokenizer.convert_tokens_to_string
        self._alphabet = _byte_level_alphabet() if join(["a", "Ġ", "b"]) == "a b" else None
        # Gemma 2 and 3 add their runs of spaces as tokens, in SentencePiece's spelling.
        self._bytes = {
            token: text.encode()
            for text, token in self.added.items()
            if self._alphabet or text.strip("▁")
        }
        self._bytes |= dict.fromkeys(eos_tokens, b"")
        # SentencePiece models open a text with a space that is no part of it.
        self.has_opening_space: bool = join(["▁a"]) == "a"
        # The first call may reconfigure the tokenizer, which fails while another is running.
        self._newline = self.encode("\n")

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """No token spans a `CUT`, and the cut itself is left out."""
        first, *rest = text.split(CUT)
        tokens = self._encode(first, add_special_tokens)
        known = {piece: self._encode_midway(piece) for piece in set(rest)}
        tokens += chain.from_iterable(known[piece] for piece in rest)
        opening = self._tokenizer.bos_token_id
        # The text brought the token that the tokenizer adds.
        return tokens[1:] if add_special_tokens and tokens[:2] == [opening] * 2 else tokens

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(
            self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    def _encode_midway(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        if self._alphabet is None:
            tokens = self._encode("\n" + text)
            if tokens[: len(self._newline)] == self._newline:
                return tokens[len(self._newline) :]
        return self._encode(text)

    def encode_within(self, text: str, limit: int, *, add_special_tokens: bool) -> list[int] | int:
        """The tokens or, of a text that is surely over `limit`, an estimate of their number.

        Not much more than `limit` tokens are ever encoded.
        """
        if len(text) >= max(_SLICE, 5 * limit):
            count = 0
            for slices, end in enumerate(range(_SLICE, len(text) + _SLICE, _SLICE), 1):
                count += len(self.encode(text[end - _SLICE : end]))
                if count - slices * _TOKENS_ADDED_BY_A_SLICE > limit:
                    return count * len(text) // min(end, len(text))
        return self.encode(text, add_special_tokens=add_special_tokens)

    def name_of(self, token: int) -> str:
        return str(self._pieces.get(token, ""))

    def bytes_of(self, token: int) -> bytes:
        """Empty for an end token, and for the rows that pad a model's vocabulary."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(self._pieces.get(token, ""))
        return self._bytes[token]

    def _spell(self, piece: str) -> bytes:
        if self._alphabet is not None:
            if all(letter in self._alphabet for letter in piece):
                return bytes(self._alphabet[letter] for letter in piece)
            return piece.encode()
        if match := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()

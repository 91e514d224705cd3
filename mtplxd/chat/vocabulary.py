"""Text to tokens, and each token's exact bytes."""

import re
from collections.abc import Collection
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SLICE = 32_768  # characters
_TOKENS_ADDED_BY_A_CUT = 32  # at most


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
        self._bytes = {token: text.encode() for text, token in self.added.items()}
        self._bytes |= dict.fromkeys(eos_tokens, b"")
        join = tokenizer.convert_tokens_to_string
        self._alphabet = _byte_level_alphabet() if join(["a", "Ġ", "b"]) == "a b" else None
        # SentencePiece models open a text with a space that is no part of it.
        self.has_opening_space: bool = join(["▁a"]) == "a"
        # The first call may reconfigure the tokenizer, which fails while another is running.
        self.encode("")

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(
            self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether the text has over `limit` tokens, without encoding much more than that many."""
        if len(text) < max(_SLICE, 5 * limit):
            return False
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self.encode(text[start : start + _SLICE])) - _TOKENS_ADDED_BY_A_CUT
            if count > limit:
                return True
        return False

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

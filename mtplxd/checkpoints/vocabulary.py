"""A tokenizer's vocabulary: text to tokens, and each token's bytes."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from typing import Any

# Marks a place in a text that no token may span. Unicode keeps this code for programs' own use.
CUT = "\ufdd0"

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_ANCHOR = "\0"  # No tokenizer joins it to the text after it, as some do a newline.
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
        self._anchor = self.encode(_ANCHOR)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The tokens of a text, in which each `CUT` ends a token and is itself left out."""
        first, *rest = text.split(CUT)
        tokens = self._encode(first, add_special_tokens)
        known = {piece: self.encode_midway(piece) for piece in set(rest)}
        tokens += chain.from_iterable(known[piece] for piece in rest)
        opening = self.tokenizer.bos_token_id
        # The text brought the token that the tokenizer adds.
        return tokens[1:] if add_special_tokens and tokens[:2] == [opening] * 2 else tokens

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(
            self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )

    def encode_midway(self, text: str) -> list[int]:
        """Encode a part of a text, without the space that SentencePiece puts before a whole one."""
        if not self._is_byte_level:
            tokens = self._encode(_ANCHOR + text)
            if tokens[: len(self._anchor)] == self._anchor:
                return tokens[len(self._anchor) :]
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

    def spelling_of(self, token: int) -> bytes:
        """A token's bytes in a prompt, where an end token has its name."""
        return self.bytes_of(token) or self.name_of(token).encode()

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

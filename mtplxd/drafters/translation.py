"""Translation between the vocabularies of a target and of a draft model, by way of bytes.

A "token" is the target's, and a "piece" is a token of the draft model.
"""

import re
from collections.abc import Sequence
from typing import Any

from mtplxd.checkpoints.vocabulary import Vocabulary

# Bytes that are no part of a whole character, as `surrogateescape` spells them.
_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")


class _Side:
    """One of the two vocabularies."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.eos: set[int] = set(tokenizer.eos_token_ids)
        self.vocabulary = vocabulary = Vocabulary(tokenizer, self.eos)
        self.controls = {vocabulary.added[text] for text in vocabulary.special} | self.eos
        # Of two spellings, such as a letter and its byte, the tokenizer uses the later.
        self.ids = {vocabulary.bytes_of(n): n for n in range(size) if n not in self.controls}
        self.ids.pop(b"", None)
        self.opens_turn = self._turn_opener(tokenizer)

    def encode(self, data: bytes) -> list[int]:
        """The tokens of bytes from the middle of a text, which may start or end in a character."""
        ids: list[int] = []
        for index, text in enumerate(_STRAY_BYTES.split(data.decode(errors="surrogateescape"))):
            if index % 2 == 0:
                ids += self.vocabulary.encode_midway(text) if text else []
            elif (stray := text.encode(errors="surrogateescape")) in self.ids:
                ids.append(self.ids[stray])
            else:
                ids += [self.ids[byte] for n in stray if (byte := bytes([n])) in self.ids]
        return ids

    def _turn_opener(self, tokenizer: Any) -> int | None:
        """The control token with which the chat template opens a reply."""
        messages = [{"role": "user", "content": "Hello"}]
        try:
            before, after = (
                tokenizer.apply_chat_template(messages, add_generation_prompt=add, tokenize=False)
                for add in (False, True)
            )
        except Exception:  # A template may be absent, or raise whatever it likes.
            return None
        opening = self.vocabulary.encode(after.removeprefix(before))
        return next((token for token in opening if token in self.controls), None)


class Translation:
    """Tokens to pieces for the draft model to read, and its drafted pieces to tokens.

    `columns` gives each piece a place among the target's logits, or -1 if it is never drafted. A
    piece takes the place, and so the noise, of the token with its bytes, or of its first token.
    """

    def __init__(self, target: Any, target_size: int, drafter: Any, drafter_size: int) -> None:
        self._target, self._drafter = _Side(target, target_size), _Side(drafter, drafter_size)
        self._size = target_size
        self._pieces: dict[int, list[int]] = self._control_pieces()
        places = {
            n: self._target.ids[data]
            for data, n in self._drafter.ids.items()
            if data in self._target.ids
        }
        if self._drafter.eos and (end := target.eos_token_id) is not None:
            places[min(self._drafter.eos, key=lambda n: n != drafter.eos_token_id)] = end
        taken = {*places.values(), *self._target.controls}
        unused = (n for n in reversed(range(target_size)) if n not in taken)
        for data, piece in self._drafter.ids.items():
            if piece not in places:
                first = next(iter(self._target.encode(data)), None)
                place = next(unused, None) if first is None or first in taken else first
                if place is not None:
                    places[piece] = place
                    taken.add(place)
        self.columns = [places.get(piece, -1) for piece in range(drafter_size)]
        self._piece_at = {place: piece for piece, place in places.items()}

    def to_pieces(self, tokens: Sequence[int]) -> list[int]:
        """Each token is translated alone, so the pieces of a prefix are a prefix of the pieces."""
        for token in set(tokens) - self._pieces.keys():
            data = self._target.vocabulary.bytes_of(token)
            same = self._drafter.ids.get(data)
            pieces = self._drafter.encode(data) if same is None else [same]
            # Control tokens without a counterpart, and padding, become a line's end.
            is_text = pieces and token not in self._target.controls
            self._pieces[token] = pieces if is_text else self._drafter.encode(b"\n")
        return [piece for token in tokens for piece in self._pieces[token]]

    def piece_at(self, column: int) -> int:
        return self._piece_at.get(column, 0)

    def to_tokens(
        self, columns: Sequence[int], margins: Sequence[float]
    ) -> tuple[list[int], list[float]]:
        """The target's own tokens for the text of the pieces that were sampled at these columns."""
        text_count = next(
            (n for n, c in enumerate(columns) if c in self._target.controls), len(columns)
        )
        texts = [self._drafter.vocabulary.bytes_of(self.piece_at(c)) for c in columns[:text_count]]
        tokens = [t for t in self._target.encode(b"".join(texts)) if t < self._size]
        # A token is as sure as the least sure piece that it takes bytes from.
        by_byte = [margin for text, margin in zip(texts, margins, strict=False) for _ in text]
        own, start = [], 0
        for token in tokens:
            stop = start + len(self._target.vocabulary.bytes_of(token))
            own.append(min(by_byte[start:stop], default=0.0))
            start = stop
        end = slice(text_count, text_count + 1)  # the end token, if it was drafted
        return [*tokens, *columns[end]], [*own, *margins[end]]

    def _control_pieces(self) -> dict[int, list[int]]:
        ours, theirs = self._drafter, self._target
        pieces = {token: [min(ours.eos)] for token in theirs.eos if ours.eos}
        if theirs.opens_turn is not None and ours.opens_turn is not None:
            pieces[theirs.opens_turn] = [ours.opens_turn]
        for text, token in theirs.vocabulary.added.items():
            if text in ours.vocabulary.special:
                pieces[token] = [ours.vocabulary.added[text]]
        return pieces

"""One file of the disk cache: which text it serves, and the arrays that it holds.

A file is the length of a JSON header, the header, the arrays, and a checksum of its name and all of
that. The name is a digest of the model's key and the header's record, so no file can pass for
another's.
"""

import hashlib
import json
import math
import os
import re
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from mtplxd.engine.prefix_cache import Tokens

FORMAT_VERSION = 1  # Raise it with any change to a file, or to what a cache exports or computes.
# Every version must keep this form, by which they all share one budget.
NAME = re.compile(r"(?P<key>[0-9a-f]+)-(?P<start>[0-9]+)-[0-9a-f]+\.piece")

_LENGTH_BYTES, _CHECKSUM_BYTES, _ALIGNMENT = 4, 16, 64
_MOST_HEADER_BYTES = 2**24

# Rows of either cache, or a snapshot after a first message or after a conversation's latest turn.
Kind = Literal["trunk", "drafter", "opening", "turn"]
Piece = dict[str, NDArray[Any]]  # contiguous arrays, by name


class DamagedError(Exception):
    pass


@dataclass(frozen=True)
class Record:
    """Rows `start` to `stop` of a cache, or a snapshot at `stop`."""

    key: str  # of the model and the format
    kind: Kind
    start: int
    stop: int
    before: str  # the digest of the text up to `start`
    text: str  # its tokens as `spell` gives them, with one past `stop` if a row may depend on that
    drafter_rows: int = 0  # that a snapshot goes with

    @property
    def tokens(self) -> Tokens:
        return np.frombuffer(bytes.fromhex(self.text), np.int32)

    @cached_property
    def name(self) -> str:
        identity = hashlib.sha256(json.dumps(astuple(self)).encode()).hexdigest()[:32]
        return f"{self.key}-{self.start}-{identity}.piece"


def spell(tokens: Tokens) -> str:
    return tokens.tobytes().hex()


def digest(tokens: Tokens) -> str:
    return hashlib.sha256(tokens.data).hexdigest()


def encode(record: Record, piece: Piece) -> list[memoryview]:
    """A file's content, in parts that share the arrays' memory."""
    layout = [(name, array.dtype.str, array.shape) for name, array in piece.items()]
    header = json.dumps([astuple(record), layout]).encode()
    contents = [memoryview(len(header).to_bytes(_LENGTH_BYTES, "little") + header)]
    contents += [array.reshape(-1).view(np.uint8).data for array in piece.values()]
    parts = []
    for content in contents:
        parts += [content, memoryview(bytes(-len(content) % _ALIGNMENT))]
    return [*parts, memoryview(_checksum(record, parts))]


def read_record(path: Path) -> Record:
    """From the header alone. Raises OSError or DamagedError."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = file.read(min(length, _MOST_HEADER_BYTES))
    try:
        record = Record(*json.loads(header)[0])
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise DamagedError("its header is unreadable") from error
    if record.name != path.name:
        raise DamagedError("its header does not fit its name")
    return record


def read_piece(path: Path, record: Record) -> Piece:
    """Raises OSError or DamagedError."""
    with path.open("rb") as file:
        content = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
        content = content[: file.readinto(content.data)]
    body, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:].tobytes()
    if _checksum(record, [body.data]) != checksum:
        raise DamagedError("its checksum is wrong")
    end = _LENGTH_BYTES + int.from_bytes(body[:_LENGTH_BYTES].tobytes(), "little")
    piece = {}
    for name, dtype, shape in json.loads(body[_LENGTH_BYTES:end].tobytes())[1]:
        start = end + -end % _ALIGNMENT
        piece[name] = np.frombuffer(body, dtype, math.prod(shape), start).reshape(shape)
        end = start + piece[name].nbytes
    return piece


def _checksum(record: Record, parts: list[memoryview]) -> bytes:
    running = xxhash.xxh3_128(record.name.encode())
    for part in parts:
        running.update(part)
    return running.digest()

"""The files of the disk cache: which text each serves, what it holds, and an index of them.

A file is safetensors, with its record as metadata, and a checksum of all else at its end.
The name is a digest of the record, which holds the model's key, so no file can pass for another's.
"""

import hashlib
import json
import re
import sys
import threading
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from mtplxd.engine.kv.prefix_cache import Tokens, shared_length

FORMAT_VERSION = 2  # Raise it with any change to a file, or to what a cache exports or computes.
# Every version must keep this form, by which they all share one budget.
NAME = re.compile(r"(?P<key>[0-9a-f]+)-(?P<start>[0-9]+)-[0-9a-f]+\.piece")
# Tensors lie in order of width and then of name, so this one ends the file.
_CHECKSUM, _CHECKSUM_BYTES = "~checksum", 16

# Rows of either cache, or a snapshot after a first message or after a conversation's latest turn.
Kind = Literal["target", "drafter", "opening", "turn"]
Piece = dict[str, NDArray[Any]]  # contiguous arrays, by name


class DamagedError(Exception):
    """A file whose content is not what its name says."""


@dataclass(frozen=True)
class Record:
    """Rows `start` to `stop` of a cache, or a snapshot at `stop`."""

    key: str  # the model's and the format's
    kind: Kind
    start: int
    stop: int
    before: str  # the digest of its client, and of the text up to `start`
    text: str  # its tokens as `spell` gives them, with one past `stop` if a row may depend on that
    drafter_rows: int = 0  # the drafter's rows that a snapshot goes with

    @property
    def tokens(self) -> Tokens:
        return np.frombuffer(bytes.fromhex(self.text), np.int32)

    @cached_property
    def name(self) -> str:
        identity = hashlib.sha256(json.dumps(astuple(self)).encode()).hexdigest()[:32]
        return f"{self.key}-{self.start}-{identity}.piece"


def spell(tokens: Tokens) -> str:
    return tokens.tobytes().hex()


def digest(tokens: Tokens, client: str) -> str:
    return hashlib.sha256(client.encode() + tokens.tobytes()).hexdigest()


def encode(record: Record, piece: Piece) -> bytes:
    blank = {_CHECKSUM: np.zeros(_CHECKSUM_BYTES, np.uint8)}
    body = memoryview(save(piece | blank, {"record": json.dumps(astuple(record))}))[
        :-_CHECKSUM_BYTES
    ]
    return b"".join([body, _checksum(record, body)])


def read_record(path: Path) -> Record:
    """A file's record, from its header alone. Raises OSError or DamagedError."""
    try:
        with safe_open(path, "numpy") as file:
            record = Record(*json.loads(file.metadata()["record"]))
    except (SafetensorError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise DamagedError("its header is unreadable") from error
    if record.name != path.name:
        raise DamagedError("its header does not fit its name")
    return record


def read_piece(path: Path, record: Record) -> Piece:
    """A file's arrays. Raises OSError or DamagedError."""
    content = path.read_bytes()
    if _checksum(record, memoryview(content)[:-_CHECKSUM_BYTES]) != content[-_CHECKSUM_BYTES:]:
        raise DamagedError("its checksum is wrong")
    return {name: array for name, array in sorted(load(content).items()) if name != _CHECKSUM}


def _checksum(record: Record, body: memoryview) -> bytes:
    running = xxhash.xxh3_128(record.name.encode())
    running.update(body)
    return running.digest()


_ROW_KINDS: tuple[Kind, Kind] = "target", "drafter"


class Link(NamedTuple):
    """A record that serves a text up to `stop`, which may lie before its own end."""

    record: Record
    stop: int


class Index:
    """One model's records, by the tokens before them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._named: dict[str, Record] = {}
        self._following: dict[int, dict[str, list[Record]]] = {}  # by `start`, then by `before`

    def names(self) -> set[str]:
        with self._lock:
            return set(self._named)

    def add(self, record: Record) -> None:
        with self._lock:
            if self._named.setdefault(record.name, record) is record:
                siblings = self._following.setdefault(record.start, {})
                siblings.setdefault(record.before, []).append(record)

    def forget(self, name: str) -> None:
        with self._lock:
            if record := self._named.pop(name, None):
                siblings = self._following[record.start]
                siblings[record.before].remove(record)
                if not siblings[record.before]:
                    del siblings[record.before]
                if not siblings:
                    del self._following[record.start]

    def along(self, tokens: Tokens, client: str) -> list[Link]:
        """The records that start from a prefix of this text, in order, and how far each agrees."""
        found: list[Record] = []
        running, hashed = hashlib.sha256(client.encode()), 0
        with self._lock:
            for start in sorted(each for each in self._following if each <= len(tokens)):
                running.update(tokens[hashed:start].data)
                hashed = start
                found += self._following[start].get(running.hexdigest(), ())
        return [Link(record, _reach(record, tokens)) for record in found]


def chain(links: list[Link], kind: Kind, most: int) -> list[Link]:
    """Few links that give a cache's rows from the first on, as far as they go, or to `most`."""
    chosen: list[Link] = []
    for link in links:
        start, reached = link.record.start, rows(chosen)
        if start > reached or reached >= most:
            break
        if link.record.kind == kind and link.stop > reached:
            while chosen and start <= rows(chosen[-2:-1]):  # It makes the last one needless.
                chosen.pop()
            chosen.append(Link(link.record, min(link.stop, most)))
    return chosen


def snapshots(links: list[Link], *, needs_drafter: bool) -> list[Link]:
    """The snapshots of the text's prefixes whose rows are stored too, the longest last."""
    target, drafter = (rows(chain(links, kind, sys.maxsize)) for kind in _ROW_KINDS)
    whole = [
        link
        for link in links
        if link.record.kind not in _ROW_KINDS
        and link.stop == link.record.stop <= target
        and (link.record.drafter_rows <= drafter or not needs_drafter)
    ]
    return sorted(whole, key=lambda link: link.stop)


def rows(links: list[Link]) -> int:
    return links[-1].stop if links else 0


def _reach(record: Record, tokens: Tokens) -> int:
    own = record.tokens
    return record.stop - (len(own) - shared_length(own, tokens[record.start :]))

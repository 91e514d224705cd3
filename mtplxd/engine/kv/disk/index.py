"""Which of a model's stored records serve a text. Any thread may use it."""

import hashlib
import sys
import threading
from typing import NamedTuple

from mtplxd.engine.kv.disk.records import Kind, Record
from mtplxd.engine.kv.prefix_cache import Tokens, shared_length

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

    def along(self, tokens: Tokens) -> list[Link]:
        """The records that start from a prefix of this text, in order, and how far each agrees."""
        found: list[Record] = []
        running, hashed = hashlib.sha256(), 0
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

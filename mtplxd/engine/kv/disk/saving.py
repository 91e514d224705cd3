"""Brings the disk up to date with the prefix cache, while the engine has nothing else to do.

The engine's thread only copies out a piece at a time. Another thread does all that touches a file.
"""

import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from math import inf
from typing import TypeVar
from weakref import WeakKeyDictionary

import structlog

from mtplxd.engine.kv.cache_pool import CachePool
from mtplxd.engine.kv.disk.layout import Layout, pack
from mtplxd.engine.kv.disk.records import Kind, Link, Record, chain, digest, rows, snapshots, spell
from mtplxd.engine.kv.disk.store import Store
from mtplxd.engine.kv.prefix_cache import Entry, shared_length
from mtplxd.engine.sequence import SequenceState
from mtplxd.models.protocols import Cache

_QUIET_SECONDS, _AWAY_SECONDS = 1.0, 300.0
# A snapshot can be as large as thousands of rows. So between turns, one is written only if a crash
# would lose many tokens, and once the user is away if it spares a few.
_MANY_TOKENS, _FEW_TOKENS = 2048, 64
_POLL_SECONDS = 0.002
_KEPT_TURNS = 2  # The latest may be an aside, such as a request for a title.

Result = TypeVar("Result")

log = structlog.get_logger()


@dataclass
class _Note:
    """What the saver knows of one entry of the prefix cache."""

    kind: Kind
    request: int
    anchor: int  # the length that its conversation's next turn is sure to start with
    used: int
    # The lowest `least_gain`, in tokens, with which a save was tried. 0: nothing is left to save.
    tried_with: float = inf


class _InterruptedError(Exception):
    """A save that stopped because the engine has work."""


class Saver:
    """Writes entries of the prefix cache to the store."""

    def __init__(
        self, store: Store, layout: Layout, caches: CachePool, size: Callable[[int], int]
    ) -> None:
        self._store, self._layout, self._caches, self._size = store, layout, caches, size
        self._notes: WeakKeyDictionary[Entry, _Note] = WeakKeyDictionary()
        self._writer = ThreadPoolExecutor(1, "mtplxd-disk-writer")
        self._interrupted: Callable[[], bool] = bool
        self._trouble = ""

    def note(self, entry: Entry, sequence: SequenceState, *, is_last: bool) -> None:
        """Mark an entry for saving, if a later turn or conversation will want it."""
        length, boundaries = len(entry.tokens), sequence.boundaries
        anchor = max(boundaries, default=len(sequence.prompt) - 1)
        if is_last or length == anchor:
            anchor = min(anchor, length)  # of a prompt that was cut short
            self._notes[entry] = _Note("turn", sequence.number, anchor, time.time_ns())
        elif length == min(boundaries, default=0):
            self._notes[entry] = _Note("opening", sequence.number, length, time.time_ns())

    def save(
        self, entries: Collection[Entry], idle: float, interrupted: Callable[[], bool]
    ) -> bool:
        """Write what is due after so many idle seconds, the latest request's first.

        Says whether it got to the end.
        """
        if idle < _QUIET_SECONDS:
            return False
        self._interrupted = interrupted
        least_gain = _MANY_TOKENS if idle < _AWAY_SECONDS else _FEW_TOKENS
        noted = {entry: self._notes[entry] for entry in entries if entry in self._notes}
        for entry in sorted(noted, key=lambda each: (-noted[each].request, len(each.tokens))):
            note = noted[entry]
            if note.tried_with <= least_gain:
                continue
            try:
                is_done = self._is_outdated(entry, noted) or self._save(entry, note, least_gain)
            except _InterruptedError:
                return False
            except Exception as error:
                self.report(error)
                is_done = False
            note.tried_with = 0 if is_done else least_gain
        return True

    def report(self, error: Exception) -> None:
        """Log a failure once for each cause, as a full disk stays full."""
        if (trouble := getattr(error, "strerror", None) or str(error)) != self._trouble:
            self._trouble = trouble
            reason, is_odd = f"{self._store.folder}: {trouble}", not isinstance(error, OSError)
            log.warning("the disk cache cannot be written", reason=reason, exc_info=is_odd)

    def _is_outdated(self, entry: Entry, noted: dict[Entry, _Note]) -> bool:
        """Whether enough later turns of its conversation make its snapshot needless."""
        note, later = noted[entry], set[int]()
        if not self._layout.has_snapshots or note.kind != "turn":
            return False
        for other, theirs in noted.items():
            is_later = theirs.request > note.request and theirs.anchor > note.anchor
            is_later &= other.client == entry.client
            if is_later and shared_length(entry.tokens, other.tokens) >= note.anchor:
                later.add(theirs.request)
                if len(later) == _KEPT_TURNS:
                    return True
        return False

    def _save(self, entry: Entry, note: _Note, least_gain: int) -> bool:
        """Save one entry. Returns whether nothing of it is left to save."""
        store, tokens, state = self._store, entry.tokens, self._caches[entry.cache]
        links = self._wait(self._writer.submit(self._renew, entry, note.used))
        caches: dict[Kind, Cache] = {"target": state.target}
        if self._layout.stores_drafter and state.drafter and state.drafter.cache:
            caches["drafter"] = state.drafter.cache
        if self._layout.has_snapshots:
            gain = self._gain(caches, links)
            nbytes = min(state.nbytes, self._size(len(tokens)))  # It may share longer arrays.
            if gain < _FEW_TOKENS or nbytes > store.budget:  # A part would be of no use.
                return True
            if gain < least_gain and note.kind == "turn":
                return False
        rest = state.drafter.export_rest() if state.drafter else []
        if not self._write_rows(caches, entry, links, note.used):
            return True
        if self._layout.has_snapshots:
            record = self._record(note.kind, entry, note.anchor, len(tokens), caches)
            piece = pack(rest=rest, **{kind: each.export_rest() for kind, each in caches.items()})
            if self._wait(self._writer.submit(store.add, record, piece, note.used)):
                turns = [link.record for link in links if link.record.kind == "turn"]
                earlier = [each for each in turns if each.start < note.anchor]
                self._wait(self._writer.submit(store.touch, earlier, 0))
        self._trouble = ""
        return True

    def _gain(self, caches: dict[Kind, Cache], links: list[Link]) -> int:
        """The tokens that a snapshot would spare the target or a draft model."""
        stored = snapshots(links, needs_drafter=self._layout.needs_drafter)
        had = {"target": rows(stored), "drafter": stored[-1].record.drafter_rows if stored else 0}
        return max(cache.offset - had[kind] for kind, cache in caches.items())

    def _renew(self, entry: Entry, used: int) -> list[Link]:
        """On the writer's thread: count what is stored of a text as used, and return it."""
        self._store.refresh()
        links, length = self._store.index.along(entry.tokens, entry.client), len(entry.tokens)
        serving = [*chain(links, "target", length), *chain(links, "drafter", length)]
        stored = snapshots(links, needs_drafter=self._layout.needs_drafter)
        serving += [link for link in stored if link is stored[-1] or link.record.kind == "opening"]
        self._store.touch([link.record for link in serving], used)
        return self._store.index.along(entry.tokens, entry.client)

    def _write_rows(
        self, caches: dict[Kind, Cache], entry: Entry, links: list[Link], used: int
    ) -> bool:
        """Write missing rows in order, so that an interrupted save leaves a usable prefix."""
        size, writing = self._layout.piece_rows, None
        missing = sorted(
            (start, kind)
            for kind, cache in caches.items()
            for start in range(rows(chain(links, kind, cache.offset)), cache.offset, size)
        )
        for start, kind in missing:
            stop = min(start + size, caches[kind].offset)
            piece = pack(rows=caches[kind].export_rows(start, stop))
            if writing and not self._wait(writing):
                return False
            record = self._record(kind, entry, start, stop, {})
            writing = self._writer.submit(self._store.add, record, piece, used)
        return not writing or self._wait(writing)

    def _record(
        self, kind: Kind, entry: Entry, start: int, stop: int, caches: dict[Kind, Cache]
    ) -> Record:
        # A head's row pairs a hidden state with the token after it.
        own = spell(entry.tokens[start : stop + (kind == "drafter")])
        drafted = caches["drafter"].offset if "drafter" in caches else 0
        before = digest(entry.tokens[:start], entry.client)
        return Record(self._store.key, kind, start, stop, before, own, drafted)

    def _wait(self, job: Future[Result]) -> Result:
        """Wait for the writer. An abandoned job finishes by itself, before any later one."""
        while not self._interrupted():
            if wait([job], _POLL_SECONDS).done:
                return job.result()
        raise _InterruptedError

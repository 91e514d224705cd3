"""The disk cache as the KV cache manager sees it: finding a stored cache, and restoring that."""

import hashlib
from collections import Counter, deque
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from itertools import islice
from time import perf_counter

import mlx.core as mx
import structlog

from mtplxd.engine.kv.cache_pool import CachePool, SequenceCache
from mtplxd.engine.kv.disk.layout import Layout, unpack
from mtplxd.engine.kv.disk.records import FORMAT_VERSION, Link, Piece, chain, rows, snapshots
from mtplxd.engine.kv.disk.saving import Saver
from mtplxd.engine.kv.disk.store import Store
from mtplxd.engine.kv.prefix_cache import Tokens
from mtplxd.models.protocols import LoadedModel
from mtplxd.paths import TAG_LENGTH, state_dir
from mtplxd.settings import Settings

_READ_AHEAD = 4  # pieces, which bounds both the memory and the time between two steps
_LEAST_GAIN = 16  # tokens
_SPEED_UP = 16  # Restoring a token is taken to be this much faster than computing it.


class RestoreError(Exception):
    """A failed restore. The cache is unusable, and the faulty record is not offered again."""


def links_to_restore(
    links: list[Link], layout: Layout, most: int, *, with_drafter: bool
) -> list[Link]:
    """The records that make the longest cache of at most `most` tokens. The last ends with it."""
    stored = [
        link for link in snapshots(links, needs_drafter=layout.needs_drafter) if link.stop <= most
    ]
    if layout.has_snapshots:
        length, drafted = rows(stored), stored[-1].record.drafter_rows if stored else 0
    else:
        length = rows(chain(links, "target", most))
        drafted = rows(chain(links, "drafter", length))
        length = drafted if layout.needs_drafter else length
    drafter = chain(links, "drafter", drafted if with_drafter else 0)
    drafter = drafter if rows(drafter) == drafted else []  # A draft model can prefill again.
    return [*drafter, *chain(links, "target", length), *stored[-1:]]


class Restore:
    """One restore under way. Another thread reads the files."""

    def __init__(
        self, store: Store, reader: Executor, links: list[Link], token_ids: list[int]
    ) -> None:
        self.length = rows(links)
        self._store, self._reader = store, reader
        self._token_ids = token_ids[: self.length]
        self._links = deque(links)
        self._reading: deque[Future[Piece]] = deque()
        self._restored = Counter[str]()  # rows, of either cache

    def advance(self, state: SequenceCache, patience: float) -> bool:
        """Apply what has been read, waiting this long for more. Returns whether all is done."""
        deadline, link = perf_counter() + patience, self._links[0]
        try:
            self._read_ahead()
            for _ in range(len(self._links) if patience else _READ_AHEAD):
                if not wait([self._reading[0]], max(deadline - perf_counter(), 0)).done:
                    break
                link = self._links.popleft()
                self._apply(state, link, self._reading.popleft().result())
                self._read_ahead()
                if not self._links or (patience and perf_counter() > deadline):
                    break
        except Exception as error:
            self._store.discard(link.record.name, error)
            raise RestoreError from None
        return not self._links

    def _read_ahead(self) -> None:
        for link in islice(self._links, len(self._reading), _READ_AHEAD):
            self._reading.append(self._reader.submit(self._store.read, link.record))

    def _apply(self, state: SequenceCache, link: Link, piece: Piece) -> None:
        drafter, record, rest = state.drafter, link.record, None
        own = drafter.cache if drafter else None
        if record.kind in ("target", "drafter"):
            cache = state.target if record.kind == "target" else own
            assert cache
            cache.reserve(self.length)
            done = self._restored[record.kind]
            wanted = slice(done - record.start, link.stop - record.start)
            cache.restore_rows(unpack(piece, "rows", wanted))
            self._restored[record.kind] = link.stop
        else:
            state.target.restore_rest(unpack(piece, "target"), record.stop)
            if own and self._restored["drafter"] == record.drafter_rows > 0:
                own.restore_rest(unpack(piece, "drafter"), record.drafter_rows)
            rest = unpack(piece, "rest")
        if drafter and not self._links:
            drafter.restore_rest(self._token_ids, rest)
        mx.eval(state.arrays())


log = structlog.get_logger()


class DiskCache:
    """The stored caches of one loaded model. Used only on the engine's thread."""

    def __init__(self, model: LoadedModel, caches: CachePool, settings: Settings) -> None:
        key = hashlib.sha256(f"{FORMAT_VERSION} {model.cache_key}".encode()).hexdigest()[:32]
        key = model.cache_key[:TAG_LENGTH] + key
        self._store = Store(state_dir() / "prefixes", key, settings.disk_cache_bytes)
        self._layout = Layout.of(model)
        self._reader = ThreadPoolExecutor(1, "mtplxd-disk-reader")
        self.saver = Saver(self._store, self._layout, caches, model.least_bytes)

    def scan(self, settings: Settings) -> None:
        """Index the files that earlier runs stored."""
        if settings.prefix_cache_bytes != 0:
            try:
                self._store.refresh()
            except OSError as error:
                self.saver.report(error)
            else:
                files = len(self._store.index.names())
                log.info("using the disk cache", folder=str(self._store.folder), files=files)

    def find(
        self,
        client: str,
        tokens: Tokens,
        in_memory: int,
        token_ids: list[int],
        *,
        with_drafter: bool,
    ) -> Restore | None:
        """The longest stored cache for a prompt, if that beats going on from the one in memory.

        `tokens` tell its images apart, and `token_ids` are what a drafter reads.
        """
        links = self._store.index.along(tokens, client)
        links = links_to_restore(links, self._layout, len(tokens) - 1, with_drafter=with_drafter)
        if rows(links) - in_memory < max(_LEAST_GAIN, rows(links) // _SPEED_UP):
            return None
        return Restore(self._store, self._reader, links, token_ids)

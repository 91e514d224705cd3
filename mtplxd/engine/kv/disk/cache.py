"""The disk cache, as the KV cache manager sees it."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import structlog

from mtplxd.engine.kv.cache_pool import CachePool
from mtplxd.engine.kv.disk.index import rows
from mtplxd.engine.kv.disk.layout import Layout
from mtplxd.engine.kv.disk.records import FORMAT_VERSION
from mtplxd.engine.kv.disk.restoring import Restore, links_to_restore
from mtplxd.engine.kv.disk.saving import Saver
from mtplxd.engine.kv.disk.store import Store
from mtplxd.engine.kv.prefix_cache import Tokens
from mtplxd.models.protocols import LoadedModel
from mtplxd.paths import state_dir
from mtplxd.settings import Settings

_LEAST_GAIN = 16  # tokens
_SPEED_UP = 16  # Restoring a token is taken to be this much faster than computing it.

log = structlog.get_logger()


class DiskCache:
    """The stored caches of one loaded model. Used only on the engine's thread."""

    def __init__(self, model: LoadedModel, caches: CachePool, settings: Settings) -> None:
        key = hashlib.sha256(f"{FORMAT_VERSION} {model.cache_key}".encode()).hexdigest()[:32]
        self._store = Store(state_dir() / "prefixes", key, settings.disk_cache_bytes)
        self._layout = Layout.of(model)
        self._reader = ThreadPoolExecutor(1, "mtplxd-disk-reader")
        self.saver = Saver(self._store, self._layout, caches)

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

    def find(self, tokens: Tokens, in_memory: int, *, with_drafter: bool) -> Restore | None:
        """The longest stored cache for a prompt, if that beats going on from the one in memory."""
        links = self._store.index.along(tokens)
        links = links_to_restore(links, self._layout, len(tokens) - 1, with_drafter=with_drafter)
        if rows(links) - in_memory < max(_LEAST_GAIN, rows(links) // _SPEED_UP):
            return None
        return Restore(self._store, self._reader, links, tokens)

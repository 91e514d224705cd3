"""Accepting connections, and closing silent ones before they use up the descriptors."""

import asyncio
import socket
from contextlib import suppress
from dataclasses import dataclass, field

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from mtplxd.api import limits
from mtplxd.api.http.listening import Listeners
from mtplxd.errors import MtplxError
from mtplxd.host.descriptors import descriptor_limit

_RETRY_SECONDS = 0.1
_WARNING_INTERVAL_SECONDS = 60.0

log = structlog.get_logger()


def _now() -> float:
    """The event loop's time, which leaves out pauses."""
    return asyncio.get_running_loop().time()


@dataclass
class _Connection:
    """An accepted socket, and the request that it carries now."""

    socket: socket.socket
    opening: "asyncio.Task[tuple[asyncio.Transport, asyncio.Protocol]]"
    request: web.Request | None = None
    since: float = field(default_factory=_now)  # when its last request began or ended

    @property
    def is_silent(self) -> bool:
        """Whether the daemon waits for the client, and not the other way round."""
        return self.opening.done() and not (self.request and self.request.content.is_eof())


class Connections:
    """The daemon's open connections, and the accepting of new ones. Used only on the event loop."""

    def __init__(self, listeners: Listeners) -> None:
        self._listeners = listeners
        # The other descriptors are for sandboxes, the model's files and the log.
        self._most = min(limits.CONNECTIONS, descriptor_limit() * 3 // 8)
        self._open: dict[asyncio.Protocol, _Connection] = {}
        self._accepting: list[socket.socket] = []
        self._warned = -_WARNING_INTERVAL_SECONDS
        self._socket_error = ""

    def start(self, server: web.Server) -> None:
        self._server = server
        self.accept_on(self._listeners.sockets)

    def accept_on(self, listeners: list[socket.socket]) -> None:
        """Accept on these listeners, in place of any earlier ones."""
        for listener in self._accepting:
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()
        self._accepting = []  # in case a copy fails
        # Copies, because the originals may close before the event loop has let go of them.
        self._accepting = [listener.dup() for listener in listeners]
        for listener in self._accepting:
            listener.setblocking(False)
            self._watch(listener)

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (connection := self._open.get(request.protocol)) is None:
            return await handler(request)
        connection.request, connection.since = request, _now()
        try:
            response = await handler(request)
            if "Content-Encoding" in request.headers and not request.content.is_eof():
                # aiohttp would unpack the rest to discard it, and that can be gigabytes.
                with suppress(ConnectionError):
                    await response.prepare(request)
                    await response.write_eof()
                request.protocol.force_close()
            return response
        finally:
            connection.request, connection.since = None, _now()

    def maintain(self) -> None:
        """Close idle connections and surplus slow ones. Listen again if the socket was deleted."""
        now, silent = _now(), self._silent()
        slow = [p for p, c in silent if c.request and now - c.since > limits.SLOW_BODY_SECONDS]
        idle = [p for p, c in silent if not c.request and now - c.since > limits.IDLE_SECONDS]
        for protocol in (*slow[: -limits.SLOW_BODIES], *idle):
            self._drop(protocol)
        try:
            if renewed := self._listeners.unix.renew():
                log.warning("the socket was gone, so the daemon listens again")
            if renewed or self._socket_error:
                self.accept_on(self._listeners.sockets)
            self._socket_error = ""
        except (MtplxError, OSError) as error:
            if str(error) != self._socket_error:
                log.error("the daemon has lost its socket, and keeps trying", reason=str(error))
            self._socket_error = str(error)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._accepting:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            accepted, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            self._warn("cannot accept connections", reason=error.strerror)
            for oldest, _ in self._silent()[:1]:
                self._drop(oldest)
            loop.remove_reader(listener)
            loop.call_later(_RETRY_SECONDS, self._watch, listener)
            return
        if len(self._open) >= self._most and not self._evict_if_full():
            accepted.close()
            return
        handler = self._server()
        opening = loop.create_task(loop.connect_accepted_socket(lambda: handler, accepted))
        self._open[handler] = _Connection(accepted, opening)

    def _evict_if_full(self) -> bool:
        """Returns whether there is a place for one more connection."""
        silent = self._silent()
        if len(self._open) >= self._most:
            self._warn("closing surplus connections; a client may be leaking", most=self._most)
            for oldest, _ in silent[: self._most // 16]:  # Several, since looking takes time.
                self._drop(oldest)
        return len(self._open) < self._most

    def _silent(self) -> list[tuple[asyncio.Protocol, _Connection]]:
        """The connections on whose clients the daemon waits, the longest wait first."""
        self._open = {p: c for p, c in self._open.items() if c.socket.fileno() >= 0}
        silent = (item for item in self._open.items() if item[1].is_silent)
        return sorted(silent, key=lambda item: item[1].since)

    def _drop(self, protocol: asyncio.Protocol) -> None:
        connection = self._open.pop(protocol)
        if connection.opening.exception():
            connection.socket.close()
        else:
            connection.opening.result()[0].abort()

    def _warn(self, event: str, **fields: object) -> None:
        if _now() - self._warned >= _WARNING_INTERVAL_SECONDS:
            self._warned = _now()
            log.warning(event, **fields)

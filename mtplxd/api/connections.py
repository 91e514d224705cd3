"""Accepting connections, and closing those that say nothing before they can crowd out the rest."""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from mtplxd.api import limits
from mtplxd.host.descriptors import descriptor_limit

_RETRY_SECONDS = 0.1
_REPORT_SECONDS = 60.0

log = structlog.get_logger()


@dataclass
class _Connection:
    socket: socket.socket
    opening: "asyncio.Task[tuple[asyncio.Transport, asyncio.Protocol]]"
    request: web.Request | None = None
    since: float = field(default_factory=time.monotonic)  # its last request began or ended

    @property
    def awaited(self) -> bool:
        """Whether the daemon waits for the client, and not the other way round."""
        return self.opening.done() and not (self.request and self.request.content.is_eof())


class Connections:
    """It belongs to the event loop."""

    def __init__(self) -> None:
        # The other descriptors are for sandboxes, the model's files and the log.
        self._most = min(limits.CONNECTIONS, descriptor_limit() * 3 // 8)
        self._open: dict[asyncio.Protocol, _Connection] = {}
        self._listeners: list[socket.socket] = []
        self._reported = -_REPORT_SECONDS

    def accept_on(
        self, listeners: list[socket.socket], protocol: Callable[[], asyncio.Protocol]
    ) -> None:
        """These take the place of any earlier listeners."""
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()
        # Copies, because the originals may close before the event loop has let go of them.
        self._listeners = [listener.dup() for listener in listeners]
        for listener in self._listeners:
            listener.setblocking(False)
            self._watch(listener, protocol)

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (connection := self._open.get(request.protocol)) is None:
            return await handler(request)
        connection.request, connection.since = request, time.monotonic()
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
            connection.request, connection.since = None, time.monotonic()

    def sweep(self) -> None:
        """Close the idle ones, and the surplus of those that hold a place with half a body."""
        now, awaited = time.monotonic(), self._awaited()
        slow = [p for p, c in awaited if c.request and now - c.since > limits.SLOW_BODY_SECONDS]
        idle = [p for p, c in awaited if not c.request and now - c.since > limits.IDLE_SECONDS]
        for protocol in (*slow[: -limits.SLOW_BODIES], *idle):
            self._drop(protocol)

    def _watch(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener, protocol)

    def _accept(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        loop = asyncio.get_running_loop()
        try:
            accepted, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            self._report("cannot accept connections", reason=error.strerror)
            for oldest, _ in self._awaited()[:1]:
                self._drop(oldest)
            loop.remove_reader(listener)
            loop.call_later(_RETRY_SECONDS, self._watch, listener, protocol)
            return
        if len(self._open) >= self._most and not self._make_room():
            accepted.close()
            return
        handler = protocol()
        opening = loop.create_task(loop.connect_accepted_socket(lambda: handler, accepted))
        self._open[handler] = _Connection(accepted, opening)

    def _make_room(self) -> bool:
        awaited = self._awaited()
        if len(self._open) >= self._most:
            self._report("closing surplus connections; a client may be leaking", most=self._most)
            for oldest, _ in awaited[: self._most // 16]:  # Several, since looking takes time.
                self._drop(oldest)
        return len(self._open) < self._most

    def _awaited(self) -> list[tuple[asyncio.Protocol, _Connection]]:
        """Those on which the daemon has waited longest come first."""
        self._open = {p: c for p, c in self._open.items() if c.socket.fileno() >= 0}
        awaited = (item for item in self._open.items() if item[1].awaited)
        return sorted(awaited, key=lambda item: item[1].since)

    def _drop(self, protocol: asyncio.Protocol) -> None:
        connection = self._open.pop(protocol)
        if connection.opening.exception():
            connection.socket.close()
        else:
            connection.opening.result()[0].abort()

    def _report(self, event: str, **fields: object) -> None:
        if time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            log.warning(event, **fields)

"""The daemon's sockets, taken before the model loads so that a clash is reported at once."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from mtplxd.errors import MtplxError, UsageError
from mtplxd.host.socket import BACKLOG, Claim, claim_socket
from mtplxd.paths import socket_path
from mtplxd.settings import Settings


@dataclass(frozen=True)
class Listeners:
    """The Unix socket, and the TCP one if a port is set."""

    unix: Claim
    tcp: socket.socket | None

    @property
    def sockets(self) -> list[socket.socket]:
        return [self.unix.listener, *([self.tcp] if self.tcp else [])]

    @property
    def url(self) -> str | None:
        if self.tcp is None:
            return None
        host, port = self.tcp.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def listen(settings: Settings) -> Iterator[Listeners]:
    settings.check_listening()
    with claim_socket(socket_path(settings)) as claim:
        port = settings.port
        with nullcontext() if port is None else _listen_on_tcp(settings.host, port) as tcp:
            yield Listeners(claim, tcp)


def _listen_on_tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
    except (OSError, UnicodeError):
        raise UsageError(f"host {host} is not an address. Try 127.0.0.1 or 0.0.0.0.") from None
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        # Not a usage error: the port may come free, so a service should try again.
        reason = str(error.strerror).partition(" (while")[0]
        raise MtplxError(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --port or --host."
        ) from error

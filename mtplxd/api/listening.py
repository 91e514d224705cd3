"""The daemon's sockets, taken before the model loads so that a clash is reported at once."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mtplxd.errors import MtplxError, UsageError
from mtplxd.host.socket import claim_socket
from mtplxd.paths import socket_path
from mtplxd.settings import Settings


@contextmanager
def listen(settings: Settings) -> Iterator[list[socket.socket]]:
    """The Unix socket, and then the TCP one if there is a port."""
    settings.check_listening()
    with ExitStack() as held:
        sockets = [held.enter_context(claim_socket(socket_path(settings)))]
        if settings.port is not None:
            sockets.append(held.enter_context(_listen_on_tcp(settings.host, settings.port)))
        yield sockets


def url_of(tcp: socket.socket) -> str:
    host, port = tcp.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _listen_on_tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
    except (OSError, UnicodeError):
        raise UsageError(f"host {host} is not an address. Try 127.0.0.1 or 0.0.0.0.") from None
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        # Not a usage error: the port may come free, so a service should try again.
        reason = str(error.strerror).partition(" (while")[0]
        raise MtplxError(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --port or --host."
        ) from error

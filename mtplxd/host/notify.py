"""Readiness and watchdog messages for systemd. Without systemd, nothing is sent."""

import contextlib
import os
import socket


def notify(message: str) -> None:
    """Send `READY=1`, `STATUS=...`, `WATCHDOG=1` or `STOPPING=1`. Never blocks or fails."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    # A newline in a status, which may hold a model's name, would start another instruction.
    line = " ".join(message.splitlines()).encode(errors="replace")
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.sendto(line, address)


def watchdog_interval() -> float | None:
    """Seconds between `WATCHDOG=1` messages, or None if no watchdog is watching this process."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    if not ours or not microseconds.isdecimal() or int(microseconds) == 0:
        return None
    return int(microseconds) / 2e6

"""The process that forks sandboxes. It has one thread, so forking it is safe, as the daemon is not.

Each sandbox comes with two sockets: a line to talk on, and a leash. Closing the leash kills it, so
none outlives its request or the daemon, however they end.
"""

import gc
import os
import resource
import selectors
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Work = Callable[[Connection], None]


def main(prepare: Callable[[Any], Work]) -> None:
    """`prepare` runs once, on the daemon's set-up. Every sandbox shares what it builds."""
    control, setup = socket.socket(fileno=int(sys.argv[1])), Connection(int(sys.argv[2]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold a client's input.
    with setup:
        work = prepare(setup.recv())
    gc.freeze()  # or a sandbox's first collection would copy every page
    with selectors.PollSelector() as selector:
        selector.register(control, selectors.EVENT_READ)
        try:
            _serve(control, selector, work)
        finally:
            for key in list(selector.get_map().values()):
                if key.data:
                    _kill(selector, key)


def _serve(control: socket.socket, selector: selectors.BaseSelector, work: Work) -> None:
    while True:
        for key, _ in selector.select():
            if key.data:
                _kill(selector, key)
                continue
            asked, descriptors, *_ = socket.recv_fds(control, 1, 2)
            if not asked:
                return
            line, leash = descriptors
            pid = _fork(work, line, others=[leash, *(k.fd for k in selector.get_map().values())])
            os.close(line)
            with suppress(OSError):  # Its request has left already.
                os.write(leash, pid.to_bytes(4))
            if pid:
                selector.register(leash, selectors.EVENT_READ, pid)
            else:
                os.close(leash)


def _fork(work: Work, line: int, others: list[int]) -> int:
    """The sandbox's process id, or 0 if the system allows no more processes."""
    try:
        if pid := os.fork():
            return pid
    except OSError:
        return 0
    try:
        for descriptor in others:
            os.close(descriptor)
        with suppress(OSError):  # When Linux runs out of memory, it should end this one first.
            Path("/proc/self/oom_score_adj").write_text("1000")
        work(Connection(line))
    finally:
        os._exit(0)


def _kill(selector: selectors.BaseSelector, key: selectors.SelectorKey) -> None:
    selector.unregister(key.fd)
    os.close(key.fd)
    os.kill(key.data, signal.SIGKILL)
    os.waitpid(key.data, 0)

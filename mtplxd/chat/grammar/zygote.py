"""The process that forks sandboxes. It has one thread, so unlike the daemon it is safe to fork.

Each sandbox comes with two sockets: one for calls, and a lifeline. The zygote kills a sandbox whose
lifeline closes, so none outlives its request or the daemon, however they end.
"""

import gc
import os
import pickle
import resource
import selectors
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from mtplxd.chat.grammar.matcher import Matcher


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold a client's input.
    matcher = Matcher(*pickle.load(sys.stdin.buffer))  # built once, and shared by every sandbox
    gc.freeze()  # or a sandbox's first collection would copy every page
    with socket.socket(fileno=int(sys.argv[1])) as control, selectors.PollSelector() as selector:
        selector.register(control, selectors.EVENT_READ)
        try:
            _serve(control, selector, matcher)
        finally:
            for key in list(selector.get_map().values()):
                if key.data:
                    _kill(selector, key)


def _serve(control: socket.socket, selector: selectors.BaseSelector, matcher: Matcher) -> None:
    """Fork a sandbox for each pair of sockets. A lifeline's key has its sandbox's process id."""
    while True:
        for key, _ in selector.select():
            if key.data:
                _kill(selector, key)
                continue
            asked, descriptors, *_ = socket.recv_fds(control, 1, 2)
            if not asked:
                return
            calls, lifeline = descriptors
            pid = _fork(matcher, calls, [lifeline, *(k.fd for k in selector.get_map().values())])
            os.close(calls)
            with suppress(OSError):  # The request has ended already.
                os.write(lifeline, pid.to_bytes(4))
            if pid:
                selector.register(lifeline, selectors.EVENT_READ, pid)
            else:
                os.close(lifeline)


def _fork(matcher: Matcher, calls: int, others: list[int]) -> int:
    """The sandbox's process id, or 0 if the system allows no more processes."""
    try:
        if pid := os.fork():
            return pid
    except OSError:
        return 0
    try:
        for descriptor in others:
            os.close(descriptor)
        with suppress(OSError):  # When Linux runs out of memory, it should end a sandbox first.
            Path("/proc/self/oom_score_adj").write_text("1000")
        matcher.serve(Connection(calls))
    finally:
        os._exit(0)


def _kill(selector: selectors.BaseSelector, key: selectors.SelectorKey) -> None:
    selector.unregister(key.fd)
    os.close(key.fd)
    os.kill(key.data, signal.SIGKILL)
    os.waitpid(key.data, 0)


if __name__ == "__main__":
    main()

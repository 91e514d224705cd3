import os
import socket
import sys

import pytest

from mtplxd.host.notify import notify, watchdog_interval


@pytest.mark.parametrize("abstract", [False, True])
def test_each_message_is_one_instruction(home, monkeypatch, abstract):
    if abstract and sys.platform != "linux":
        pytest.skip("Only Linux has abstract sockets.")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("\0" * abstract + f"{home}/notify")
        manager.settimeout(5)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" * abstract + f"{home}/notify")
        notify("STATUS=model\nREADY=1")
        assert manager.recv(100) == b"STATUS=model READY=1"
    notify("READY=1")  # A manager that has gone is no reason to fail.


def test_the_watchdog_is_fed_twice_as_often_as_it_asks(monkeypatch):
    monkeypatch.delenv("WATCHDOG_USEC", raising=False)
    assert watchdog_interval() is None
    monkeypatch.setenv("WATCHDOG_USEC", "30000000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid()))
    assert watchdog_interval() == 15
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() + 1))
    assert watchdog_interval() is None

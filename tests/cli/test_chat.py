"""`mtplxd chat` on a terminal and with several models. In a pipe: test_daemon_commands.py."""

import os
import pty
import re
import select
import signal
import stat
import subprocess
import sys
import termios

import pytest

from mtplxd.cli import main
from mtplxd.cli.chat import editor
from tests.support.daemon import Gate, running_daemon, wait_until
from tests.support.scripted import ScriptedModel
from tests.support.shelf import Shelf


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.seen, self._found = descriptor, b"", 0

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def expect(self, text):
        while (place := self.seen.find(text.encode(), self._found)) < 0:
            assert select.select([self.descriptor], [], [], 30)[0], self.seen[-500:]
            self.seen += os.read(self.descriptor, 2**16)
        self._found = place + len(text)


@pytest.fixture
def start_chat():
    outer, inner = pty.openpty()
    started = []

    def start():
        variables = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), inner)
        command = [sys.executable, "-m", "mtplxd", "chat", "--depth", "0"]
        started.append(subprocess.Popen(command, env=variables, **streams))
        return started[0], Terminal(outer)

    yield start
    for process in started:
        process.kill()
        process.wait()
    os.close(outer), os.close(inner)


def test_a_paste_is_one_message_and_ctrl_c_keeps_the_conversation(start_chat, home):
    model = ScriptedModel("**Bold**\x1b]0;title\x07 start, and much more")
    model.before_pass = gate = Gate(allowed=1)
    pasted = "first line\r" + "x" * 300 + "\r\r/exit"
    with running_daemon(model.load):
        chat, terminal = start_chat()
        terminal.expect("\x1b[?2004h")  # The prompt asks for pastes to be marked.
        terminal.type(f"\x1b[200~{pasted}\x1b[201~\\\rlast\r")
        terminal.expect("Reading the conversation: 256 of")
        gate.allowed = 28
        terminal.expect("\x1b[1mBold\x1b[0m]0;title start")
        chat.send_signal(signal.SIGINT)
        terminal.expect("Stopped.")
        gate.open()
        terminal.expect("\x1b[?2004h")
        terminal.type("again\r")
        terminal.expect("t/s")
        terminal.expect("\x1b[?2004h")
        terminal.type("\x04")
        wait_until(lambda: chat.poll() is not None)
    assert chat.returncode == 0
    assert termios.tcgetattr(terminal.descriptor)[3] & termios.ECHO
    assert b"\x1b]0" not in terminal.seen
    message = pasted.replace("\r", "\n") + "\nlast"
    assert f"user\n{message}<|im_end|>\n<|im_start|>assistant\n**Bold**" in model.prompts[-1]
    history = home / "chat_history"
    assert list(editor._History(history).load_history_strings()) == ["again", message]
    assert stat.S_IMODE(history.stat().st_mode) == 0o600


def test_the_history_is_bounded_and_may_be_unwritable(home, monkeypatch):
    monkeypatch.setattr(editor, "_MOST_HISTORY_BYTES", 1000)
    history, messages = editor._History(home / "history"), [f"one {n}\n# two" for n in range(50)]
    for message in messages:
        history.store_string(message)
    kept = list(history.load_history_strings())
    assert (kept, 5 < len(kept) < 15) == (messages[::-1][: len(kept)], True)
    assert (home / "history").stat().st_size < 600
    unusable = editor._History(home / "history" / "inside")
    unusable.store_string("lost")
    assert not list(unusable.load_history_strings())


def test_a_model_is_chosen_by_its_short_name_unless_two_have_it(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    names = "org/One", "org/two", "other/two"
    with Shelf(*names).serving(*names[::-1]):
        assert [main(["chat", "--model", name, "Hi"]) for name in ("one", "two")] == [0, 2]
    output, errors = capsys.readouterr()
    assert ("I am org/One" in output, "one of other/two, org/two, or" in errors) == (True, True)


def test_the_user_chooses_a_model_and_hears_when_it_changes(monkeypatch, capsys):
    def typed(**_):
        yield from ("one", "/models")
        daemon.client.use("b")
        yield from ("two", "/model nonsense", "/model c", "three", "/model 1", "four")
        yield from ("/hlep", "/clear", "/?", "/bye", "never sent")

    monkeypatch.setattr("mtplxd.cli.chat.conversation._typed", typed)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    with Shelf("a", "b", "c").serving("a", "b", "c") as daemon:
        assert main(["chat"]) == 0
        output, errors = capsys.readouterr()
        assert main(["chat", "--model", "d"]) == 2
    assert re.findall(r"I am (.)", output) == ["a", "b", "c", "b"]
    assert "* 1  a (default, ready)\n  2  b (unloaded)\n" in errors
    assert errors.count("The model has changed") == errors.count("has changed from a to b.") == 1
    assert "no command /hlep. Did you mean /help?" in errors
    assert "no model 'nonsense'. Choose one of b, c" in errors

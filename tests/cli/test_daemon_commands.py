"""status, settings and chat, against a real daemon."""

import io
import json
import time
import tomllib
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import mtplxd
from mtplxd.cli import main
from tests.support.chat import FAMILIES
from tests.support.daemon import HELLO, running_daemon, wait_until
from tests.support.scripted import ScriptedModel

COMMANDS = ["status", "settings", "chat"]


@pytest.fixture
def model():
    return ScriptedModel(context_length=200)


@pytest.fixture
def daemon(model):
    with running_daemon(model.load, draft_top_p=0.5) as running:
        yield running


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        return main(arguments), *capsys.readouterr()

    return run


def saved(home):
    return tomllib.loads((home / "config.toml").read_text())


def rows(table):
    return [line.split() for line in table.splitlines()]


@pytest.mark.parametrize("command", COMMANDS)
def test_with_no_daemon_it_says_how_to_start_one(run, command):
    status, output, errors = run(command)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert "mtplxd serve" in errors


def test_a_socket_in_a_home_that_does_not_exist_is_one_line(run):
    status, _, errors = run("status", "--socket=~no-such-user/d.sock")
    assert (status, "No daemon is running" in errors) == (1, True)


def test_with_a_daemon_of_another_version_it_says_to_restart(daemon, run, monkeypatch):
    monkeypatch.setattr(mtplxd, "__version__", "99.0")
    for command in COMMANDS:
        status, _, errors = run(command)
        assert status == 1
        assert "Restart" in errors


def test_status_shows_each_value_and_where_it_came_from(daemon, run):
    daemon.client.update_settings(draft_block_size=3)
    daemon.client.chat_completion(HELLO)
    status, output, _ = run("status")
    assert status == 0
    assert "is ready" in output
    assert "D1 100%" in output
    assert ["draft_block_size", "*", "3", "live", "change"] in rows(output)
    assert ["draft_top_p", "*", "0.5", "flag"] in rows(output)
    assert ["port", "off", "default"] in rows(output)
    report = json.loads(run("status", "--json")[1])
    assert (report["settings"]["draft_top_p"], report["sources"]["draft_top_p"]) == (0.5, "flag")
    assert (report["status"], report["model"]["id"]) == ("ready", "scripted")


def test_settings_changes_all_or_nothing_and_echoes_what_was_applied(daemon, run, home):
    status, output, _ = run("settings", "Draft-Block-Size=99", "context_drafts=OFF")
    assert status == 0
    assert [row[:2] for row in rows(output)[1:]] == [
        ["draft_block_size", "4"],
        ["context_drafts", "off"],
    ]
    for wrong in ("draft_top_p=7", "draft_top_q=1", "port=1", "draft_top_p"):
        status, _, errors = run("settings", "depth=1", wrong)
        assert status == 2
        assert wrong.partition("=")[0] in errors
    assert json.loads(run("settings", "--json")[1])["draft_block_size"] == 4
    assert json.loads(run("settings", "depth=", "--json")[1])["draft_block_size"] == "auto"
    assert not (home / "config.toml").exists()


def test_save_applies_what_can_change_live_and_says_what_cannot(daemon, run, home):
    status, _, errors = run("settings", "depth=2", "quantize=4", "draft_top_p=0.8", "--save")
    assert status == 0
    assert "Restart the daemon for quantize" in errors
    assert "draft_top_p from a flag" in errors
    assert daemon.client.settings().draft_block_size == 2
    assert saved(home).items() >= {"draft_block_size": 2, "quantize": "4"}.items()


def test_save_alone_keeps_the_live_changes(daemon, run, home):
    assert run("settings", "--save")[0] == 2
    daemon.client.update_settings(top_k=7, thinking=False, idle_unload_seconds="off", min_p="auto")
    assert run("settings", "--save")[0] == 0
    assert saved(home) == {
        "format_version": 1,
        "top_k": 7,
        "min_p": "auto",
        "thinking": False,
        "idle_unload_seconds": "off",
    }


def test_save_works_with_no_daemon(run, home):
    assert run("settings", "depth=1", "--save")[0] == 0
    assert saved(home)["draft_block_size"] == 1


def test_save_refuses_a_key_file_that_would_stop_every_command(run, home):
    status, _, errors = run("settings", "--save", f"api_key_file={home / 'absent'}")
    assert (status, "absent" in errors) == (2, True)
    assert not (home / "config.toml").exists()


@pytest.mark.parametrize("reply", ["Hm.\n</think>\n\nYes.", "Hm."])
def test_chat_sets_thinking_apart_from_what_follows(run, reply):
    with running_daemon(FAMILIES["qwen"].model(reply).load, thinking=True):
        _, output, errors = run("chat", stdin="Hi\n")
    assert output == ("Yes.\n" if "Yes" in reply else "")
    assert "Hm.\n\n" in errors.replace("request finished\n", "")  # The daemon logs here too.


def test_chat_on_a_terminal_outlasts_a_restart_of_the_daemon(model, monkeypatch, capsys):
    def typed(**_):
        yield "one"
        running.close()
        yield "lost"
        running.enter_context(running_daemon(model.load))
        yield "two"

    monkeypatch.setattr("mtplxd.cli.chat.conversation._typed", typed)
    monkeypatch.setattr("mtplxd.cli.chat.conversation._RESTART_SECONDS", 0.3)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    with ExitStack() as running:
        running.enter_context(running_daemon(model.load))
        assert main(["chat"]) == 0
    assert "No daemon is running" in capsys.readouterr().err
    assert [word in model.prompts[-1] for word in ("one", "lost", "two")] == [True, False, True]


def test_chat_waits_through_a_slow_restart(model, monkeypatch, capsys):
    def typed(**_):
        yield "one"
        running.close()
        yield "two"

    def sleep(seconds):
        """Each look at the daemon finds it further on: away, then loading for long."""
        looks.append(seconds)
        if len(looks) == 2:
            running.enter_context(running_daemon(slow_load, wait=False))
        time.sleep(0.02)

    def slow_load(settings):
        wait_until(lambda: len(looks) > 20)
        return model.load(settings)

    looks = []
    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: 10.0 * len(looks))
    monkeypatch.setattr("mtplxd.cli.chat.conversation.time", clock)
    monkeypatch.setattr("mtplxd.cli.chat.conversation._typed", typed)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    with ExitStack() as running:
        running.enter_context(running_daemon(model.load))
        assert main(["chat"]) == 0
    assert capsys.readouterr().err.count("Waiting for the daemon") == 1
    assert [word in model.prompts[-1] for word in ("one", "two")] == [True, True]


def test_chat_answers_one_message_with_its_standard_input(daemon, model, run):
    model.reply = "Yes."
    status, output, errors = run("chat", "Sum up:", stdin="a\r\n\n/exit\nb")
    assert (status, output, len(model.prompts)) == (0, "Yes.\n", 1)
    assert "user\nSum up:\n\na\n\n/exit\nb<|im_end|>" in model.prompts[0]
    assert f"context {(len(model.encode(model.prompts[0])) + 4) / 200:.0%} of 200]" in errors
    status, _, errors = run("chat", "Sum up:", stdin="x" * (16 * 2**20 + 1))
    assert status == 2 and "over 16 MiB" in errors
    for message, stdin in (("/alone", ""), ("-", "/alone")):
        assert run("chat", message, stdin=stdin)[0] == 0
        assert "user\n/alone<|im_end|>" in model.prompts[-1]
    assert run("chat", "-")[0] == 2


def test_chat_switches_thinking_and_sends_no_unknown_command(run):
    model = FAMILIES["qwen"].model("Hm.")
    with running_daemon(model.load):
        assert run("chat", stdin="/think\n/etc/hosts?\n/think off\n /tmp is full\n")[0] == 0
        for unknown in ("/set verbose", "/think hard", "/x"):
            status, _, errors = run("chat", stdin=unknown)
            assert (status, f"no command {unknown}." in errors) == (2, True)
        model.reply = "H..Yes."  # The closing takes the place of two tokens.
        assert run("chat", "--thinking", "--thinking-budget", "1", "Hi")[:2] == (0, "Yes.\n")
    ends = [prompt.rpartition("assistant\n")[2] for prompt in model.prompts]
    assert ends == ["<think>\n", "<think>\n\n</think>\n\n", "<think>\n"]


def test_chat_keeps_the_conversation_until_told_to_forget_it(daemon, model, run):
    model.reply = "Yes\x1b[2J."
    status, output, errors = run("chat", "--system", "Sys", stdin="one\n\ntwo\r\n/new\nthree\n")
    assert (status, output) == (0, "Yes[2J.\n" * 3)
    assert errors.count("t/s") == 3
    said = [[word in prompt for word in ("Sys", "one", "Yes")] for prompt in model.prompts]
    assert said == [[True, True, False], [True, True, True], [True, False, False]]


def test_chat_forgets_the_oldest_turns_when_the_context_is_full(daemon, model, run):
    status, _, errors = run("chat", stdin="".join(f"{letter * 50}\n" for letter in "XYZ"))
    assert status == 0
    assert "forgotten" in errors
    assert [letter in model.prompts[-1] for letter in "XYZ"] == [False, True, True]
    assert run("chat", stdin="x" * 300)[0] == 2


def test_a_full_context_does_not_cut_off_every_later_reply(run):
    short, long = "Yes.", "A reply that is longer than a whole turn before it."
    model = ScriptedModel(lambda prompt: long if "?" in prompt else short, context_length=300)
    with running_daemon(model.load):
        _, output, errors = run("chat", stdin="a\n" * 10 + "?" * 20)
    assert (errors.count("forgotten"), output.splitlines()[-1]) == (1, long)

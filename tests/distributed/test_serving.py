"""`mtplxd serve` on two real ranks: what works, what is refused, and what a lost rank does."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from mtplxd.chat.processor import ChatProcessor
from mtplxd.cli import main
from mtplxd.client import APIError, MTPLXClient, NotRunningError
from mtplxd.distributed import launched_rank
from mtplxd.errors import RequestError
from mtplxd.loader.loading import load_model
from mtplxd.schema.requests import ChatRequest
from tests.support import images
from tests.support.daemon import HELLO, running_daemon, wait_until
from tests.support.models import tiny_model
from tests.support.ranks import free_ports, started_ranks

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 128}
IMPATIENT = """
import sys
from mtplxd.cli import main
from mtplxd.distributed import link
link.SILENCE_SECONDS = 4.0
sys.exit(main())
"""
ENDLESS = {"messages": HELLO, "max_tokens": 20_000, "ignore_eos": True, "temperature": 0}
SCHEMA = {"enum": ["this", "that"]}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"), head=True, **HEADS)


def serve(model, *flags):
    return ["serve", "--model", str(model.folder), "--head", str(model.head or "none"), *flags]


def ready_client(*processes):
    def ready():
        assert all(process.poll() is None for process in processes)
        with suppress(NotRunningError):
            return MTPLXClient().health().status == "ready"

    wait_until(ready, seconds=120)
    return MTPLXClient()


def text(reply):
    return reply["choices"][0]["message"]["content"]


def pieces(stream):
    return (each["choices"][0]["delta"].get("content") or "" for each in stream if each["choices"])


@contextmanager
def launched(*arguments):
    """Two ranks under MLX's own launcher."""
    programs = Path(sys.executable).parent
    port = ["--starting-port", str(min(free_ports(1)[0], 65_000))]
    command = [programs / "mlx.launch", "-n", "2", *port, programs / "mtplxd", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as launcher:
        try:
            yield launcher
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(launcher.pid).children(recursive=True):
                    child.kill()
            launcher.kill()


def test_ranks_say_that_they_take_no_images():
    model = load_model(images.settings("idefics3"), cut=lambda model: "a share")
    body = ChatRequest.parse({"messages": images.asking(images.noise(0))})
    with pytest.raises(RequestError, match="takes no images: several ranks"):
        ChatProcessor(model).prepare(body, images.settings("idefics3"), "test")


def test_the_whole_api_works_under_mlx_launch_and_all_ranks_stop_together(tiny, tmp_path, capsys):
    with running_daemon(model=str(tiny.folder), head="none", quantize="none") as alone:
        assert alone.client.health().ranks == 1
        expected = text(alone.client.chat_completion(**ENDLESS | {"max_tokens": 12}))

    with launched(*serve(tiny, "--quantize", "none")) as launcher:
        client = ready_client(launcher)
        assert client.health().ranks == 2
        cancelled = client.stream_chat_completion(**ENDLESS)
        assert any(pieces(cancelled))
        cancelled.close()
        wait_until(lambda: not client.stats().active_requests)

        client.update_settings(draft_block_size=2)
        reply = client.chat_completion(**ENDLESS | {"max_tokens": 12})
        assert text(reply) == expected
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert len(reply["usage"]["drafted_by_depth"]) == 2
        shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
        chosen = text(client.chat_completion(messages=HELLO, response_format=shape))
        assert json.loads(chosen) in SCHEMA["enum"]
        with pytest.raises(APIError, match="idle_unload_seconds cannot work on several ranks"):
            client.update_settings(idle_unload_seconds=5)
        assert main(["use", str(tiny_model(tmp_path).folder)]) != 0
        assert "ranks" in capsys.readouterr().err

        ranks = {int(p.environ()["MLX_RANK"]): p for p in psutil.Process(launcher.pid).children()}
        assert not [each for each in ranks[1].net_connections("all") if each.status == "LISTEN"]
        assert not [each for each in ranks[1].net_connections("unix") if each.laddr]
        ranks[0].terminate()
        assert launcher.wait(30) == 0


@pytest.mark.parametrize(
    ("lost", "fate", "reason"),
    [
        (1, signal.SIGKILL, "connection to a peer was lost"),
        (1, signal.SIGSTOP, "has not answered for 4 s"),
        (0, signal.SIGSTOP, "has not answered for 4 s"),
    ],
)
def test_a_lost_rank_ends_the_other_and_its_clients_are_told(tiny, tmp_path, lost, fate, reason):
    with started_ranks(tmp_path, *2 * [["-c", IMPATIENT, *serve(tiny)]]) as ranks:
        client = ready_client(*ranks)
        if lost == 0:  # while it is idle
            os.kill(ranks[0].pid, fate)
        else:
            stream = pieces(client.stream_chat_completion(**ENDLESS))
            assert any(stream)
            os.kill(ranks[1].pid, fate)
            with pytest.raises(APIError, match=reason):
                list(stream)
        other = ranks[1 - lost]
        assert other.wait(30) == 1
    assert reason in other.log.read_text()
    assert "Traceback" not in other.log.read_text()


def test_ranks_with_other_weights_both_say_so(tiny, tmp_path):
    other = tiny_model(tmp_path, seed=1, **HEADS)
    commands = [["-m", "mtplxd", *serve(model)] for model in (tiny, other)]
    with started_ranks(tmp_path, *commands) as ranks:
        assert [rank.wait(120) for rank in ranks] == [1, 1]
    for rank in ranks:
        assert "The ranks differ in the model's weights" in rank.log.read_text()


@pytest.mark.parametrize("rank", ["0", "1"])
@pytest.mark.parametrize("flag", ["--idle-unload-seconds", "--disk-cache-bytes", "--models"])
def test_a_setting_that_cannot_work_is_refused_at_once(monkeypatch, capsys, rank, flag):
    monkeypatch.setenv("MLX_RANK", rank)
    assert main(["serve", flag, "100"]) == 2
    assert "cannot work on several ranks, since" in capsys.readouterr().err


def test_a_ring_of_one_is_a_single_process(monkeypatch, tmp_path):
    (hosts := tmp_path / "hosts").write_text("\n")
    monkeypatch.setenv("MLX_HOSTFILE", str(hosts))
    monkeypatch.setenv("MLX_RANK", "0")
    assert launched_rank() is None

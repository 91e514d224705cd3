import asyncio
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import mtplxd
from mtplxd import AsyncMTPLXClient, MTPLXClient
from mtplxd.client import APIError, NotRunningError, VersionError
from mtplxd.errors import MtplxError, UsageError
from tests.support.daemon import HELLO, Gate, running_daemon, wait_until
from tests.support.scripted import ScriptedModel

TEXT = "Hello from the script."
STREAM = b"X-Mtplxd-Version: 1\r\nContent-Type: text/event-stream\r\n\r\n"


@pytest.fixture
def model():
    return ScriptedModel(TEXT)


@pytest.fixture
def daemon(model):
    with running_daemon(model.load, port=0) as running:
        yield running


@pytest.fixture(params=[MTPLXClient, AsyncMTPLXClient])
def kind(request):
    return request.param


async def result(value):
    """What a call of either client comes to. The blocking one runs inside this event loop."""
    if hasattr(value, "__aiter__"):
        return [item async for item in value]
    if hasattr(value, "__next__"):
        return list(value)
    return await value if asyncio.iscoroutine(value) else value


def test_the_two_clients_have_the_same_methods():
    blocking, awaited = (
        {n for n in dir(c) if n[0] != "_"} for c in (MTPLXClient, AsyncMTPLXClient)
    )
    assert blocking == awaited


@pytest.mark.parametrize("tcp", [False, True], ids=["socket", "tcp"])
async def test_every_call_works(daemon, kind, tcp):
    client = kind(url=f"{daemon.url}/v1/") if tcp else kind()
    reply = await result(client.chat_completion(messages=HELLO, draft_block_size=None))
    assert reply["choices"][0]["message"]["content"] == TEXT
    *chunks, last = await result(client.stream_chat_completion(HELLO))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == TEXT
    assert last["usage"]["completion_tokens"] == len(TEXT)
    assert (await result(client.completion([65], max_tokens=2)))["choices"][0]["text"] == "He"
    assert (await result(client.stream_completion("a")))[0]["choices"][0]["text"][0] == "H"
    assert (await result(client.models()))["data"][0]["id"] == "scripted"
    assert (await result(client.update_settings(draft_block_size=1))).draft_block_size == 1
    assert (await result(client.settings())).values()["draft_block_size"] == 1
    assert (await result(client.model_controls())).draft_control.value == 1
    assert (await result(client.health())).status == "ready"
    assert (await result(client.stats())).totals.requests == {"stop": 3, "length": 1}


async def test_refusals_and_failures_are_api_errors(daemon, model, kind):
    with pytest.raises(APIError) as refusal:
        await result(kind().stream_chat_completion(HELLO, top_p=7))
    assert (refusal.value.status, refusal.value.param) == (400, "top_p")
    model.before_pass = lambda tokens: 1 / 0
    with pytest.raises(APIError, match="ZeroDivisionError"):
        await result(kind().stream_chat_completion(HELLO))


async def test_with_no_daemon_the_error_says_how_to_start_one(kind, home):
    with pytest.raises(NotRunningError, match="mtplxd serve"):
        await result(kind().health())
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(home / "mtplxd.sock"))
    with pytest.raises(NotRunningError, match="mtplxd serve"):
        await result(kind().events())


async def test_a_daemon_of_another_version_asks_for_a_restart(daemon, kind, monkeypatch):
    monkeypatch.setattr(mtplxd, "__version__", "99.0")
    with pytest.raises(VersionError, match="Restart"):
        await result(kind().stats())
    assert (await result(kind().health())).status == "ready"


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (STREAM + b'data: {"choices": []}\n\ndata: {"cho', "hung up"),
        (STREAM + b'data: {"choices": []}\n\ndata: {"cho\n', "hung up"),
        (b"Content-Length: 0\r\n\r\n", "not mtplxd"),
    ],
    ids=["cut short", "cut after a line", "another server"],
)
async def test_a_broken_answer_is_never_taken_for_a_whole_one(kind, home, answer, complaint):
    def reply():
        with listener.accept()[0] as connection:
            request = b""
            while not request.endswith(b"}"):
                request += connection.recv(10000)
            connection.sendall(b"HTTP/1.1 200 OK\r\n" + answer)

    with socket.create_server(str(home / "other"), family=socket.AF_UNIX) as listener:
        threading.Thread(target=reply, daemon=True).start()
        with pytest.raises(MtplxError, match=complaint):
            await result(kind(home / "other").stream_chat_completion(HELLO))


async def test_a_timeout_is_reported_and_cancels_the_reply(daemon, model, kind):
    model.before_pass = gate = Gate()
    with pytest.raises(NotRunningError, match="in time"):
        await result(kind(timeout=0.05).chat_completion(HELLO))
    gate.wait_until_held()
    wait_until(lambda: not daemon.daemon.collectors)
    gate.open()
    assert wait_until(lambda: daemon.client.stats().totals.requests) == {"cancelled": 1}


def test_closing_a_stream_cancels_the_reply(daemon, model):
    model.reply, model.delay = "x" * 30000, 0.005
    chunks = daemon.client.stream_chat_completion(HELLO)
    next(chunks), next(chunks)
    chunks.close()
    assert wait_until(lambda: daemon.client.stats().totals.requests) == {"cancelled": 1}


async def test_cancelling_a_task_cancels_the_reply(daemon, model):
    model.reply, model.delay = "x" * 30000, 0.005
    task = asyncio.create_task(result(AsyncMTPLXClient().stream_chat_completion(HELLO)))
    await asyncio.to_thread(wait_until, lambda: daemon.client.stats().totals.rounds)
    task.cancel()
    await asyncio.wait([task])
    assert wait_until(lambda: daemon.client.stats().totals.requests) == {"cancelled": 1}


@pytest.mark.skipif(sys.platform != "linux", reason="macOS refuses a connection instead")
async def test_a_full_backlog_is_waited_out_and_not_taken_for_no_daemon(kind, home):
    address = str(home / "mtplxd.sock")
    with (
        socket.create_server(address, family=socket.AF_UNIX, backlog=0),
        socket.socket(socket.AF_UNIX) as first,
    ):
        first.connect(address)
        started = time.monotonic()
        with pytest.raises(NotRunningError, match="in time"):
            await result(kind(timeout=0.2).health())
        assert time.monotonic() - started >= 0.2


async def test_the_shells_proxy_is_not_used(daemon, kind, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for name in ("HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{unused.getsockname()[1]}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        for client in (kind(), kind(url=daemon.url)):
            assert (await result(client.health())).status == "ready"


def test_one_blocking_client_serves_several_threads(daemon, model):
    model.reply = lambda prompt: prompt.upper()
    with MTPLXClient() as client, ThreadPoolExecutor(4) as pool:
        replies = pool.map(client.completion, "abcdefgh")
        assert "".join(reply["choices"][0]["text"] for reply in replies) == "ABCDEFGH"


@pytest.mark.parametrize("url", ["localhost:8000", "http://", "http://localhost:port", "ftp://x"])
def test_a_url_that_cannot_be_one_is_refused(url):
    with pytest.raises(UsageError, match=r"http://127\.0\.0\.1"):
        MTPLXClient(url=url)

"""The two completion routes, through the real openai client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from mtplxd.schema.routes import CHAT
from tests.support.daemon import HELLO, running_daemon
from tests.support.models import tiny_model

TEXT = "Hello from the script."

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on text completions


@pytest.mark.parametrize("tcp", [False, True], ids=["socket", "tcp"])
def test_the_openai_client_chats_completes_and_lists(daemon, tcp):
    client = daemon.openai(tcp)
    reply = client.chat.completions.create(model="any name", messages=HELLO)
    assert (reply.model, reply.object) == ("scripted", "chat.completion")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (TEXT, "stop")
    assert reply.usage.completion_tokens == len(TEXT)
    assert reply.timings["decode_tokens_per_second"] > 0
    assert reply.id == reply._request_id

    with client.chat.completions.stream(
        model="x", messages=HELLO, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == TEXT
    assert streamed.usage.completion_tokens == len(TEXT)

    assert client.completions.create(model="x", prompt="Go").choices[0].text == TEXT
    chunks = list(client.completions.create(model="x", prompt="Go", stream=True, max_tokens=5))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello"
    assert chunks[-1].choices[0].finish_reason == "length"

    assert [(m.id, m.context_length) for m in client.models.list()] == [("scripted", 32768)]
    assert client.models.retrieve("gpt-4o").id == "scripted"


def test_a_stream_has_the_role_first_usage_on_request_and_an_end_mark(daemon):
    def events(**fields):
        reply = daemon.fetch("POST", CHAT, {"messages": HELLO, "stream": True, **fields})
        assert reply.headers["Content-Type"].startswith("text/event-stream")
        *lines, end, nothing = reply.text.split("\n\n")
        assert (end, nothing) == ("data: [DONE]", "")
        return [json.loads(line.removeprefix("data: ")) for line in lines]

    plain = events()
    assert plain[0]["choices"][0]["delta"]["role"] == "assistant"
    assert [c["choices"][0]["finish_reason"] for c in plain] == [None] * (len(plain) - 1) + ["stop"]
    assert not any("usage" in chunk for chunk in plain)
    last = events(stream_options={"include_usage": True})[-1]
    assert last["choices"] == []
    assert last["usage"]["completion_tokens"] == len(TEXT)


@pytest.mark.parametrize("delay", [0, 0.002])
def test_streamed_text_joins_to_the_whole_reply(daemon, model, delay):
    model.reply, model.delay = "añb 日本語 🙂\n\ndata: [DONE]\n\n" * (2 if delay else 12), delay
    chunks = daemon.openai().chat.completions.create(model="x", messages=HELLO, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == model.reply


@pytest.mark.parametrize(
    ("asked", "drafted"), [(0, 0), (1, 1), (3, 3), (99, 4)], ids=["plain", "1", "3", "clamped"]
)
def test_a_request_chooses_its_depth(daemon, asked, drafted):
    daemon.client.update_settings(draft_block_size=2)
    reply = daemon.client.chat_completion(HELLO, draft_block_size=asked)
    assert reply["choices"][0]["message"]["content"] == TEXT
    assert sum(count > 0 for count in reply["usage"]["drafted_by_depth"]) == drafted


def test_stop_and_max_completion_tokens_end_the_reply(daemon):
    def ending(**fields):
        choice = daemon.client.chat_completion(HELLO, **fields)["choices"][0]
        return choice["message"]["content"], choice["finish_reason"]

    assert ending(stop=" the") == ("Hello from", "stop")
    assert ending(max_completion_tokens=7, user="ignored", store=False) == ("Hello f", "length")


def test_logprobs_have_one_entry_for_each_token_sent(daemon, model):
    model.reply = "añb"
    client = daemon.openai()
    fields = {"model": "x", "messages": HELLO, "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**fields).choices[0].logprobs.content
    assert bytes(byte for entry in whole for byte in entry.bytes).decode() == "añb"
    assert [len(entry.top_logprobs) for entry in whole] == [3] * 4
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**fields, stream=True)]
    assert [entry for c in chunks if c.logprobs for entry in c.logprobs.content] == whole

    legacy = client.completions.create(model="x", prompt="Go", logprobs=2).choices[0].logprobs
    assert legacy.token_logprobs == [entry.logprob for entry in whole]
    assert (legacy.text_offset[1], legacy.text_offset[3]) == (1, 2)
    assert legacy.top_logprobs[0]["a"] == whole[0].logprob


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"extra_body": {"mirostat": 2}}, "mirostat", "unsupported_parameter"),
        ({"temperature": -1}, "temperature", "invalid_value"),
        ({"messages": [{"role": "user", "content": "x" * 40000}]}, ..., "context_length_exceeded"),
    ],
    ids=["unsupported", "invalid", "too long"],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(daemon, stream, fields, param, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        daemon.openai().chat.completions.create(
            **{"model": "x", "messages": HELLO, "stream": stream, **fields}
        )
    assert (refusal.value.code, refusal.value.type) == (code, "invalid_request_error")
    assert param in (refusal.value.param, ...)


def test_no_request_makes_the_daemon_load_anything(daemon, model, tmp_path):
    named = {"messages": HELLO, "model": str(tmp_path)}
    assert daemon.fetch("POST", "/v1/chat/completions", named).status == 404
    for name in ("model", "head", "api_key_file"):
        assert daemon.fetch("PATCH", "/settings", {name: str(tmp_path)}).status == 400
    assert model.loads == 1


def test_requests_at_once_equal_the_same_requests_alone(tmp_path):
    tiny = tiny_model(tmp_path, head=True)
    flags = {"model": str(tiny.folder), "head": str(tiny.head), "quantize": "none"}
    with running_daemon(**flags, draft_block_size=2, prefix_cache_bytes=0) as daemon:

        def ask(prompt, **fields):
            fields = {"temperature": 0, "max_tokens": 24, "ignore_eos": True, **fields}
            reply = daemon.client.completion(prompt, **fields)
            return reply["choices"][0]["text"], reply["usage"]

        prompts = ["one", "and two", "then three of them", "4" * 50]
        alone = [ask(prompt) for prompt in prompts]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(ask, prompts)) == alone
        assert len({text for text, _ in alone}) == 4

        seeded = [ask("one", temperature=1, seed=seed)[0] for seed in (1, 1, 2, None, None)]
        assert seeded[0] == seeded[1]
        assert len(set(seeded)) == 4

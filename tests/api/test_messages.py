"""Anthropic's Messages API, through the real `anthropic` client and as Claude Code uses it."""

import json

import anthropic
import pydantic
import pytest

from mtplxd.api import limits
from mtplxd.api.routes import generation
from mtplxd.schema.routes import MESSAGES
from tests.support.chat import FAMILIES, QUESTION, TOOLS
from tests.support.daemon import Gate, running_daemon, wait_until
from tests.support.dialects import anthropic_client, messages_tools, named_events

FAMILY = FAMILIES["qwen"]
BASE = {"model": "claude-any", "max_tokens": 2000}
EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def model():
    return FAMILY.model("Hello.", head="adversarial")


def ask(daemon, stream, messages=QUESTION, **fields):
    """The message, put together by the client's own code if it is streamed."""
    api = anthropic_client(daemon).messages
    if not stream:
        raw = api.with_raw_response.create(**BASE | fields, messages=messages)
        return anthropic.types.Message.model_validate(raw.http_response.json())
    with api.stream(**BASE | fields, messages=messages) as events:
        return events.get_final_message()


@streamed_or_not
def test_a_tool_loop(daemon, model, stream):
    fields = {"tools": messages_tools(TOOLS), "thinking": {"type": "adaptive"}, "system": "Rules."}
    calls = [("read_file", {"number": 7, "path": "é.py"}), ("now", {})]
    model.reply = "Read it." + FAMILY.think[1] + "On it.\n" + FAMILY.calls(*calls)
    first = ask(daemon, stream, **fields)
    thought, text, *uses = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Read it.", "On it.", "tool_use")
    assert thought.signature
    assert [(use.name, use.input) for use in uses] == calls

    results = [
        {
            "type": "tool_result",
            "tool_use_id": uses[1].id,
            "content": "No clock.",
            "is_error": True,
        },
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": {"lines": 2}},
    ]
    history = [*QUESTION, {"role": "assistant", "content": first.content}]
    model.reply = "Seen." + FAMILY.think[1] + "Done."
    second = ask(daemon, stream, [*history, {"role": "user", "content": results}], **fields)
    assert (second.content[-1].text, second.stop_reason) == ("Done.", "end_turn")
    prompt = model.prompts[-1]
    order = ["Rules.", "Read it.", "On it.", "é.py", '{"lines": 2}', "Error: No clock."]
    assert sorted(order, key=prompt.index) == order
    usage = second.usage
    assert usage.cache_read_input_tokens > first.usage.input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == len(model.encode(prompt))
    assert usage.output_tokens == len(model.encode(model.reply))


def test_events_have_their_names_types_and_order(daemon, model):
    model.reply = FAMILY.thought("Hm.") + "A" + FAMILY.calls(("now", {})) + "\n\nB"
    body = {**BASE, "messages": QUESTION, "tools": messages_tools(TOOLS), "stream": True}
    events = named_events(daemon.fetch("POST", f"{MESSAGES}?beta=true", body).text)
    kinds = [EVENT.validate_python(event).type for event in events]
    assert (kinds[0], kinds[-2:]) == ("message_start", ["message_delta", "message_stop"])
    starts = [e for e in events if e["type"] == "content_block_start"]
    assert [e["content_block"]["type"] for e in starts] == ["thinking", "text", "tool_use", "text"]
    assert [e["index"] for e in events[1:-2]] == sorted(e["index"] for e in events[1:-2])
    assert events[kinds.index("content_block_stop") - 1]["delta"]["type"] == "signature_delta"
    assert events[0]["message"]["usage"]["input_tokens"] == len(model.encode(model.prompts[-1]))


@streamed_or_not
def test_each_way_to_end_has_its_reason(daemon, model, stream):
    model.reply = "one two three"
    stopped = ask(daemon, stream, stop_sequences=["three", " two"])
    assert (stopped.content[0].text, stopped.stop_reason) == ("one", "stop_sequence")
    assert stopped.stop_sequence == " two"
    assert ask(daemon, stream, max_tokens=2).stop_reason == "max_tokens"
    model.reply = ""
    assert ask(daemon, stream).content == []


@streamed_or_not
def test_a_malformed_call_reaches_the_client_as_an_object_that_no_tool_takes(stream):
    written = '{"path": "a", "force": True}'
    model = FAMILIES["json"].model(f'<tool_call>{{"name": "now", "arguments": {written}}}')
    with running_daemon(model.load) as daemon:
        [use] = ask(daemon, stream, tools=messages_tools(TOOLS)).content
    assert use.input == {"arguments": written}


def test_a_tool_that_asks_for_it_gets_its_input_as_it_is_written(daemon, model):
    model.reply, model.delay = FAMILY.calls(("write_file", {"content": "x" * 150})), 0.002
    tools = [tool | {"eager_input_streaming": True} for tool in messages_tools(TOOLS)]
    with anthropic_client(daemon).messages.stream(**BASE, messages=QUESTION, tools=tools) as events:
        pieces = [event.partial_json for event in events if event.type == "input_json"]
    assert len(pieces) > 1
    assert json.loads("".join(pieces)) == {"content": "x" * 150}


def test_tool_choice_and_structured_output_overrule_the_model(daemon, model):
    class Verdict(pydantic.BaseModel):
        sure: bool

    off = {"thinking": {"type": "disabled"}}
    forced = ask(
        daemon,
        True,
        **off,
        tools=messages_tools(TOOLS),
        tool_choice={"type": "tool", "name": "now"},
    )
    assert [(use.type, use.name) for use in forced.content] == [("tool_use", "now")]
    model.reply = '{"sure": true} and more'
    parse = anthropic_client(daemon).messages.parse
    assert parse(**BASE, **off, messages=QUESTION, output_format=Verdict).parsed_output.sure


def test_count_tokens_counts_the_prompt_even_past_the_context(daemon):
    count = anthropic_client(daemon).messages.count_tokens
    fields = {"system": "Rules.", "tools": messages_tools(TOOLS)}
    counted = count(model="any", messages=QUESTION, **fields).input_tokens
    assert counted == ask(daemon, False, **fields).usage.input_tokens
    long = [{"role": "user", "content": "Go." + "x" * 40_000}]
    assert count(model="any", messages=long, **fields).input_tokens == counted + 40_000


def test_the_sdks_tool_runner_goes_on_without_its_thread(daemon, model):
    def read_file(path: str) -> str:
        """Read a file."""
        return f"The text of {path}."

    calls = [FAMILY.calls(("read_file", {"path": path})) for path in "ab"]
    model.reply = lambda prompt: [*calls, "Done."][prompt.count("The text of")]
    runner = anthropic_client(daemon).beta.messages.tool_runner(
        model="any", max_tokens=200, messages=QUESTION, tools=[anthropic.beta_tool(read_file)]
    )
    assert runner.until_done().content[0].text == "Done."
    order = ["Go.", "The text of a.", "The text of b."]
    assert sorted(order, key=model.prompts[-1].index) == order


def test_claude_codes_conversations_share_their_prefix(daemon, model):
    def converse(fingerprint, question):
        billing = f"x-anthropic-billing-header: cc_version=2.1.{fingerprint}; cc_entrypoint=cli;"
        rules = {"type": "text", "text": "Rules. " * 50, "cache_control": {"type": "ephemeral"}}
        body = {
            **BASE,
            "system": [{"type": "text", "text": billing}, rules],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": question}]},
                {"role": "system", "content": "Reminder."},
            ],
            "tools": messages_tools(TOOLS),
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
            "metadata": {"user_id": "someone"},
        }
        headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "anything-2099-01-01"}
        return daemon.fetch("POST", f"{MESSAGES}?beta=true", body, headers).json["usage"]

    converse("a1b", "First?")
    usage = converse("c2d", "Second?")
    prompt = model.prompts[-1]
    assert usage["cache_read_input_tokens"] >= len(model.encode(prompt.partition("\nSecond?")[0]))
    assert "billing" not in prompt
    assert prompt.index("Second?") < prompt.index("Reminder.")


@streamed_or_not
@pytest.mark.parametrize("length", [40_000, 400_000])
def test_overflow_has_the_words_that_start_compaction(daemon, stream, length):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(daemon, stream, [{"role": "user", "content": "x" * length}])
    error = refusal.value.body["error"]
    *_, tokens, _, _, limit, _ = error["message"].split()
    assert error["message"] == f"prompt is too long: {tokens} tokens > {limit} maximum"
    assert (int(tokens), int(limit)) == (pytest.approx(length, rel=0.01), 32768)


def test_errors_have_anthropics_shape(daemon, model):
    with pytest.raises(anthropic.BadRequestError, match=r"content\[0\].*image") as refusal:
        ask(daemon, False, [{"role": "user", "content": [IMAGE]}])
    anthropic.types.ErrorResponse.model_validate(refusal.value.body)
    assert refusal.value.request_id.startswith("msg_")
    model.before_pass = lambda tokens: 1 / 0
    with pytest.raises(anthropic.APIStatusError, match="ZeroDivisionError") as failure:
        ask(daemon, True)
    assert failure.value.body["error"]["type"] == "api_error"


def test_the_key_may_come_in_either_header(model):
    with running_daemon(model.load, port=0, api_key="k3y") as daemon:
        for credential in ({"api_key": "k3y"}, {"auth_token": "k3y"}):
            [card] = anthropic_client(daemon, **credential).models.list()
            assert anthropic.types.ModelInfo.model_validate(card.to_dict()).id == "scripted"
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            anthropic_client(daemon, api_key="k3").messages.create(**BASE, messages=QUESTION)
    assert refusal.value.body["type"] == "error"


def test_a_silence_is_filled_with_pings_and_a_hang_up_cancels(daemon, model, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(generation, "WAIT_SECONDS", 0.01)
    model.before_pass = gate = Gate()
    connection = daemon.send("POST", MESSAGES, {**BASE, "messages": QUESTION, "stream": True})
    reply = connection.getresponse()
    names = [reply.readline() for _ in range(9)][::3]
    assert names == [b"event: message_start\n", *[b"event: ping\n"] * 2]
    reply.close()
    connection.close()
    wait_until(lambda: not daemon.daemon.collectors)
    gate.open()
    assert wait_until(lambda: daemon.client.stats().totals.requests) == {"cancelled": 1}

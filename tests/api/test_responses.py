"""OpenAI's Responses API, through the real `openai` client and as Codex uses it."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from mtplxd.api import limits
from mtplxd.api.routes import generation
from mtplxd.schema.routes import RESPONSES
from tests.support.chat import FAMILIES, TOOLS
from tests.support.daemon import Gate
from tests.support.dialects import named_events, responses_tools

FAMILY = FAMILIES["qwen"]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
PATCH = '*** Begin Patch\n+print("é\\n")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: patch"}
CODEX_TOOLS = [
    {"type": "custom", "name": "apply_patch", "description": "Edit.", "format": GRAMMAR},
    {"type": "namespace", "name": "mcp__fs__", "description": "", "tools": responses_tools(TOOLS)},
]
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def model():
    return FAMILY.model("Hello.", head="adversarial")


def ask(daemon, stream, input="Go.", **fields):
    """The response, put together by the client's own code if it is streamed."""
    api = daemon.openai().responses
    if not stream:
        raw = api.with_raw_response.create(model="any", input=input, **fields)
        return Response.model_validate(raw.http_response.json())
    with api.stream(model="any", input=input, **fields) as events:
        return events.get_final_response()


def events_of(daemon, **fields):
    body = {"input": "Go.", "stream": True, **fields}
    return named_events(daemon.fetch("POST", RESPONSES, body).text)


@streamed_or_not
@pytest.mark.parametrize("memory", ["items", "previous_response_id", "references"])
def test_a_tool_loop(daemon, model, stream, memory):
    fields = {"tools": responses_tools(TOOLS), "reasoning": {"effort": "low"}}
    calls = [("read_file", {"number": 7, "path": "é.py"}), ("now", {})]
    model.reply = "Read it." + FAMILY.think[1] + "On it.\n" + FAMILY.calls(*calls)
    thinking = len(model.encode("Read it." + FAMILY.think[1]))
    first = ask(daemon, stream, instructions="Old rules.", **fields)
    thought, _, *made = first.output
    assert (thought.content[0].text, first.output_text) == ("Read it.", "On it.")
    assert [(call.name, json.loads(call.arguments)) for call in made] == calls
    assert first.usage.output_tokens_details.reasoning_tokens == thinking

    results = [
        {"type": "function_call_output", "call_id": made[0].call_id, "output": "Its text."},
        {"type": "function_call_output", "call_id": made[1].call_id, "output": "Noon."},
    ]
    question = {"role": "user", "content": "Go."}
    if memory == "items":
        fields["input"] = [question, *first.output, *results]
    elif memory == "references":
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        fields["input"] = [question, *references, *results]
    else:
        fields |= {"input": results, "previous_response_id": first.id}
    model.reply = "Seen." + FAMILY.think[1] + "Done."
    second = ask(daemon, stream, instructions="New rules.", **fields)
    assert (second.output_text, second.status) == ("Done.", "completed")
    prompt = model.prompts[-1]
    order = ["New rules.", "Go.", "Read it.", "On it.", "é.py", "Its text.", "Noon."]
    assert sorted(order, key=prompt.index) == order
    assert (prompt.count("<|im_start|>assistant"), prompt.count("rules")) == (2, 1)
    assert second.usage.input_tokens == len(model.encode(prompt))
    assert second.usage.input_tokens_details.cached_tokens > 0


@streamed_or_not
def test_custom_and_namespaced_tools_come_back_as_they_were_declared(daemon, model, stream):
    model.reply = FAMILY.calls(
        ("apply_patch", {"input": PATCH}), ("mcp__fs__read_file", {"path": "7"}), ("now", {})
    )
    patch, read, now = ask(daemon, stream, tools=CODEX_TOOLS).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (read.namespace, read.name, read.arguments) == (
        "mcp__fs__",
        "read_file",
        '{"path": "7"}',
    )
    assert (now.namespace, now.name) == ("mcp__fs__", "now")
    assert "start: patch" in model.prompts[-1]

    parts = [{"type": "input_text", "text": "Patched."}, {"files": 1}]
    output = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": parts}
    history = [{"role": "user", "content": "Go."}, patch, read, output]
    ask(daemon, stream, history, tools=CODEX_TOOLS)
    written = (FAMILY.write("apply_patch", {"input": PATCH}), "=mcp__fs__read_file>")
    assert all(text in model.prompts[-1] for text in (*written, 'Patched.\n{"files": 1}'))


@streamed_or_not
def test_codexs_added_and_searched_tools_can_be_called(daemon, model, stream):
    query = {"type": "object", "properties": {"query": {"type": "string"}}}
    search = {"type": "tool_search", "execution": "client", "parameters": query}
    added = {"type": "additional_tools", "role": "developer", "tools": [CODEX_TOOLS[0], search]}
    model.reply = FAMILY.calls(("apply_patch", {"input": PATCH}), ("tool_search", {"query": "7"}))
    first = ask(daemon, stream, [added, {"role": "user", "content": "Go."}])
    patch, asked = first.output
    assert (patch.type, patch.input) == ("custom_tool_call", PATCH)
    assert (asked.type, asked.arguments) == ("tool_search_call", {"query": "7"})

    found = {"type": "tool_search_output", "call_id": asked.call_id, "tools": CODEX_TOOLS[1:2]}
    model.reply = FAMILY.calls(("mcp__fs__read_file", {"path": "7"}))
    second = ask(daemon, stream, [found], previous_response_id=first.id)
    assert (second.output[0].namespace, second.output[0].arguments) == (
        "mcp__fs__",
        '{"path": "7"}',
    )
    assert model.prompts[-1].startswith(model.prompts[-2])
    assert '"name": "mcp__fs__read_file"' in model.prompts[-1]


@streamed_or_not
def test_openais_own_shell_and_patch_tools_are_offered_and_called(daemon, model, stream):
    change = {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b"}
    calls = FAMILY.calls(("shell", {"commands": ["ls"]}), ("apply_patch", change))
    model.reply, tools = calls, [{"type": "shell"}, {"type": "apply_patch"}]
    shell, patch = ask(daemon, stream, tools=tools).output
    assert (shell.type, shell.action.commands) == ("shell_call", ["ls"])
    assert (patch.type, patch.operation.to_dict()) == ("apply_patch_call", change)
    results = [
        {"type": "shell_call_output", "call_id": shell.call_id, "output": [{"stdout": "a.py"}]},
        {"type": "apply_patch_call_output", "call_id": patch.call_id, "status": "failed"},
    ]
    ask(daemon, stream, [{"role": "user", "content": "Go."}, shell, patch, *results], tools=tools)
    order = [change["diff"], '[{"stdout": "a.py"}]', '{"status": "failed"}']
    assert sorted(order, key=model.prompts[-1].index) == order


def test_events_have_their_names_types_and_order(daemon, model):
    calls = FAMILY.calls(("apply_patch", {"input": PATCH}), ("mcp__fs__now", {}))
    model.reply = FAMILY.thought("Hm.") + "On it." + calls
    events = events_of(daemon, tools=CODEX_TOOLS, reasoning={"summary": "auto"}, top_logprobs=1)
    kinds = [EVENT.validate_python(event).type.removeprefix("response.") for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (kinds[:2], kinds[-1]) == (["created", "in_progress"], "completed")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    streams = ("reasoning_text", "reasoning_summary_text", "output_text", "custom_tool_call_input")
    for stream, text in zip(
        (*streams, "function_call_arguments"), ("Hm.", "Hm.", "On it.", PATCH, "{}"), strict=True
    ):
        deltas = (e["delta"] for e in events if e["type"] == f"response.{stream}.delta")
        assert "".join(deltas) == text
        assert kinds.index(f"{stream}.delta") < kinds.index(f"{stream}.done")


def test_thinking_comes_back_from_encrypted_content_alone(daemon, model):
    model.reply = FAMILY.thought("A secret plan.") + FAMILY.calls(("now", {}))
    fields = {"tools": responses_tools(TOOLS), "store": False}
    thought, call = ask(daemon, False, include=["reasoning.encrypted_content"], **fields).output
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    foreign = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}
    ask(daemon, False, [{"role": "user", "content": "Go."}, foreign, sealed, call], **fields)
    assert FAMILY.thought("A secret plan.") in model.prompts[-1]


def test_structured_output_tool_choice_and_logprobs(daemon, model):
    class Verdict(pydantic.BaseModel):
        sure: bool

    off, api = {"reasoning": {"effort": "none"}}, daemon.openai().responses
    named = {"type": "function", "name": "now"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        forced = ask(
            daemon,
            False,
            **off,
            tools=responses_tools(TOOLS),
            tool_choice=choice,
            parallel_tool_calls=False,
        )
        assert [call.name for call in forced.output] == ["now"]
    [part] = ask(daemon, False, top_logprobs=2).output[0].content
    assert "".join(entry.token for entry in part.logprobs) == "Hello."
    model.reply = '{"sure": true} and more'
    assert api.parse(model="any", input="Go.", text_format=Verdict, **off).output_parsed.sure


def test_a_reply_that_is_cut_is_incomplete(daemon):
    response = ask(daemon, False, max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.output_text, response.output[0].status) == ("He", "incomplete")
    assert events_of(daemon, max_output_tokens=2)[-1]["type"] == "response.incomplete"


@pytest.fixture
def small_store(monkeypatch):
    monkeypatch.setattr(limits, "STORE_BYTES", 33_000)


def test_the_store_is_bounded_and_says_when_a_response_is_gone(small_store, daemon, model):
    api = daemon.openai().responses
    used, unused = (ask(daemon, False, letter * 10_000).id for letter in "ab")
    assert api.retrieve(used).output_text == "Hello."
    deleted, unstored = ask(daemon, False, "c" * 10_000).id, ask(daemon, False, store=False).id
    api.delete(deleted)
    for gone in (unused, deleted, unstored):
        with pytest.raises(openai.BadRequestError, match="whole conversation") as refusal:
            ask(daemon, True, previous_response_id=gone)
        assert refusal.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError):
            api.retrieve(gone)
    second = ask(daemon, False, "Second.", previous_response_id=used)
    ask(daemon, False, "Third.", previous_response_id=second.id)
    assert model.prompts[-1].count("Hello.") == 2
    assert "a" * 10_000 in model.prompts[-1]


def test_failures_in_a_stream_are_events_that_codex_knows(daemon, model):
    overflow = events_of(daemon, input="x" * 40_000)[-1]
    assert overflow["type"] == "response.failed"
    assert overflow["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        ask(daemon, False, "x" * 40_000)
    model.before_pass = lambda tokens: 1 / 0
    assert EVENT.validate_python(events_of(daemon)[-1]).response.error.code == "server_error"


def test_a_silence_is_filled_with_events(daemon, model, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(generation, "WAIT_SECONDS", 0.01)
    model.before_pass = gate = Gate()
    with daemon.openai().responses.stream(model="any", input="Go.") as events:
        assert [next(events).type for _ in range(5)][1:] == ["response.in_progress"] * 4
        gate.open()
        assert events.get_final_response().output_text == "Hello."

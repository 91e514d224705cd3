"""One conversation means the same in all three dialects."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mtplxd.schema import routes
from mtplxd.schema.messages import Block, MessagesRequest
from mtplxd.schema.responses import Item, ResponsesRequest
from tests.api.test_any_request import check, fields_of
from tests.support.chat import FAMILIES, QUESTION, TOOLS
from tests.support.daemon import running_daemon
from tests.support.dialects import messages_tools, responses_tools
from tests.support.models import edit_json, tiny_model
from tests.support.scripted import TEMPLATE

TEXT = st.lists(st.sampled_from([*'ab é\n"{', "<|im_end|>"]), min_size=1, max_size=4).map("".join)
CALLS = st.lists(st.tuples(TEXT, TEXT), max_size=2)  # each one's argument and result
TURNS = st.lists(
    st.tuples(st.sampled_from(["user", "system"]), TEXT)
    | st.tuples(st.just("assistant"), TEXT, st.just("") | TEXT, CALLS),
    max_size=4,
)


def in_each_dialect(turns):
    chat, messages, items = [*QUESTION], [*QUESTION], [*QUESTION]
    for number, (role, text, *reply) in enumerate(turns):
        if role != "assistant":
            for history in (chat, messages, items):
                history.append({"role": role, "content": [{"type": "text", "text": text}]})
            continue
        thought, calls = reply
        said = {"role": role, "content": text, "reasoning_content": thought, "tool_calls": []}
        blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
        chat.append(said)
        messages.append({"role": role, "content": blocks})
        items.append(
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]}
        )
        items.append({"role": role, "content": [{"type": "output_text", "text": text}]})
        results, outputs = [], []
        for index, (path, result) in enumerate(calls):
            id, arguments = f"c{number}{index}", {"path": path}
            function = {"name": "read_file", "arguments": json.dumps(arguments)}
            said["tool_calls"].append({"id": id, "function": function})
            chat.append({"role": "tool", "tool_call_id": id, "content": result})
            blocks.append({"type": "tool_use", "id": id, "name": "read_file", "input": arguments})
            results.append({"type": "tool_result", "tool_use_id": id, "content": result})
            items.append({"type": "function_call", "call_id": id, **function})
            outputs.append({"type": "function_call_output", "call_id": id, "output": result})
        messages += [{"role": "user", "content": results}] if results else []
        items += outputs
    return chat, messages, items


@pytest.fixture(scope="module", params=[FAMILIES["qwen"].template, TEMPLATE], ids=["own", "plain"])
def served(request, tmp_path_factory):
    """A real model, and the prompt and reply tokens of each request that its engine gets."""
    tiny = tiny_model(tmp_path_factory.mktemp("tiny"), head=True, max_position_embeddings=2048)
    edit_json(tiny.folder / "tokenizer_config.json", chat_template=request.param)
    with running_daemon(model=str(tiny.folder), head=str(tiny.head)) as daemon:
        submit, daemon.runs = daemon.daemon.engine.submit, []

        def watch(request, listener):
            on_tokens, reply = listener.on_tokens, []
            listener.on_tokens = lambda new, round: (reply.extend(new), on_tokens(new, round))
            daemon.runs.append((request.prompt, request.sampling, reply))
            return submit(request, listener)

        daemon.daemon.engine.submit = watch
        yield daemon


@settings(max_examples=20)
@example(
    turns=[("assistant", "On it.", "Hm.", [("a", "1"), ("b", "2")])],
    system="Rules.",
    tools=TOOLS[1:],
    thinks=True,
)
@given(turns=TURNS, system=TEXT, tools=st.sampled_from([[], TOOLS[1:2]]), thinks=st.booleans())
def test_one_conversation_gives_the_same_prompt_and_tokens(served, turns, system, tools, thinks):
    chat, messages, items = in_each_dialect(turns)
    effort, mode = ("high", "enabled") if thinks else ("none", "disabled")
    bodies = {
        routes.CHAT: {
            "messages": [{"role": "system", "content": system}, *chat],
            "tools": tools,
            "reasoning_effort": effort,
            "max_completion_tokens": 6,
        },
        routes.MESSAGES: {
            "system": system,
            "messages": messages,
            "tools": messages_tools(tools),
            "thinking": {"type": mode},
            "max_tokens": 6,
        },
        routes.RESPONSES: {
            "instructions": system,
            "input": items,
            "tools": responses_tools(tools),
            "reasoning": {"effort": effort},
            "max_output_tokens": 6,
        },
    }
    for path, body in bodies.items():
        assert served.fetch("POST", path, body | {"seed": 1, "temperature": 1}).status == 200
    first, second, third = served.runs[-3:]
    assert first == second == third
    assert first[2]


@settings(max_examples=60)
@given(fields_of(Block), fields_of(MessagesRequest), st.sampled_from(["tool_use", "tool_result"]))
def test_no_messages_request_gives_a_500(served, block, fields, kind):
    messages = [
        {"role": role, "content": [{"type": kind, **block}]} for role in ("assistant", "user")
    ]
    check(served, "POST", routes.MESSAGES, {"messages": messages, "max_tokens": 2, **fields})


@settings(max_examples=60)
@given(fields_of(Item), fields_of(ResponsesRequest), st.sampled_from(["message", "function_call"]))
def test_no_responses_request_gives_a_500(served, item, fields, kind):
    body = {"input": [*QUESTION, {"type": kind, **item}], "max_output_tokens": 2, **fields}
    check(served, "POST", routes.RESPONSES, body)

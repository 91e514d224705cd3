"""All that a client sends reaches the model, and nothing of ours is added to it."""

import json

import pytest
from mlx_lm.tool_parsers import json_tools, pythonic

from mtplxd.errors import RequestError
from mtplxd.schema.messages import MessagesRequest
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.schema.responses import ResponsesRequest
from mtplxd.settings import Settings
from tests.support.chat import QUESTION, STRING, TOOLS, Bench, decoded, family_bench, template_bench
from tests.support.dialects import messages_tools
from tests.support.scripted import ScriptedModel

CALL = {"name": "read_file", "arguments": '{"path": "a"}'}
USE = {"type": "tool_use", "id": "c", "name": "read_file", "input": {"path": "a"}}
CACHED_SEARCH = {"type": "web_search", "external_web_access": False}  # Codex's default
# It lists the tools, drops past calls, and gives a result to the user.
FORGETS_CALLS = (
    "{{ tools | tojson }} FORM {% for m in messages %}"
    "[{{ 'user' if m.role == 'tool' else m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def prompt(request_type, bench=None, **body):
    bench = bench or family_bench("qwen")
    prepared = bench.chat.prepare(request_type.parse(body), Settings(), "test")
    return bench.model.tokenizer.decode(prepared.request.prompt)


def loops(result):
    """A call and its result, in each dialect."""
    chat = [says("assistant", "", tool_calls=[{"id": "c", "function": CALL}]), says("tool", result)]
    answer = {"type": "tool_result", "tool_use_id": "c", "content": result}
    items = [{"type": "function_call", **CALL}, {"type": "function_call_output", "output": result}]
    return {
        ChatRequest: {"messages": QUESTION + chat},
        MessagesRequest: {
            "messages": [*QUESTION, says("assistant", [USE]), says("user", [answer])]
        },
        ResponsesRequest: {"input": QUESTION + items},
    }


def test_a_template_that_drops_calls_gets_them_in_the_form_that_it_asks_for_and_no_more():
    form = '<tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call>'
    bench = template_bench("{# SmolLM #}" + FORGETS_CALLS.replace("FORM", form))
    assert prompt(ChatRequest, bench, tools=TOOLS, **loops("37")[ChatRequest]).endswith(
        f"{form} [user]Go."
        '[assistant]<tool_call>\n{"name": "read_file", "arguments": {"path": "a"}}\n</tool_call>'
        "[user]<tool_response>\n37\n</tool_response>[assistant]"
    )


@pytest.mark.parametrize("parser", [pythonic, json_tools])
def test_a_dropped_call_is_written_so_that_the_models_own_parser_reads_it(parser):
    model = ScriptedModel(template=FORGETS_CALLS)
    model.tokenizer._tool_call_start = parser.tool_call_start
    model.tokenizer._tool_call_end = parser.tool_call_end
    model.tokenizer._tool_parser = parser.parse_tool_call
    bench = Bench(model)
    text = prompt(ChatRequest, bench, tools=TOOLS, **loops("37")[ChatRequest])
    written = text.partition("[assistant]")[2].partition("[user]")[0]
    assert decoded(bench.parse(written, tools=TOOLS)[0]) == [("read_file", {"path": "a"})]


@pytest.mark.parametrize(
    "result",
    [
        {"count": 37, "unit": "é"},
        {"text": "bolts", "count": 37},
        {"type": "text", "data": 37},
        [{"type": "file", "name": "a"}, {"type": "folder"}],
        [3, 7],
        37,
        False,
        {},
    ],
)
def test_a_result_of_any_json_is_that_json_in_each_dialect(result):
    expected = prompt(ChatRequest, **loops(json.dumps(result, ensure_ascii=False))[ChatRequest])
    assert [prompt(kind, **body) for kind, body in loops(result).items()] == [expected] * 3


@pytest.mark.parametrize(
    "image", [{"type": "image", "source": {}}, {"type": "input_image", "image_url": "data:,"}]
)
def test_an_image_without_data_in_a_result_is_refused_by_place_in_each_dialect(image):
    for kind, body in loops(["Look.", image]).items():
        with pytest.raises(RequestError, match=r"\[1\]: .* send the image as base64"):
            kind.parse(body)


def test_the_older_form_of_a_call_is_a_call():
    older = [says("assistant", None, function_call=CALL), says("function", "37", name="read_file")]
    expected = prompt(ChatRequest, **loops("37")[ChatRequest])
    assert prompt(ChatRequest, messages=QUESTION + older) == expected


@pytest.mark.parametrize("kind", loops(""))
def test_what_one_dialect_reads_all_do(kind):
    source = {"type": "text", "data": "Its text."}
    document = {"type": "document", "source": source, "title": "Q3", "context": "A draft."}
    billed = says("system", "x-anthropic-billing-header: a1b\nMore rules.")
    turns = {
        "input" if kind is ResponsesRequest else "messages": [billed, says("user", [document])]
    }
    assert prompt(kind, template_bench(), system="Rules.", instructions="Aims.", **turns) == (
        "<|im_start|>system\nRules.\n\nAims.\n\nMore rules.<|im_end|>\n<|im_start|>user\n"
        "title: Q3\ncontext: A draft.\nIts text.<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_name_opens_its_message_but_not_a_reply_that_goes_on():
    turns = [says("user", "Hi.", name="Ann"), says("assistant", "Yes?", name="Bo")]
    text = prompt(ChatRequest, messages=[*turns, *QUESTION, says("assistant", "So", name="Bo")])
    assert ("\nAnn: Hi.<" in text, "\nBo: Yes?<" in text, text.count("Bo")) == (True, True, 1)


@pytest.mark.parametrize(
    ("kind", "body", "param"),
    [
        (ChatRequest, {"messages": QUESTION, "input": "More."}, "input"),
        (ChatRequest, {"messages": QUESTION, "documents": [{"text": "More."}]}, "documents"),
        (ChatRequest, {"messages": QUESTION, "web_search_options": {}}, "web_search_options"),
        (ChatRequest, {"messages": [says("user", {"words": "Hi."})]}, "messages[0].content[0]"),
        (ChatRequest, {"messages": [says("user", "", function_call=CALL)]}, "messages[0]"),
        (CompletionRequest, {"prompt": "Go.", "system": "Rules."}, "system"),
        (
            CompletionRequest,
            {"prompt": "a", "repeat_penalty": 2, "repeat_last_n": 9},
            "repeat_last_n",
        ),
        (ResponsesRequest, {"input": "Go.", "messages": QUESTION}, "messages"),
        (ResponsesRequest, {"input": "Go.", "tools": [{"type": "web_search"}]}, "tools[0]"),
        (ResponsesRequest, {"input": "Go.", "tools": [CACHED_SEARCH]}, "tools[0]"),
        (ResponsesRequest, {"input": [{"type": "novel"}]}, "input[0]"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(kind, body, param):
    with pytest.raises(RequestError) as refusal:
        kind.parse(body)
    assert refusal.value.param == param


def test_anthropics_own_bash_tool_is_offered():
    tools = [{"type": "bash_20250124", "name": "bash"}]
    listed = prompt(MessagesRequest, messages=QUESTION, tools=tools).split("\n")[1]
    [tool] = json.loads(listed.removesuffix("<|im_end|>"))
    assert tool["function"]["name"] == "bash"
    assert tool["function"]["parameters"]["properties"]["command"] == STRING


def test_a_deferred_tool_is_shown_where_it_is_found_so_the_prefix_stays():
    tools = messages_tools(TOOLS[1:2])
    deferred = [*tools, {"name": "later", "description": "Its use.", "defer_loading": True}]
    before = prompt(MessagesRequest, messages=QUESTION, tools=tools)
    assert prompt(MessagesRequest, messages=QUESTION, tools=deferred) == before
    found = loops([{"type": "tool_reference", "tool_name": "later"}])[MessagesRequest]
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "later"}}
    for body in (
        found,
        {"messages": [*QUESTION, says("assistant", "A"), says("system", [addition])]},
    ):
        text = prompt(MessagesRequest, tools=deferred, **body)
        assert "Its use." in text.removeprefix(before)
        assert text.startswith(before)


def test_with_a_hosted_search_the_deferred_tools_are_listed():
    later = {"name": "later", "defer_loading": True}
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "later" in prompt(MessagesRequest, messages=QUESTION, tools=[later, search])
    assert "later" in prompt(ResponsesRequest, input="Go.", tools=[later, {"type": "tool_search"}])
    assert "later" not in prompt(ResponsesRequest, input="Go.", tools=[later])


def test_a_system_message_may_last_until_the_next_question():
    history = [*QUESTION, says("system", "For now.", clear_at="next_user_message")]
    assert "For now." in prompt(MessagesRequest, messages=history)
    assert "For now." not in prompt(MessagesRequest, messages=history + QUESTION)


def test_the_latest_effort_and_the_wish_to_keep_thinking_reach_the_template():
    bench = template_bench("{{ reasoning_effort }} {{ preserve_thinking }} {{ clear_thinking }}")
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    reasoning = {"effort": "high", "context": "all_turns"}
    claude = {
        "messages": [*QUESTION, says("system", [], output_config={"effort": "low"})],
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    codex = {"input": [*QUESTION, update], "reasoning": reasoning}
    for kind, body in ((MessagesRequest, claude), (ResponsesRequest, codex)):
        assert prompt(kind, bench, **body) == "low True False"


def test_between_tools_is_served_without_thinking_first():
    between, off = (
        prompt(MessagesRequest, messages=QUESTION, thinking={"type": kind})
        for kind in ("between_tools", "disabled")
    )
    assert between == off


def test_a_schema_is_shown_only_if_it_has_words_for_the_model():
    def asked(schema):
        return prompt(ChatRequest, messages=QUESTION, json_schema=schema)

    assert asked({"properties": {"description": STRING}}) == prompt(ChatRequest, messages=QUESTION)
    described = {"properties": {"city": STRING | {"description": "In French."}}}
    assert f"{json.dumps(described)}<|im_end|>\n<|im_start|>assistant" in asked(described)

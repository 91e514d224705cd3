"""Everyday schemas reach the template, the typing of arguments and the grammar alike."""

import enum
import json
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from mtplxd.chat.json_schema import Inliner
from mtplxd.errors import RequestError
from tests.chat.test_grammar import allows, following
from tests.support.chat import FAMILIES, STRING, TOOLS, decoded, family_bench, template_bench, tool
from tests.support.templates import quirk_bench


class Mode(enum.Enum):
    FAST = "fast"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Node(pydantic.BaseModel):
    kind: Literal["node"]
    child: "Node | None" = None


class Arguments(pydantic.BaseModel):
    cat: Cat
    mode: Mode
    description: str | None = None
    tree: Node | None = None


def declared(parameters, **fields):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **fields}}


def test_a_template_that_reads_only_types_gets_every_field():
    prompt = quirk_bench("gemma").prompt(tools=[declared(Arguments.model_json_schema())])
    assert prompt.startswith(
        "f(cat:object(kind:string['cat'];);mode:string['fast'];description:string?;"
        "tree:object?(kind:string['node'];child:object?;);)"
    )


FIELDS = {"type": "object", "properties": {"id": STRING}, "required": ["id"]}
MORE = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize(
    "parameters",
    [
        {"allOf": [FIELDS, MORE]},
        {"$ref": "#/definitions/a~1b", "definitions": {"a/b": FIELDS}, **MORE},
        {**FIELDS, "allOf": [{"$ref": "#/$defs/More"}], "$defs": {"More": MORE}},
        {**FIELDS, "anyOf": [MORE, {"properties": {"other": STRING}, "required": ["other"]}]},
    ],
)
def test_a_composed_schema_has_the_same_fields_everywhere(parameters):
    tools = [declared(parameters)]
    prompt = quirk_bench("gemma").prompt(tools=tools)
    assert "id:string;" in prompt
    assert "n:integer;" in prompt
    for name in ("qwen", "gemma", "json"):
        bench, write = family_bench(name), FAMILIES[name].calls
        call = ("f", {"id": "7", "n": 7})
        assert decoded(bench.parse(write(call), tools=tools)[0]) == [call]
        orders = (write(call), write(("f", {"n": 7, "id": "7"})))
        assert any(allows(bench, text, tools=tools, tool_choice="required") for text in orders)
        assert not allows(bench, write(("f", {"id": "7"})), tools=tools, tool_choice="required")


def test_the_inlined_schema_is_bounded():
    def link(index):
        following = {"$ref": f"#/$defs/d{index + 1}"}
        return {"properties": dict.fromkeys("abc", following)}

    chain = {f"d{index}": link(index) for index in range(1000)} | {"d1000": STRING}
    normal = Inliner().inline({"$ref": "#/$defs/d0", "$defs": chain})
    assert len(json.dumps(normal)) < 1_000_000
    assert "properties" in normal["properties"]["a"]


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


EMAIL = r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+\.[a-z]{2,}$"
PET = Annotated[Cat | Node, pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("schema", "good", "bad", "unenforced"),
    [
        (of(set[int]), [1], ["a"], ["uniqueItems"]),
        (of(Path), "a/b", 1, ["format"]),
        (of(bytes), "a", 1, ["format"]),
        (of(pydantic.UUID4), "a", 1, ["format"]),
        (of(dict[Mode, int]), {"fast": 1}, {"fast": "a"}, ["propertyNames"]),
        ({"type": "string", "format": "base64", "pattern": "^[A-Z]*$"}, "A", "a", ["format"]),
        ({"type": "string", "format": "email", "pattern": EMAIL}, "a@b.co", "a", ["pattern"]),
        ({"oneOf": [FIELDS, {"type": "object", **MORE}]}, {"n": 1}, {}, ["oneOf"]),
        (of(Decimal), 1.5, [], None),
        (of(PET), {"kind": "cat"}, {"kind": "dog"}, None),
    ],
)
def test_what_cannot_be_enforced_is_named_and_the_rest_is_enforced(schema, good, bad, unenforced):
    schema = dict(schema)
    whole = tool("f", ["x"], x=schema)["function"]["parameters"]
    whole["$defs"] = schema.pop("$defs", {})
    bench, answer = family_bench("json"), {"response_format": following(whole)}
    forced = {"tools": [declared(whole)], "tool_choice": "required"}
    for value in (good, bad):
        assert allows(bench, json.dumps({"x": value}), **answer) == (value is good)
    assert allows(bench, FAMILIES["json"].calls(("f", {"x": good})), **forced)
    if unenforced is None:
        return
    assert list(bench.prepare(**forced).unenforced) == unenforced
    answer["response_format"]["json_schema"]["strict"] = True
    for strict in (answer, forced | {"tools": [declared(whole, strict=True)]}):
        with pytest.raises(RequestError) as refusal:
            bench.prepare(**strict)
        assert refusal.value.code == "invalid_schema"


CALL = '{"name": "read_file", "arguments": {"path": "a"}}'


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        ("No call, <tool> or not.", "No call, <tool> or not.", 0),
        ("", "", 0),
        (f"On it.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "On it.", 2),
        (f"<tool_call>[\n{CALL},\n{CALL}\n]</tool_call>", "", 2),
        ("I cannot.<tool_call>[]</tool_call>", "I cannot.", 0),
    ],
)
def test_a_model_whose_template_has_no_tools_may_answer_or_call(text, content, count):
    assert allows(template_bench(), text, tools=TOOLS)
    reply, reason = template_bench().parse(text, tools=TOOLS)
    assert (reply.content, decoded(reply)) == (content, [("read_file", {"path": "a"})] * count)
    assert reason == ("tool_calls" if count else "stop")


def test_such_a_models_calls_are_held_to_their_schemas():
    bench = template_bench()
    for call in (CALL.replace("read_file", "other"), CALL.replace('"a"', "1"), "{}", CALL[:-1]):
        assert not allows(bench, f"<tool_call>{call}</tool_call>", tools=TOOLS)
    invented = CALL.replace('"a"', '"a", "force": true')
    assert not allows(bench, f"<tool_call>{invented}</tool_call>", tools=TOOLS)
    assert not allows(bench, "No.", tools=TOOLS, tool_choice="required")
    assert not allows(bench, "<tool_call>[]</tool_call>", tools=TOOLS, tool_choice="required")
    broken = bench.prepare(tools=[tool("f", x={"type": "thing"})])
    assert (broken.unenforced, bool(broken.request.grammar)) == (("parameters",), True)


def test_such_a_model_is_shown_its_tools_and_its_own_past_calls():
    made = [{"id": "a", "function": json.loads(CALL)}]
    history = [
        {"role": "system", "content": "Rules."},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": made},
        {"role": "tool", "tool_call_id": "a", "content": "Its text."},
    ]
    plain = template_bench().model.tokenizer.chat_template
    prompt = template_bench().prompt(history, tools=TOOLS)
    system, _, call, result, _ = prompt.split("<|im_end|>")
    assert system.startswith("<|im_start|>system\nRules.\n\n")
    assert len(json.loads(system.partition("<tools>")[2].partition("</tools>")[0])) == len(TOOLS)
    assert call.endswith(f"assistant\n<tool_call>\n{CALL}\n</tool_call>")
    assert result == "\n<|im_start|>user\n<tool_response>\nIts text.\n</tool_response>"
    assert template_bench("{# SmolLM #}" + plain).prompt(history, tools=TOOLS) == prompt


@pytest.mark.parametrize("name", FAMILIES)
def test_a_strings_pattern_is_enforced_or_named_in_every_format_of_calls(name):
    forced = {"tools": [tool("f", ["x"], x={"type": "string", "pattern": "^a+$"})]}
    bench, forced["tool_choice"] = family_bench(name), "required"
    is_let_through = allows(bench, FAMILIES[name].calls(("f", {"x": "b"})), **forced)
    assert list(bench.prepare(**forced).unenforced) == ["pattern"] * bool(is_let_through)

import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers

from mtplxd.errors import RequestError
from mtplxd.schema.requests import ChatRequest
from mtplxd.settings import Settings
from tests.support.chat import (
    FAMILIES,
    QUESTION,
    STRING,
    TOOLS,
    Bench,
    decoded,
    family_bench,
    template_bench,
    tool,
)
from tests.support.scripted import EOS, ScriptedModel
from tests.support.templates import quirk_bench

every_family = pytest.mark.parametrize("name", FAMILIES)
READ = ("read_file", {"lines": [1, 2], "number": 7, "path": 'a "b"\n<c>'})
PERSON = {
    "type": "object",
    "properties": {"name": STRING, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
EDIT = tool(
    "edit",
    ["mode", "who"],
    dry={"type": "boolean"},
    mode={"enum": ["add", "cut", 3]},
    note={"anyOf": [STRING, {"type": "null"}]},
    tags={"type": "array", "items": {"$ref": "#/properties/mode"}},
    who={"$ref": "#/$defs/Person"},
)
EDIT["function"]["parameters"] |= {"$defs": {"Person": PERSON}, "additionalProperties": False}


def following(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def allows(bench, text, **fields):
    grammar = bench.prepare(**fields).request.grammar
    tokens = bench.model.encode(text)
    masks = grammar.masks(tokens)
    return len(masks) == len(tokens) + 1 and masks[-1, EOS]


def wander(bench, seed, **fields):
    """Random allowed tokens, leaning towards those that close things."""
    grammar, random = bench.prepare(**fields).request.grammar, np.random.default_rng(seed)
    closing = [EOS, *b'"}],']
    tokens, planned = [], []
    while len(tokens) < 3000:
        [mask] = grammar.masks(())
        if not planned and mask.sum() > 100 and random.random() < 0.3:
            planned = next(
                (
                    ending
                    for text in ('<|"|>', "</arg_value>", "\n</parameter>")
                    if text.strip() in bench.model.tokenizer.chat_template
                    and len(grammar.masks(ending := bench.model.encode(text))) > len(ending)
                ),
                [],
            )
        weights = mask.astype(float)
        weights[closing] *= 30
        token = planned.pop(0) if planned else random.choice(len(mask), p=weights / weights.sum())
        if token == EOS:
            return tokens
        grammar.advance(int(token))
        tokens.append(int(token))
    raise AssertionError("the reply never ended")


@pytest.mark.parametrize("seed", range(5))
def test_whatever_the_masks_allow_is_valid(seed):
    bench = template_bench()
    reply, _ = bench.parse(wander(bench, seed, response_format=following(PERSON)))
    jsonschema.validate(json.loads(reply.content), PERSON)


@every_family
@pytest.mark.parametrize("seed", range(4))
def test_whatever_a_forced_call_allows_parses_and_is_valid(name, seed):
    bench = family_bench(name)
    fields = {"tools": [EDIT, *TOOLS], "tool_choice": EDIT, "reasoning_effort": "none"}
    reply, reason = bench.parse(wander(bench, seed, **fields), **fields)
    [(called, arguments)] = decoded(reply)
    assert (called, reply.content, reason) == ("edit", "", "tool_calls")
    jsonschema.validate(arguments, EDIT["function"]["parameters"])


@every_family
def test_a_forced_call_is_written_as_the_family_writes_calls(name):
    bench, family = family_bench(name), FAMILIES[name]
    required = {"tools": TOOLS, "tool_choice": "required"}
    two = family.calls(READ, ("now", {}))
    assert allows(bench, two, **required)
    assert allows(bench, family.thought("Which?") + two, **required)
    assert not allows(bench, two, **required, parallel_tool_calls=False)
    assert not allows(bench, "No.", **required)
    assert not allows(bench, family.calls(("read_file", {})), **required)
    assert not allows(bench, family.calls(("read_file", READ[1] | {"number": "x"})), **required)
    assert not allows(bench, family.calls(("other", {})), **required)
    assert not allows(bench, family.calls(READ), tools=TOOLS, tool_choice=TOOLS[2])


@pytest.mark.parametrize("name", ["qwen", "gemma"])
def test_thinking_comes_before_the_constrained_part(name):
    bench, family = family_bench(name), FAMILIES[name]
    as_json = {"response_format": {"type": "json_object"}}
    thought_out = "Free text {" + family.think[1] + '{"a": 1}'
    assert allows(bench, thought_out, **as_json, reasoning_effort="low")
    assert not allows(bench, '{"a": 1}', **as_json, reasoning_effort="low")
    assert not allows(bench, "x" + family.think[1] + "text", **as_json, reasoning_effort="low")
    assert not allows(bench, family.think[0] + thought_out, **as_json, reasoning_effort="none")
    assert allows(bench, '{"a": 1}', **as_json)


def test_with_tools_and_a_format_the_reply_is_a_call_or_the_answer():
    bench, fields = family_bench("qwen"), {"tools": TOOLS, "response_format": following(PERSON)}
    answer = '{"name": "<function=now>", "age": 1}'
    assert allows(bench, FAMILIES["qwen"].calls(READ), **fields)
    assert allows(bench, answer, **fields)
    assert not allows(bench, "Hello", **fields)
    assert bench.parse(answer, **fields)[0].content == answer


def only(*tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": list(tools)}}


WRITTEN = {
    **{name: FAMILIES[name].calls(("read_file", {"path": "a"})) for name in FAMILIES},
    "llama": '{"name": "read_file", "parameters": {"path": "a"}}',
    "mistral": '[TOOL_CALLS]read_file[ARGS]{"path": "a"}',
    "harmony": "<|channel|>commentary to=functions.read_file <|constrain|>json"
    '<|message|>{"path": "a"}',
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.read_file:0"
    '<|tool_call_argument_begin|>{"path": "a"}<|tool_call_end|><|tool_calls_section_end|>',
    "minimax": '<minimax:tool_call>\n<invoke name="read_file">\n'
    '<parameter name="path">a</parameter>\n</invoke>\n</minimax:tool_call>',
}


@pytest.mark.parametrize("name", WRITTEN)
def test_tool_choice_changes_no_prompt_and_a_mask_holds_the_reply_to_it(name):
    bench, call = family_bench(name) if name in FAMILIES else quirk_bench(name), WRITTEN[name]
    text = 'Some <a to="b">text</a> é, and {"name": "Ann"}.\n'
    for choice, may_call in [("none", False), (only(TOOLS[2]), False), (only(*TOOLS[1:]), True)]:
        fields = {"tools": TOOLS, "tool_choice": choice}
        assert bench.prompt(**fields) == bench.prompt(tools=TOOLS)
        assert allows(bench, text, **fields)
        assert allows(bench, text + call, **fields) == may_call
    assert decoded(bench.parse(call, **fields)[0]) == [("read_file", {"path": "a"})]


def test_a_gpt_oss_call_may_name_its_tool_before_its_channel():
    call = ' to=functions.read_file<|channel|>commentary json<|message|>{"path": "a"}'
    bench = quirk_bench("harmony")
    assert allows(bench, call, tools=TOOLS, tool_choice=only(*TOOLS[1:]))
    assert not allows(bench, call, tools=TOOLS, tool_choice=only(TOOLS[2]))


def test_a_barred_call_cannot_open_with_its_closing_tag():
    assert not allows(family_bench("json"), "</tool_call>", tools=TOOLS, tool_choice="none")


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_that_the_model_chooses_follows_a_strict_schema(name):
    bench, call = family_bench(name) if name in FAMILIES else quirk_bench(name), WRITTEN[name]
    assert bench.prepare(tools=TOOLS).request.grammar is None
    for paths in (["a"], ["b"]):
        strict = tool("read_file", ["path"], path={"enum": paths})
        strict["function"]["strict"] = True
        assert allows(bench, f"On it.{call}", tools=[strict]) == ("a" in paths)


def test_a_format_without_a_grammar_is_shown_only_the_tools_that_it_may_call():
    bench = quirk_bench("minimax3")
    assert "read_file" not in bench.prompt(tools=TOOLS, tool_choice=only(TOOLS[2]))
    assert not allows(bench, "]<]minimax[>[<tool_call>", tools=TOOLS, tool_choice="none")


@every_family
def test_a_tool_that_lists_no_arguments_may_be_given_any(name):
    loose = {"function": {"name": "f", "parameters": {"type": "object"}}}
    call = FAMILIES[name].calls(("f", {"a": "b"}))
    assert allows(family_bench(name), call, tools=[loose], tool_choice="required")


PLACE = {"type": "object", "properties": {"city": STRING, "country": STRING}}
CITY, MORE = {"city": "Oslo"}, {"city": "Oslo", "size": 1}


@pytest.mark.parametrize(
    ("schema", "good", "invented"),
    [
        (PLACE, CITY | {"country": "Norway"}, MORE),
        ({"items": {"anyOf": [{"$ref": "#/$defs/P"}]}, "$defs": {"P": PLACE}}, [CITY], [MORE]),
        ({"allOf": [PLACE, {"properties": {"size": {}}}]}, MORE, MORE | {"x": 1}),
        (PLACE | {"anyOf": [{"required": ["city"]}, {"required": ["country"]}]}, CITY, MORE),
        (PLACE | {"anyOf": [{"properties": {"size": {}}}]}, MORE, None),
        ({"$ref": "#/$defs/P", "properties": {"a": {}}, "$defs": {"P": PLACE}}, {"a": 1}, None),
        (PLACE | {"additionalProperties": True}, MORE, None),
        (PLACE | {"required": ["size"]}, MORE, None),
        ({"type": "object"}, MORE, None),
    ],
)
def test_an_object_gets_only_the_keys_that_its_schema_asks_for(schema, good, invented):
    fields = {"response_format": following(schema)}
    assert allows(template_bench(), json.dumps(good), **fields)
    assert not (invented and allows(template_bench(), json.dumps(invented), **fields))


def test_each_choice_has_its_own_place_in_one_grammar():
    bench = template_bench()
    body = ChatRequest.parse({"messages": QUESTION, "n": 3, "json_schema": {"enum": [12, 34]}})
    first, second, third = (
        c.request.grammar for c in bench.chat.prepare_all(body, Settings(), "a")
    )
    first.advance(ord("1"))
    second.advance(ord("3"))
    assert [bytes(g.masks(())[0].nonzero()[0].tolist()) for g in (first, second)] == [b"2", b"4"]
    first.close()
    assert bytes(third.masks(())[0].nonzero()[0].tolist()) == b"13"


def test_json_may_be_indented_but_whitespace_is_bounded():
    bench, fields = template_bench(), {"response_format": {"type": "json_object"}}
    value = {"a": [1, {"b": None}]}
    for options in ({}, {"indent": 4}, {"separators": ",:"}):
        assert allows(bench, json.dumps(value, **options), **fields)
    for filler in " \n":
        assert not allows(bench, "{" + filler * 200 + "}", **fields)
    assert not allows(bench, "[1]", **fields)
    assert not allows(bench, '{"a": "<|im_start|>"}', **fields)


def test_each_row_is_masked_as_if_the_drafts_before_it_were_committed():
    bench = template_bench()
    drafting, plain = (
        bench.prepare(response_format=following(PERSON)).request.grammar for _ in range(2)
    )
    tokens, expected = [*b'{"name": "Al", "age": 42}', EOS], []
    for token in tokens:
        expected.append(plain.masks(())[0])
        plain.advance(token)
    assert len(drafting.masks(list(b'{"x": 1'))) == 3
    for position, token in enumerate(tokens):
        rows = drafting.masks(tokens[position : position + 4])
        assert np.array_equal(rows, expected[position : position + 5])
        drafting.advance(token)
    assert np.flatnonzero(expected[-1]).tolist() == [EOS]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "thing"}, "thing"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"type": "number", "minimum": float("nan")}, "invalid"),
    ],
)
def test_an_invalid_schema_is_refused(schema, words):
    bench = family_bench("qwen")
    with pytest.raises(RequestError, match=words) as refusal:
        bench.prepare(response_format=following(schema))
    assert refusal.value.param == "response_format"
    with pytest.raises(RequestError, match=words) as refusal:
        bench.prepare(tools=[tool("f", ["x"], x=schema)], tool_choice="required")
    assert refusal.value.param == "tools"


def test_forced_text_is_exact_though_the_tokenizer_would_change_it():
    model = ScriptedModel()
    model.tokenizer.backend_tokenizer.normalizer = normalizers.Prepend(" ")
    tokens = wander(Bench(model), 0, response_format=following({"const": "é"}))
    assert json.loads(bytes(tokens)) == "é"


KEYWORDS = ["type", "properties", "required", "items", "enum", "const", "anyOf", "allOf", "$ref"]
WORDS = st.sampled_from(
    ["string", "array", "object", "integer", "#", "x", '"\n/>', "", 1, True, None]
)
ANY_SCHEMA = st.recursive(
    WORDS,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from([*KEYWORDS, "additionalProperties", "x"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("name", ["json", "qwen", "gemma"])
@settings(max_examples=60)
@given(schema=ANY_SCHEMA)
def test_any_schema_is_followed_or_refused_and_never_breaks_parsing(name, schema):
    bench, tools = family_bench(name), [tool("f", ["x"], x=schema)]
    assert bench.parse(FAMILIES[name].calls(("f", {"x": 1})), tools=tools)[1] == "tool_calls"
    try:
        assert bench.prepare(tools=tools, tool_choice="required").request.grammar.masks(()).any()
    except RequestError as refusal:
        assert refusal.param == "tools"

import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers

from mtplxd.errors import RequestError
from tests.support.chat import (
    FAMILIES,
    STRING,
    TOOLS,
    Bench,
    decoded,
    family_bench,
    template_bench,
    tool,
)
from tests.support.scripted import EOS, ScriptedModel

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

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.tool_parsers import gemma4, glm47, json_tools, minimax_m2, qwen3_coder

from mtplxd.chat.output.deltas import collect
from mtplxd.engine.request import Token
from mtplxd.errors import RequestError
from tests.support.chat import (
    FAMILIES,
    STRICT,
    STRING,
    TOOLS,
    Bench,
    decoded,
    family_bench,
    tool,
)
from tests.support.scripted import EOS, ScriptedModel

every_family = pytest.mark.parametrize("name", FAMILIES)
WRITE = ("write_file", {"content": '  if x:\n\tprint("é\\n") # {[<\n', "path": "7"})
READ = ("read_file", {"lines": [1, {"to": "}", "all": True}], "number": 7, "path": "a.py"})
BLOCKS = st.lists(st.integers(1, 9), min_size=1, max_size=6)


def summary(result):
    reply, reason = result
    calls = [(call.index, call.name, call.arguments) for call in reply.calls]
    return reply.content, reply.reasoning, calls, reason


@every_family
@pytest.mark.parametrize("block", [*range(1, 9), 10_000])
def test_calls_come_apart_from_text_and_thinking(name, block):
    family = FAMILIES[name]
    text = family.thought("Hm.") + "On it.\n\n" + family.calls(WRITE, READ, ("now", {})) + "\n"
    reply, reason = family_bench(name).parse(text, [block], tools=TOOLS)
    assert decoded(reply) == [WRITE, READ, ("now", {})]
    assert [call.index for call in reply.calls] == [0, 1, 2]
    assert len({call.id for call in reply.calls}) == 3
    assert (reply.reasoning, reply.content, reason) == ("Hm.", "On it.", "tool_calls")


@pytest.mark.parametrize(
    ("name", "library"),
    [("json", json_tools), ("qwen", qwen3_coder), ("gemma", gemma4), ("glm4.7", glm47)],
)
def test_the_format_is_the_one_that_mlx_lm_parses(name, library):
    text = FAMILIES[name].calls(READ)
    inner = text.removeprefix(library.tool_call_start).removesuffix(library.tool_call_end)
    theirs = library.parse_tool_call(inner, TOOLS)
    reply, _ = family_bench(name).parse(text, tools=TOOLS)
    assert decoded(reply) == [(theirs["name"], theirs["arguments"])]


@every_family
def test_a_long_string_streams_while_it_is_written(name):
    content = 'say "hi" \\ back\\n\n' * 1200
    bench = family_bench(name)
    tokens = bench.model.encode(FAMILIES[name].calls(("write_file", {"content": content})))
    parser, middle = bench.prepare(tools=TOOLS).parser, len(tokens) // 2
    first = parser.feed([Token(token) for token in tokens[:middle]])
    assert len(collect(first).calls[0].arguments) > len(content) * 0.45
    rest = [
        delta
        for start in range(middle, len(tokens), 5)
        for delta in parser.feed([Token(token) for token in tokens[start : start + 5]])
    ]
    assert decoded(collect(first + rest)) == [("write_file", {"content": content})]


@every_family
@settings(max_examples=15)
@given(content=st.text(), blocks=BLOCKS)
def test_any_string_survives(name, content, blocks):
    call = ("write_file", {"content": content, "path": "x"})
    reply, _ = family_bench(name).parse(FAMILIES[name].calls(call), blocks, tools=TOOLS)
    assert decoded(reply) == [call]


@every_family
@settings(max_examples=40)
@given(data=st.data(), blocks=BLOCKS, end=st.sampled_from(["stop", "length"]))
def test_damaged_replies_parse_alike_wherever_blocks_end(name, data, blocks, end):
    family = FAMILIES[name]
    text = family.thought("a") + "b " + family.calls(READ, WRITE) + "c"
    scraps = st.sampled_from(["", *family.tokens, *'\n "\\{}<', "</parameter>", "null"])
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + data.draw(scraps) + text[at + data.draw(st.integers(0, 12)) :]
    text = text[: len(text) - data.draw(st.integers(0, len(text)))]
    bench = family_bench(name)
    whole = bench.parse(text, [10_000], end, tools=TOOLS)
    assert summary(bench.parse(text, blocks, end, tools=TOOLS)) == summary(whole)
    spelled_out = text.encode()
    assert summary(bench.parse(spelled_out, blocks, end, tools=TOOLS)) == summary(whole)


@every_family
def test_a_call_cut_anywhere_is_text_or_a_true_beginning(name):
    bench = family_bench(name)
    tokens = bench.model.encode(FAMILIES[name].calls(("write_file", {"content": "a\nb"})))
    [whole] = bench.parse(tokens, tools=TOOLS)[0].calls
    for length in range(len(tokens)):
        reply, reason = bench.parse(tokens[:length], [4], "length", tools=TOOLS)
        assert reason == "length"
        if not reply.calls:
            assert reply.content == bench.model.tokenizer.decode(tokens[:length])
            continue
        [call] = reply.calls
        assert reply.content == ""
        # Gemma's keys are bare, so one is known to be a key only at its colon.
        assert whole.arguments.replace('"', "").startswith(call.arguments.replace('"', ""))


@every_family
def test_markers_without_a_name_are_text(name):
    text = "Write " + " or ".join(FAMILIES[name].tokens) + " <function=shout>, to call.\n"
    assert summary(family_bench(name).parse(text, tools=TOOLS)) == (text, "", [], "stop")


@every_family
@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_calls_are_text_when_there_is_nothing_to_call(name, fields):
    text = FAMILIES[name].calls(READ)
    assert summary(family_bench(name).parse(text, **fields)) == (text, "", [], "stop")


@every_family
def test_without_parallel_calls_the_reply_ends_after_one(name):
    text = FAMILIES[name].calls(READ, WRITE)
    reply, reason = family_bench(name).parse(text, tools=TOOLS, parallel_tool_calls=False)
    assert (decoded(reply), reply.content, reason) == ([READ], "", "tool_calls")


def test_a_stop_string_inside_a_call_is_a_stop():
    text = FAMILIES["qwen"].calls(READ)
    reply, reason = family_bench("qwen").parse(text, tools=TOOLS, stop=".py")
    assert reason == "stop"
    assert reply.calls[0].arguments.endswith('"path": "a')


TAGS = "</parameter></function> </arg_value></tool_call>"
OPTIONAL = {"anyOf": [STRING, {"type": "null"}]}


@pytest.mark.parametrize("name", ["qwen", "glm4.5"])
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "null", "null"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, "\n x\n", "\n x\n"),
        (STRING, "</parameter> or </arg_value>.", "</parameter> or </arg_value>."),
        (STRING, "<tool_call>x</tool_call>", "<tool_call>x</tool_call>"),
        ({"type": "array"}, json.dumps([TAGS]), [TAGS]),
        (OPTIONAL, "None", None),
        (OPTIONAL, "nullable", "nullable"),
        (OPTIONAL, "12", "12"),
        ({"type": "integer"}, "12345678901234567890", 12345678901234567890),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "number"]}, "1", 1),
        ({"type": ["string", "number"]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Name"}, "1", "1"),
        ({"$ref": "#/$defs/Loop"}, "1", 1),
        ({}, "[1]", [1]),
        ({"type": 5, "enum": 5, "anyOf": 5}, "x", "x"),
        (True, "x", "x"),
    ],
)
def test_untyped_values_take_the_type_of_the_schema(name, schema, written, value):
    declared = tool("f", x=schema)
    declared["function"]["parameters"]["$defs"] = {"Name": STRING, "Loop": {"$ref": "#/$defs/Loop"}}
    text = FAMILIES[name].calls(("f", {"x": written}))
    assert decoded(family_bench(name).parse(text, tools=[declared])[0]) == [("f", {"x": value})]


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("json", '<tool_call>{"arguments": {"a":1}, "name": "now"}</tool_call>', '{"a":1}'),
        ("json", '<tool_call>{"name": "now", "parameters": {"a":1}}</tool_call>', '{"a":1}'),
        ("json", '<tool_call>{"name": "now", "arguments": "{\\"a\\":1}"}</tool_call>', '{"a":1}'),
        ("json", '<tool_call>{"name": "now"}</tool_call>', "{}"),
        ("json", '<tool_call>{"name": "now", "arguments": {"a":1}}', '{"a":1}'),
        ("json", '<tool_call>{"name": "now", "arguments": {a: [1</tool_call>', "{a: [1"),
        ("qwen", "<function=now>\n<parameter=a>1</parameter></function></tool_call>", '{"a": 1}'),
        ("qwen", '<tool_call>\n<function=now>\n{"a":1}\n</function>\n</tool_call>', '{"a":1}'),
        ("glm4.7", "<tool_call>now<arg_key>a</arg_key><arg_value>1</arg_value>", '{"a": 1}'),
        ("gemma", '<|tool_call>call:now{"a": "},", b: None}<tool_call|>', '{"a": "},", "b": null}'),
        ("gemma", "<|tool_call>call:now{a:oops<tool_call|>", '{"a": oops'),
    ],
)
def test_untidy_calls_come_back_as_written(name, text, arguments):
    result = family_bench(name).parse(text, tools=TOOLS)
    assert summary(result) == ("", "", [(0, "now", arguments)], "tool_calls")


def test_bare_json_is_a_call_only_if_it_names_a_tool():
    call = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    bench = Bench(ScriptedModel(template=STRICT.replace("CALL", call)))
    text = json.dumps({"name": READ[0], "parameters": READ[1]})
    for tag in ("", "<|python_tag|>"):
        reply, _ = bench.parse(tag + text, tools=TOOLS)
        assert (reply.content, decoded(reply)) == ("", [READ])
    other = text.replace("read_file", "Al")
    assert summary(bench.parse(other, tools=TOOLS)) == (other, "", [], "stop")
    forced = bench.prepare(tools=TOOLS, tool_choice="required").request.grammar
    assert forced.masks(list(text.encode()))[len(text), EOS]


def test_other_families_go_through_the_parsers_of_mlx_lm():
    model = ScriptedModel(template=STRICT.replace("CALL", "{{ f.name }}"))
    assert "<tools>" in Bench(model).prompt(tools=TOOLS)
    model.tokenizer._tool_call_start = opener = minimax_m2.tool_call_start
    model.tokenizer._tool_call_end = closer = minimax_m2.tool_call_end
    model.tokenizer._tool_parser = minimax_m2.parse_tool_call
    bench = Bench(model)
    call = '<invoke name="read_file"><parameter name="number">7</parameter></invoke>'
    reply, _ = bench.parse(f"{opener}no{closer} {opener}{call}{closer}", tools=TOOLS)
    assert reply.content == f"{opener}no{closer}"
    assert [json.loads(call.arguments) for call in reply.calls] == [{"number": 7}]
    with pytest.raises(RequestError, match="cannot be constrained"):
        bench.prepare(tools=TOOLS, tool_choice="required")

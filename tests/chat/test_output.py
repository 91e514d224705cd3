"""What a model writes is parsed as it was meant."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat.test_calls import BLOCKS, summary
from tests.chat.test_grammar import allows
from tests.support.chat import FAMILIES, QUESTION, TOOLS, decoded, family_bench, template_bench
from tests.support.templates import DSML, M3, TEMPLATES, quirk_bench

READ, NOW = ("read_file", {"lines": [1, {"a": "b"}], "number": 7, "path": "7"}), ("now", {})
JSON = json.dumps(READ[1])
OBJECT = json.dumps({"name": "read_file", "arguments": READ[1]})
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
# The first for each family is how a forced call is written.
WRITTEN = [
    ("mistral", f"[TOOL_CALLS]read_file[CALL_ID]a1b2c3d4e[ARGS]{JSON}[TOOL_CALLS]now[ARGS]{{}}"),
    ("mistral", f"[TOOL_CALLS]read_file{JSON}[TOOL_CALLS]now[ARGS] {{}}"),
    ("mistral", f'[TOOL_CALLS] [{OBJECT[:-1]}, "id": "a1b2c3d4e"}}, {{"name": "now"}}]'),
    (
        "seed",
        '<seed:tool_call>\n<function=read_file>\n<parameter=lines>[1, {"a": "b"}]</parameter>\n'
        "<parameter=number>7</parameter>\n<parameter=path>7</parameter>\n</function>\n"
        "</seed:tool_call>\n<seed:tool_call>\n<function=now>\n</function>\n</seed:tool_call>",
    ),
    (
        "kimi",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.read_file:0"
        f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_call_begin|>functions.now:1"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "minimax",
        '<minimax:tool_call>\n<invoke name="read_file">\n'
        '<parameter name="lines">[1, {"a": "b"}]</parameter>\n'
        '<parameter name="number">7</parameter>\n<parameter name="path">7</parameter>\n</invoke>\n'
        '<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    (
        "dsml",
        '<@tool_calls>\n<@invoke name="read_file">\n'
        '<@parameter name="lines" string="false">[1, {"a": "b"}]</@parameter>\n'
        '<@parameter name="number" string="false">7</@parameter>\n'
        '<@parameter name="path" string="true">7</@parameter>\n</@invoke>\n'
        '<@invoke name="now">\n</@invoke>\n</@tool_calls>'.replace("@", DSML),
    ),
    (
        "minimax3",
        '<tool_call>\n<invoke name="read_file"><lines><item>1</item><item><a>b</a></item></lines>'
        '<number>7</number><path>7</path></invoke>\n<invoke name="now"></invoke>\n'
        "</tool_call>".replace("<", M3 + "<"),
    ),
    ("llama", f'{OBJECT}; {{"name": "now", "parameters": {{}}}}'),
    ("llama", json.dumps(json.loads(OBJECT), indent=4) + '\n{"name":"now","parameters":{}}'),
    ("llama", f'<|python_tag|>{{"type": "function", {OBJECT[1:]};<function=now>{{}}</function>'),
    ("llama", "<|python_tag|>[read_file(lines=[1, {'a': 'b'}], number=7, path='7'), now.call()]"),
    (
        "harmony",
        f" to=functions.read_file<|channel|>commentary json<|message|>{JSON}{NEXT}"
        "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}<|call|>",
    ),
]
CASES = pytest.mark.parametrize(("name", "text"), WRITTEN, ids=[name for name, _ in WRITTEN])


@CASES
@pytest.mark.parametrize("block", [1, 3, 10_000])
def test_calls_are_parsed_in_each_familys_format(name, text, block):
    reply, reason = quirk_bench(name).parse(text, [block], tools=TOOLS)
    assert (decoded(reply), reply.content, reason) == ([READ, NOW], "", "tool_calls")
    reply, _ = quirk_bench(name).parse(text, [block], tools=TOOLS, parallel_tool_calls=False)
    assert (decoded(reply), reply.content) == ([READ], "")


@CASES
@settings(max_examples=12)
@given(data=st.data(), blocks=BLOCKS, end=st.sampled_from(["stop", "length"]))
def test_damaged_calls_parse_alike_wherever_blocks_end(name, text, data, blocks, end):
    at = data.draw(st.integers(0, len(text)))
    scrap = data.draw(st.sampled_from(["", *TEMPLATES[name][1].split(), *'\n "{}<']))
    text = text[:at] + scrap + text[at + data.draw(st.integers(0, 30)) :]
    text = text[: len(text) - data.draw(st.integers(0, len(text)))]
    whole, pieces = (quirk_bench(name).parse(text, b, end, tools=TOOLS) for b in ([9999], blocks))
    assert summary(whole) == summary(pieces)


@pytest.mark.parametrize("name", ["mistral", "seed", "kimi", "minimax", "dsml"])
def test_these_families_calls_can_be_forced(name):
    text = next(text for family, text in WRITTEN if family == name)
    fields = {"tools": TOOLS, "tool_choice": "required"}
    assert allows(quirk_bench(name), text, **fields)
    assert not allows(quirk_bench(name), text.replace("path", "road"), **fields)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("harmony", f"{THOUGHT}<|channel|>final<|message|>Yes."),
        ("harmony", f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>Yes.<|end|>"),
        ("mistral", "[THINK]Hm.[/THINK]Yes."),
        ("seed", "<seed:think>Hm.</seed:think>Yes."),
    ],
)
def test_thinking_comes_apart_from_the_answer(name, text):
    assert summary(quirk_bench(name).parse(text)) == ("Yes.", "Hm.", [], "stop")


def test_gpt_oss_calls_after_a_preamble_and_takes_its_reply_back():
    bench = quirk_bench("harmony")
    preamble = f"<|channel|>commentary<|message|>On it.{NEXT}"
    call = f"<|channel|>commentary to=functions.read_file <|constrain|>json<|message|>{JSON}"
    reply, reason = bench.parse(f"{THOUGHT}{preamble}{call}<|call|>More", tools=TOOLS)
    assert (reply.reasoning, reply.content, decoded(reply)) == ("Hm.", "On it.", [READ])
    assert reason == "tool_calls"
    made = [{"id": "a", "function": {"name": "read_file", "arguments": JSON}}]
    back = {"role": "assistant", "content": "On it.", "reasoning": "Hm.", "tool_calls": made}
    prompt = bench.prompt([*QUESTION, back, {"role": "tool", "content": "ok"}], tools=TOOLS)
    assert f"{THOUGHT}{preamble} to=functions.read_file" in prompt
    assert allows(bench, THOUGHT + call, tools=TOOLS, tool_choice="required")
    as_json = {"response_format": {"type": "json_object"}}
    assert allows(bench, THOUGHT + "<|channel|>final<|message|>{}", **as_json)
    assert not allows(bench, THOUGHT + "<|channel|>final<|message|>Yes.", **as_json)
    efforts = [bench.prompt(reasoning_effort=effort) for effort in ("none", "max")]
    assert [prompt.partition("<")[0] for prompt in efforts] == ["Effort: low", "Effort: high"]


@pytest.mark.parametrize("block", [1, 1000])
@pytest.mark.parametrize(
    "rest",
    [
        "a\n<parameter=path>\nb\n</parameter>\n</function>\n</tool_call>",
        "a\n</parameter>\n<parameter=path>\nb\n</function>\n</tool_call>",
        "a<parameter=path>b</function>",
        "a\n<parameter=path>\nb\n</tool_call>\n",
        "a\n</parameter>\n<parameter=path>\nb",
    ],
)
def test_qwens_xml_may_leave_out_closing_tags(rest, block):
    text = f"<tool_call>\n<function=write_file>\n<parameter=content>\n{rest}"
    reply, reason = family_bench("qwen").parse(text, [block], tools=TOOLS)
    assert decoded(reply) == [("write_file", {"content": "a", "path": "b"})]
    assert (reply.content, reason) == ("", "tool_calls")


def test_tags_inside_a_value_are_its_text_and_python_is_parsed_as_json():
    content = "<parameter=other>\n</function>\n</tool_call> is how it ends."
    text = FAMILIES["qwen"].calls(
        ("write_file", {"content": content, "path": "a"}), ("read_file", {"lines": "[{'a': True}]"})
    )
    write, read = decoded(family_bench("qwen").parse(text, tools=TOOLS)[0])
    assert (write[1]["content"], read[1]["lines"]) == (content, [{"a": True}])


@pytest.mark.parametrize("text", ["f = {1: 2}", '{"name": "now"}', "<|python_tag|>print(1)"])
def test_llamas_other_text_is_not_a_call(text):
    assert summary(quirk_bench("llama").parse(text, tools=TOOLS)) == (text, "", [], "stop")


@pytest.mark.parametrize("block", [1, 1000])
def test_a_stop_string_applies_to_the_answer(block):
    for bench, text in [
        (family_bench("qwen"), FAMILIES["qwen"].thought("A.\n\nB.") + "C.\n\nD."),
        (quirk_bench("harmony"), THOUGHT.replace("Hm.", "A.\n\nB.") + "<|message|>C.\n\nD."),
    ]:
        result = bench.parse(text, [block], "length", stop=["\n\n"])
        assert summary(result) == ("C.", "A.\n\nB.", [], "stop")


def test_a_reply_may_keep_its_stop_string_or_end_at_a_token():
    parse = template_bench().parse
    assert parse("one, two", stop=",", include_stop_str_in_output=True)[0].content == "one,"
    reply, reason = parse("one, two", end="length", stop_token_ids=[ord(" ")])
    assert (reply.content, reason) == ("one,", "stop")


def test_a_custom_tool_gets_its_raw_input():
    custom = {"type": "custom", "custom": {"name": "run"}}
    text = FAMILIES["json"].calls(("run", {"input": 'say "é"\n'}))
    bench = family_bench("json")
    [call] = bench.parse(text, tools=[custom])[0].calls
    assert (call.freeform, call.arguments) == (True, 'say "é"\n')
    [cut] = bench.parse(text.partition("ay")[0], end="length", tools=[custom])[0].calls
    assert cut.arguments == "s"

import pytest

from mtplxd.settings import Settings
from tests.support.chat import FAMILIES, TOOLS, decoded, family_bench, template_bench

ON = {"reasoning_effort": "high"}
CALL = ("read_file", {"path": "a.py"})


@pytest.mark.parametrize("name", ["qwen", "gemma"])
@pytest.mark.parametrize("block", [1, 3, 100])
def test_thinking_that_the_prompt_opened(name, block):
    bench, closer = family_bench(name), FAMILIES[name].think[1]
    reply, _ = bench.parse(f"One.\n\nTwo.{closer}    indented", [block], **ON)
    assert (reply.reasoning, reply.content) == ("One.\n\nTwo.", "    indented")
    reply, reason = bench.parse("Still at it <", [block], "length", **ON)
    assert (reply.reasoning, reply.content, reason) == ("Still at it <", "", "length")


@pytest.mark.parametrize("text", ["Use <think>x</think> tags.", "\n <thin", "</think>"])
def test_markers_inside_an_answer_are_text(text):
    reply, _ = family_bench("qwen").parse(text)
    assert (reply.reasoning, reply.content) == ("", text)


def test_a_model_that_does_not_think_keeps_such_tags():
    assert template_bench().parse("<think>a</think>b")[0].content == "<think>a</think>b"


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_inside_thinking_counts_only_if_it_ends_the_turn(name):
    bench, family = family_bench(name), FAMILIES[name]
    musing = "I could: " + family.calls(CALL)
    reply, reason = bench.parse(musing, tools=TOOLS, **ON)
    assert (reply.reasoning, decoded(reply), reason) == ("I could:", [CALL], "tool_calls")
    reply, _ = bench.parse(musing + family.think[1] + "No.", tools=TOOLS, **ON)
    assert (reply.reasoning, reply.calls, reply.content) == (musing, [], "No.")
    reply, _ = bench.parse(musing, end="length", tools=TOOLS, **ON)
    assert (reply.reasoning, reply.calls, reply.content) == (musing, [], "")


@pytest.mark.parametrize(
    ("setting", "fields", "variables"),
    [
        (None, {}, "||"),
        (False, {}, "False|False|"),
        (True, {}, "True|True|"),
        (True, {"reasoning_effort": "none"}, "False|False|"),
        (False, {"reasoning_effort": "low"}, "True|True|low"),
        (None, {**ON, "chat_template_kwargs": {"enable_thinking": False}}, "False|False|high"),
        (False, {"chat_template_kwargs": {"thinking": True}}, "True|True|"),
    ],
)
def test_the_request_then_the_setting_then_the_template_decides(setting, fields, variables):
    bench = template_bench("{{ enable_thinking }}|{{ thinking }}|{{ reasoning_effort }}")
    assert bench.prompt(settings=Settings(thinking=setting), **fields) == variables


@pytest.mark.parametrize(("asked", "given"), [("low", "low"), ("high", "xhigh"), ("max", "xhigh")])
def test_an_effort_that_the_template_lacks_becomes_one_that_it_has(asked, given):
    bench = template_bench(
        "{% if reasoning_effort | default('low') not in ['low', 'xhigh'] %}"
        "{{ raise_exception('No.') }}{% endif %}{{ reasoning_effort }}"
    )
    assert bench.prompt(reasoning_effort=asked) == given

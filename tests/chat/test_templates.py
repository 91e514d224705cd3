import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtplxd.errors import RequestError
from mtplxd.schema.requests import CompletionRequest
from mtplxd.settings import Settings
from tests.support.chat import QUESTION, family_bench, template_bench
from tests.support.scripted import TEMPLATE

ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Take turns.') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
PARTS_ONLY = (
    "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
)
LAST_SYSTEM_ONLY = (
    "{{ (messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list)[-1:] }}"
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
FORGETFUL = (
    "{% for m in messages %}{% if m.role in ['user', 'assistant'] or loop.first %}"
    "[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
)
BENCHES = {name: lambda name=name: family_bench(name) for name in ("qwen", "deepseek3")} | {
    name: lambda template=template: template_bench(template)
    for name, template in {
        "plain": TEMPLATE,
        "alternating": ALTERNATING,
        "forgetful": FORGETFUL,
        "parts only": PARTS_ONLY,
        "last system only": LAST_SYSTEM_ONLY,
    }.items()
}


@pytest.fixture(params=BENCHES, scope="module")
def bench(request):
    return BENCHES[request.param]()


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def called(arguments, **fields):
    call = {"id": "c1", "type": "function", "function": {"name": "peek", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


def assert_in_order(prompt, texts):
    places = [prompt.index(text) for text in texts]
    assert places == sorted(places)


def test_system_messages_may_stand_anywhere(bench):
    roles = ["system", "developer", "user", "system", "user"]
    prompt = bench.prompt([turn(role, f"text{i}") for i, role in enumerate(roles)])
    assert_in_order(prompt, [f"text{i}" for i in range(5)])
    assert "developer" not in prompt


@settings(max_examples=20)
@given(roles=st.lists(st.sampled_from(["system", "user", "assistant", "call", "tool"]), min_size=1))
def test_no_order_of_messages_is_refused_or_loses_text(bench, roles):
    texts = [f"<{i}>" for i in range(len(roles))]
    messages = [
        called({"path": text}) if role == "call" else turn(role, text)
        for role, text in zip(roles, texts, strict=True)
    ]
    assert_in_order(bench.prompt(messages), texts)


def test_content_may_come_in_parts(bench):
    def parts(role):
        return turn(role, [{"type": "text", "text": f"{role}-{i}"} for i in (1, 2)])

    prompt = bench.prompt([parts("system"), parts("user"), called("{}"), parts("tool")])
    assert_in_order(prompt, [f"{role}-{i}" for role in ("system", "user", "tool") for i in (1, 2)])


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_a_past_call_reads_the_same_as_a_string_or_an_object(bench, content):
    as_string, as_object = (
        bench.prompt([*QUESTION, called(arguments, **content), turn("tool", "ok")])
        for arguments in ('{"path":"a.py"}', {"path": "a.py"})
    )
    assert as_string == as_object
    assert_in_order(as_string, ["peek", "path", "a.py", "ok"])
    assert "None" not in as_string


@pytest.mark.parametrize("arguments", ['{"path": "cut sh', '["cut sh"]', '{"a": "cut sh\\ud83d"}'])
def test_a_broken_past_call_does_not_end_the_conversation(bench, arguments):
    assert "cut sh" in bench.prompt([*QUESTION, called(arguments), turn("tool", "Bad JSON.")])


def test_a_later_system_message_leaves_the_earlier_prompt_alone():
    bench, start = family_bench("qwen"), [turn("system", "Rules."), *QUESTION]
    later = [*start, turn("assistant", "Done."), turn("system", "Reminder."), *QUESTION]
    assert bench.prompt(later).startswith(bench.prompt(start))


def test_a_template_that_wants_short_call_ids_gets_them():
    bench = template_bench(
        "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.name }} {{ c.id }} "
        "{% if c.id | length != 9 %}{{ raise_exception('Bad id.') }}{% endif %}{% endfor %}"
        "{% if m.role == 'tool' %}{{ m.tool_call_id }} {{ m.content }}{% endif %}{% endfor %}"
    )
    prompt = bench.prompt([*QUESTION, called("{}"), turn("tool", "ok", tool_call_id="c1")])
    _, call_id, result_id, _ = prompt.split()
    assert call_id == result_id


@pytest.mark.parametrize(
    ("template", "fields", "param", "words"),
    [
        ("{{ raise_exception('Never on Fridays.') }}", {}, "messages", "Never on Fridays"),
        ("{{ 1 / 0 }}", {}, "messages", "division by zero"),
        (None, {}, "messages", "/v1/completions.*--raw"),
        (TEMPLATE, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "set"),
    ],
)
def test_refusals_say_why(template, fields, param, words):
    with pytest.raises(RequestError, match=words) as refusal:
        template_bench(template).prepare(**fields)
    assert refusal.value.param == param


def test_a_model_without_a_template_still_completes_text():
    body = CompletionRequest.parse({"prompt": "ab"})
    assert template_bench(None).chat.prepare(body, Settings(), "test").request.prompt == [97, 98]


def test_template_variables_pass_through():
    assert template_bench("{{ mood }}").prompt(chat_template_kwargs={"mood": "calm"}) == "calm"


@pytest.mark.parametrize("name", ["qwen", "gemma"])
@pytest.mark.parametrize("effort", ["none", "high"])
def test_boundaries_are_the_turns_and_where_the_next_prompt_departs(name, effort):
    bench, first = family_bench(name), [turn("system", "Rules."), *QUESTION]
    request = bench.prepare(first, reasoning_effort=effort).request
    following = bench.prepare([*first, turn("assistant", "Done."), *QUESTION]).request
    decode = bench.model.tokenizer.decode
    system, user, opener = (decode(request.prompt[:end]) for end in request.boundaries)
    assert system.endswith("Rules.<|im_end|>\n")
    assert user.endswith("Go.<|im_end|>\n")
    assert decode(following.prompt).startswith(opener + "Done.")

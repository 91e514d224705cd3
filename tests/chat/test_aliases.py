"""A request written for llama.cpp, Ollama, vLLM or LM Studio means the same here."""

import json

import pytest

from mtplxd.errors import RequestError, UsageError
from mtplxd.schema.requests import ChatRequest
from mtplxd.settings import Settings
from tests.support.chat import QUESTION, TOOLS, Bench, template_bench
from tests.support.scripted import ScriptedModel

SCHEMA = {"type": "integer"}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 5, "n_cmpl": 2}, {"max_tokens": 5, "n": 2}),
        ({"options": {"num_predict": 5, "top_k": 3, "num_ctx": 9}}, {"max_tokens": 5, "top_k": 3}),
        ({"temperature": None, "options": {"temperature": 0.1}}, {"temperature": 0.1}),
        ({"max_tokens": -1, "seed": -1, "top_n_sigma": -1, "typical_p": 1.0}, {}),
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": -100}}),
        ({"n_probs": 3}, {"logprobs": True, "top_logprobs": 3}),
        ({"n": 2, "best_of": 2}, {"n": 2}),
        ({"tool_choice": "any"}, {"tool_choice": "required"}),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        ({"format": SCHEMA}, FORMAT),
        ({"json_schema": SCHEMA}, FORMAT),
        ({"guided_json": json.dumps(SCHEMA)}, FORMAT),
        ({"structured_outputs": {"json": SCHEMA}}, FORMAT),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, FORMAT),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, FORMAT),
    ],
)
def test_their_field_is_ours(theirs, ours):
    assert ChatRequest.parse({"messages": QUESTION, **theirs}) == ChatRequest.parse(
        {"messages": QUESTION, **ours}
    )


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"enable_thinking": False}, "False|"),
        ({"think": False}, "False|"),
        ({"think": "low"}, "True|low"),
        ({"thinking": {"type": "disabled"}}, "False|"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "True|"),
        ({"reasoning": {"effort": "none"}}, "False|"),
        ({"reasoning": {"effort": "high"}}, "True|high"),
        ({"reasoning": {"enabled": False}}, "False|"),
        ({"reasoning_budget": 0}, "False|"),
        ({"reasoning_budget": -1}, "|"),
        ({"thinking": {"type": "adaptive"}}, "True|"),
        ({"thinking": {"type": "adaptive"}, "settings": Settings(thinking=False)}, "False|"),
    ],
)
def test_each_switch_for_thinking_reaches_the_template(fields, variables):
    assert (
        template_bench("{{ enable_thinking }}|{{ reasoning_effort }}").prompt(**fields) == variables
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"dynatemp_range": 0.5},
        {"lora": [{"id": 0}]},
        {"best_of": 3},
        {"structured_outputs": {"regex": "a"}},
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_by_name(fields):
    with pytest.raises(RequestError) as refusal:
        template_bench().prepare(**fields)
    assert ([refusal.value.param], refusal.value.code) == (list(fields), "unsupported_parameter")


def test_the_settings_give_the_limit_and_penalties_that_a_request_does_not():
    settings = Settings(max_reply_tokens=7, repetition_penalty=1.2, presence_penalty=0.5)

    def chosen(**fields):
        request = template_bench().prepare(settings=settings, **fields).request
        sampling = request.sampling
        return request.max_tokens, sampling.repetition_penalty, sampling.presence_penalty

    assert chosen() == (7, 1.2, 0.5)
    assert chosen(max_tokens=9, repeat_penalty=1, presence_penalty=0) == (9, 1, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_replaces_the_checkpoints_template(tmp_path, encoding):
    file = tmp_path / "mine.jinja"
    source = "{% for m in messages %}\r\né {{ m.content }}<|stop|>\r\n{% endfor %}\r\n"
    file.write_bytes(source.encode(encoding))
    bench = Bench(ScriptedModel(template=None, added_tokens=["<|stop|>"]), file)
    assert bench.prompt() == "é Go.<|stop|>\n"
    assert "read_file" in bench.prompt(tools=TOOLS)
    assert bench.parse("Yes.<|stop|>More", end="length")[0].content == "Yes."


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "Cannot read"),
        ("chatml", "not a Jinja template"),
        ('{"chat_template": "{{ messages }}"}', "is JSON"),
        ("{{ messages }}\n{% if %}", "line 2"),
    ],
)
def test_a_file_that_is_no_template_is_named(tmp_path, source, words):
    file = tmp_path / "mine.jinja"
    if source:
        file.write_text(source)
    with pytest.raises(UsageError, match=words) as refusal:
        Bench(template_bench().model, file)
    assert str(file) in str(refusal.value)

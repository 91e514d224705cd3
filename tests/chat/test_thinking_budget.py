"""At its budget, thinking is closed in the model's own way, and the answer follows."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from mtplxd.errors import RequestError
from mtplxd.schema.requests import ChatRequest
from mtplxd.settings import Settings
from tests.support.chat import FAMILIES, QUESTION, TOOLS, Bench, decoded, family_bench, tool
from tests.support.daemon import running_daemon
from tests.support.dialects import anthropic_client
from tests.support.models import edit_json, tiny_model
from tests.support.scripted import EOS, ScriptedModel
from tests.support.templates import quirk_bench

QWEN = FAMILIES["qwen"]
ON = {"enable_thinking": True}


def written(bench, wanted, **fields):
    """The reply of a model that writes `wanted` but for each token that the budget forces."""
    prepared, reply, rest = bench.prepare(**fields), [], bench.model.encode(wanted)
    grammar = prepared.request.grammar
    while rest:
        allowed = grammar.masks(())[0].nonzero()[0].tolist() if grammar.binds else rest
        reply.append(rest.pop(0) if rest[0] in allowed else allowed[0])
        assert reply[-1] != EOS
        grammar.advance(reply[-1])
    prepared.close()
    return bench.model.tokenizer.decode(reply)


@pytest.mark.parametrize(
    ("name", "fields", "wanted", "expected"),
    [
        ("qwen", ON, "abcdef", "abcd\n</think>ef"),
        ("qwen", {}, "\n<think>abcdef", "\n<think>abc\n</think>def"),
        ("qwen", ON, "ab</think>cdefg", "ab</think>cdefg"),
        ("qwen", {}, "No <think>abcdef", "No <think>abcdef"),
        ("qwen", ON, "abc日本", "abc日\n</think>本"),
        ("gemma", ON, "abcdef", "abcd\n<channel|>ef"),
        ("mistral", {}, "[THINK]abcdef", "[THINK]abc[/THINK]def"),
        ("harmony", {}, "THOUGHTabcdef", "THOUGHTabc<|end|><|start|>assistantANSWERdef"),
        ("harmony", {}, "THOUGHTab<|end|><|start|>assistantANSWERcdef", None),
        (
            "harmony",
            {"tools": TOOLS},
            "THOUGHTabcTHOUGHTANSWERd",
            "THOUGHTabc<|end|><|start|>assistantTHOUGHT<|end|><|start|>assistantANSWERd",
        ),
    ],
)
def test_each_familys_thinking_ends_with_its_own_marker(name, fields, wanted, expected):
    def spelled(text):
        text = text.replace("THOUGHT", "<|channel|>analysis<|message|>")
        return text.replace("ANSWER", "<|channel|>final<|message|>")

    bench = family_bench(name) if name in FAMILIES else quirk_bench(name)
    reply = written(bench, spelled(wanted), thinking_budget=4, **fields)
    assert reply == spelled(expected or wanted)


def test_a_closer_of_several_tokens_is_finished_if_the_model_began_it():
    bench = Bench(ScriptedModel(template=QWEN.template))
    assert written(bench, "ab</think>c", thinking_budget=4, **ON) == "ab</think>c"
    assert written(bench, "abcde", thinking_budget=4, **ON) == "abcd\n</think>e"


def test_a_schema_or_a_forced_call_follows_the_closing():
    bench, fields = family_bench("qwen"), {"thinking_budget": 2, **ON}
    assert written(bench, "ab7", json_schema={"enum": [7]}, **fields) == "ab\n</think>7"
    call, forced = QWEN.calls(("now", {})), {"tools": TOOLS, "tool_choice": "required", **fields}
    reply, _ = bench.parse(written(bench, "ab" + call, **forced), **forced)
    assert (reply.reasoning, decoded(reply)) == ("ab", [("now", {})])


def test_the_closing_waits_for_a_strict_call_that_began_in_the_thinking():
    strict = tool("now")
    strict["function"]["strict"] = True
    call = QWEN.calls(("now", {}))
    reply = written(family_bench("qwen"), call + "a", tools=[strict], thinking_budget=3, **ON)
    assert reply.replace("\n", "").startswith("<tool_call><function=now>")
    assert reply.count("</think>") == 1


def test_far_from_the_budget_and_after_it_no_mask_is_asked_for():
    bench = family_bench("qwen")
    grammar, binds = bench.prepare(thinking_budget=20, **ON).request.grammar, []
    for token in bench.model.encode("abcde</think>f"):
        binds.append(grammar.binds)
        grammar.advance(token)
    assert binds == [False] * 4 + [True] * 2 + [False]
    budgeted = Settings(thinking_budget=5)
    assert bench.prepare(settings=budgeted, reasoning_budget=-1).request.grammar is None


@pytest.mark.parametrize(
    "name",
    [
        *("reasoning_budget", "thinking_budget", "thinking_token_budget"),
        *("thinking.budget_tokens", "reasoning.max_tokens"),
    ],
)
def test_each_name_gives_the_budget_and_is_named_in_a_refusal(name):
    def parsed(value):
        outer, _, inner = name.partition(".")
        return ChatRequest.parse({"messages": QUESTION, outer: {inner: value} if inner else value})

    assert parsed(7).thinking_budget == 7
    with pytest.raises(RequestError) as refusal:
        parsed("many")
    assert refusal.value.param == name


def test_each_dialect_and_the_live_setting_have_a_budget_and_count_the_thinking():
    model = QWEN.model("a" * 30 + "..Answer", head="adversarial")
    with running_daemon(model.load, thinking=True) as daemon:
        openai = daemon.openai()
        chat = openai.chat.completions.create(
            model="any", messages=QUESTION, n=2, extra_body={"reasoning_budget": 30}
        )
        response = openai.responses.create(model="any", input="Go.", reasoning={"max_tokens": 30})
        thinking = {"type": "enabled", "budget_tokens": 30}
        message = anthropic_client(daemon).messages.create(
            model="any", messages=QUESTION, max_tokens=99, thinking=thinking
        )
        unlimited = daemon.client.chat_completion(QUESTION)
        daemon.client.update_settings(thinking_budget=30)
        limited = daemon.client.chat_completion(QUESTION)
    said = chat.choices[1].message
    assert (said.reasoning_content, said.content) == ("a" * 30, "Answer")
    assert response.output_text == message.content[1].text == "Answer"
    assert chat.usage.completion_tokens_details.reasoning_tokens == 2 * 32
    assert response.usage.output_tokens_details.reasoning_tokens == 32
    assert message.usage.output_tokens_details.thinking_tokens == 32
    answers = [each["choices"][0]["message"]["content"] or "" for each in (unlimited, limited)]
    assert answers == ["", "Answer"]


def test_one_seed_gives_one_text_at_any_depth_and_load(tmp_path):
    tiny = tiny_model(tmp_path, head=True, max_position_embeddings=512)
    edit_json(tiny.folder / "tokenizer_config.json", chat_template=QWEN.template)
    # Few letters, so that the context's drafts are accepted on both sides of the closing.
    fields = {"logit_bias": {97: 100, 98: 98}, "temperature": 2, "seed": 1, "max_tokens": 70}
    with running_daemon(model=str(tiny.folder), head=str(tiny.head), thinking=True) as daemon:

        def ask(depth, budget=33):
            options = fields | {"draft_block_size": depth, "thinking_budget": budget}
            message = daemon.client.chat_completion(QUESTION, **options)["choices"][0]["message"]
            return message["reasoning_content"], message["content"]

        thought, answer = ask(0)
        assert (thought, len(answer)) == (ask(0, -1)[0][:33], 70 - 33 - len("\n</think>"))
        depths = [0, 1, 3, None]
        with ThreadPoolExecutor(4) as pool:
            assert {*map(ask, depths), *pool.map(ask, depths)} == {(thought, answer)}

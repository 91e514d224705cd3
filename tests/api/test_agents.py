"""What coding agents do, through the real `openai` client and a real socket."""

import json

import jsonschema
import mlx.core as mx
import openai
import pytest

from mtplxd.loader.loading import load_model
from tests.support.chat import FAMILIES, QUESTION, TOOLS
from tests.support.daemon import running_daemon
from tests.support.images import asking
from tests.support.models import edit_json, golden_copy
from tests.support.scripted import ScriptedModel
from tests.support.templates import GEMMA

streamed_or_not = pytest.mark.parametrize("stream", [False, True])
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = {"a.py": "print('a')", "b.py": "print('b')"}
MERGED = 'print("a\\n")\n\tprint("é 🙂")\n' * 3


def ask(client, stream, **fields):
    """The choice, put together by the client's own code if it is streamed."""
    if not stream:
        return client.chat.completions.create(model="any", **fields).choices[0]
    with client.chat.completions.stream(model="any", **fields) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@streamed_or_not
@pytest.mark.parametrize("name", ["json", "qwen", "gemma", "glm4.7", "deepseek3.1"])
def test_a_tool_loop(name, stream):
    family = FAMILIES[name]
    turns = [
        ("Read both.", "", [("read_file", {"path": path}) for path in FILES]),
        ("Join them.", "Writing.", [("write_file", {"content": MERGED, "path": "1"})]),
        ("That is all.", "Merged.", []),
    ]
    model = family.model(head="adversarial", max_depth=7)
    messages = [{"role": "developer", "content": "Be brief."}, *QUESTION]
    with running_daemon(model.load, thinking=True, draft_block_size=7) as daemon:
        for thought, text, calls in turns:
            model.reply = thought + family.think[1] + text + (family.calls(*calls) if calls else "")
            choice = ask(daemon.openai(), stream, messages=messages, tools=TOOLS)
            assert choice.message.reasoning_content == thought
            assert (choice.message.content or "", calls_of(choice)) == (text, calls)
            assert choice.finish_reason == ("tool_calls" if calls else "stop")
            messages.append(choice.message.model_dump())
            for call, (_, arguments) in zip(choice.message.tool_calls or [], calls, strict=True):
                result = FILES.get(arguments["path"], "Written.")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert len({m["tool_call_id"] for m in messages if m["role"] == "tool"}) == 3
    for text in ("Be brief.", "Read both.", *FILES.values(), "Join them.", "Written."):
        assert text in model.prompts[-1]


@streamed_or_not
def test_thinking_that_runs_out_of_tokens_is_not_an_answer(stream):
    with running_daemon(FAMILIES["qwen"].model("Let me think it over.").load) as daemon:
        choice = ask(
            daemon.openai(), stream, messages=QUESTION, reasoning_effort="low", max_tokens=6
        )
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Let me", "length")
    assert not choice.message.content


def test_a_forced_call_overrules_the_model_and_a_single_call_ends_the_reply():
    family = FAMILIES["qwen"]
    model = family.model("I would rather not.")
    with running_daemon(model.load) as daemon:
        fields = {"messages": QUESTION, "tools": TOOLS, "reasoning_effort": "none"}
        forced = ask(daemon.openai(), True, **fields, tool_choice=TOOLS[2])
        model.reply = family.calls(("now", {}), ("now", {}))
        single = ask(daemon.openai(), True, **fields, parallel_tool_calls=False)
    for choice in (forced, single):
        assert (calls_of(choice), choice.finish_reason) == ([("now", {})], "tool_calls")


@streamed_or_not
def test_what_cannot_be_served_is_a_400_that_says_why(stream):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "thing"}}}
    refused = {
        "takes no images": {"messages": asking(b"")},
        "Invalid type: thing": {"messages": QUESTION, "response_format": schema},
        "maximum context length": {"messages": QUESTION * 100},
    }
    with running_daemon(ScriptedModel(context_length=200).load) as daemon:
        for words, fields in refused.items():
            with pytest.raises(openai.BadRequestError, match=words):
                daemon.openai().chat.completions.create(model="any", stream=stream, **fields)


def test_a_hybrid_model_reuses_each_turn_though_the_template_rewrites_it(tmp_path):
    settings = golden_copy("qwen3_5_hf", tmp_path, dtype=mx.float32)
    template = FAMILIES["qwen"].template
    edit_json(tmp_path / "target" / "tokenizer_config.json", chat_template=template)
    call = {"id": "c", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    histories = [[{"role": "system", "content": "Be brief."}, *QUESTION]]
    for turn in range(4):
        reply = {"role": "assistant", "reasoning_content": f"Step {turn}.", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": "c", "content": "Noon."}
        # A new question makes the template drop the thinking of the turn before it.
        histories.append([*histories[-1], reply, result, *QUESTION])

    def replies(**flags):
        with running_daemon(model=settings.model, quantize="none", thinking=True, **flags) as d:
            create = d.openai().chat.completions.create
            fields = {"model": "any", "tools": TOOLS[2:], "temperature": 0, "max_tokens": 6}
            opener = len(d.daemon.engine.tokenizer.encode("<think>\n"))
            return [create(messages=history, **fields) for history in histories], opener

    (warm, opener), (cold, _) = replies(), replies(prefix_cache_bytes=0)
    assert [r.choices[0].message for r in warm] == [r.choices[0].message for r in cold]
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in warm[1:]]
    assert cached == [reply.usage.prompt_tokens - opener for reply in warm[:-1]]


def test_tool_choice_leaves_the_conversation_cached_and_holds_the_model():
    family = FAMILIES["qwen"]
    model = family.model(family.calls(("read_file", {"path": "a"})))
    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[2:]}}
    with running_daemon(model.load) as daemon:
        for choice in ("auto", "none", only_now):
            reply = daemon.openai().chat.completions.create(
                model="any", messages=QUESTION, tools=TOOLS, tool_choice=choice, max_tokens=200
            )
            called = [name for name, _ in calls_of(reply.choices[0])]
            assert ("read_file" in called) == (choice == "auto")
            cached = reply.usage.prompt_tokens_details.cached_tokens
            assert cached == (0 if choice == "auto" else reply.usage.prompt_tokens - 1)


def test_a_tool_loop_in_one_turn_stays_cached_under_a_tight_budget(tmp_path):
    settings = golden_copy("gemma4_dense", tmp_path, dtype=mx.float32)
    config = tmp_path / "target" / "tokenizer_config.json"
    edit_json(config, chat_template=GEMMA.replace("<result|>", "<|vision_end|>"))
    history, usages = [{"role": "user", "content": "Go on. " * 45}], []
    with running_daemon(model=settings.model, quantize="none") as daemon:
        daemon.client.update_settings(
            prefix_cache_bytes=int(2.2 * load_model(settings).target.cache_bytes(300))
        )
        for turn in "abcd":
            call = {"id": turn, "function": {"name": "now"}}
            history.append({"role": "assistant", "tool_calls": [call]})
            history.append({"role": "tool", "tool_call_id": turn, "content": "Noon."})
            usages.append(
                daemon.client.chat_completion(history, tools=TOOLS[2:], max_tokens=2)["usage"]
            )
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages[1:]]
    assert cached == [usage["prompt_tokens"] - 1 for usage in usages[:-1]]


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


WORD = {"type": "string", "maxLength": 16}
SCHEMAS = {
    "Give a person's name and age as JSON.": record(
        name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}
    ),
    "Is 'I love it' positive or negative? Answer in JSON.": record(
        sentiment={"enum": ["positive", "negative"]}, sure={"type": "boolean"}
    ),
    "List three fruits as JSON.": {"type": "array", "items": WORD, "minItems": 1, "maxItems": 3},
    "Give a date and a US postal code as JSON.": record(
        date={"type": "string", "format": "date"}, code={"type": "string", "pattern": r"^\d{5}$"}
    ),
    "Give a city and its latitude as JSON.": record(
        city={"$ref": "#/$defs/City"}, note={"anyOf": [{"const": "capital"}, {"type": "null"}]}
    )
    | {"$defs": {"City": record(name=WORD, latitude={"type": "number"})}},
}


def test_a_schema_leaves_drafting_on_and_exact(tmp_path):
    settings = golden_copy("qwen3_5_hf", tmp_path, dtype=mx.float32)
    schema = next(iter(SCHEMAS.values()))
    with running_daemon(model=settings.model, quantize="none") as daemon:
        plain, drafted = (
            daemon.client.chat_completion(
                messages=QUESTION,
                response_format={"type": "json_schema", "json_schema": {"schema": schema}},
                seed=1,
                temperature=1,
                draft_block_size=depth,
            )
            for depth in (0, 3)
        )
    assert drafted["choices"] == plain["choices"]
    jsonschema.validate(json.loads(plain["choices"][0]["message"]["content"]), schema)
    assert drafted["usage"]["accepted_draft_tokens"] > 0


@pytest.mark.real_model
def test_sampled_replies_of_the_real_model_follow_their_schemas():
    finished = accepted = 0
    with running_daemon(model=MODEL, draft_block_size=2) as daemon:
        client = daemon.openai()
        for question, schema in SCHEMAS.items():
            for seed in range(10):
                reply = client.chat.completions.create(
                    model="any",
                    messages=[{"role": "user", "content": question}],
                    response_format={"type": "json_schema", "json_schema": {"schema": schema}},
                    temperature=1,
                    seed=seed,
                    max_tokens=48,
                )
                accepted += reply.usage.accepted_draft_tokens
                if reply.choices[0].finish_reason != "length":
                    jsonschema.validate(json.loads(reply.choices[0].message.content), schema)
                    finished += 1
    assert finished >= 35
    assert accepted > 0

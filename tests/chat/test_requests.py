from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ValidationError

from mtplxd.engine.request import SamplingParams
from mtplxd.errors import RequestError
from mtplxd.loader.loading import load_model
from mtplxd.schema.base import MAX_MESSAGES
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.settings import Settings
from tests.support.chat import FAMILIES, QUESTION, TOOLS, Bench, template_bench
from tests.support.models import golden_copy
from tests.support.scripted import ScriptedModel

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def asking(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": asking(5)}, "messages[0].content"),
        ({"messages": asking(["Look:", IMAGE])}, "messages[0].content[1]"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 1.5}, "top_k"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": float("inf")}, "presence_penalty"),
        ({"logit_bias": {"5": float("inf")}}, "logit_bias.5"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": True}, "max_completion_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"priority": 2**63}, "priority"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"draft_block_size": -1}, "draft_block_size"),
        ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
        ({"n": 0}, "n"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_field_is_named(fields, param):
    with pytest.raises(RequestError) as refusal:
        template_bench().prepare(**fields)
    assert refusal.value.param == param
    assert param in str(refusal.value)


def test_harmless_fields_and_nulls_change_nothing():
    extra = {"user": "u", "store": False, "n": 1, "echo": False, "functions": [], "new": {"a": 1}}
    nulls = dict.fromkeys(ChatRequest.model_fields)
    plain = ChatRequest.parse({"messages": QUESTION})
    assert ChatRequest.parse(nulls | extra | {"messages": QUESTION, "stop": ""}) == plain


def test_half_an_emoji_becomes_a_replacement_character():
    assert "a\ufffdb🙂" in template_bench().prompt(asking("a\ud83db🙂"))


def test_fields_reach_the_engine():
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "logit_bias": {7: -100}}
    sampling |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 2, "seed": 3}
    fields = {"max_tokens": 9, "max_completion_tokens": 4, "draft_block_size": 0, "top_logprobs": 3}
    request = template_bench().prepare(**sampling, **fields, logprobs=True).request
    assert request.sampling == SamplingParams(**sampling)
    assert (request.max_tokens, request.draft_block_size, request.top_logprobs) == (4, 0, 3)
    assert (request.priority, template_bench().prepare(priority=-5).request.priority) == (0, -5)


def test_sampling_comes_from_the_request_then_the_settings_then_the_model():
    config = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": "junk"}
    bench = Bench(ScriptedModel(generation_config=config))
    prepared = bench.prepare(settings=Settings(temperature=0.3, top_p=0.5), temperature=0)
    assert prepared.request.sampling == SamplingParams(temperature=0, top_p=0.5, top_k=20)
    assert bench.prepare(top_k=-1).request.sampling == SamplingParams(temperature=0.6, top_p=0.95)
    greedy = Bench(ScriptedModel(generation_config=config | {"do_sample": False}))
    assert greedy.prepare().request.sampling.temperature == 0
    assert template_bench().prepare().request.sampling.temperature == 1


def test_a_known_family_without_a_generation_config_is_sampled_as_its_card_asks(tmp_path):
    settings = golden_copy("qwen3_5_split", tmp_path, head="none")
    assert "top_k" not in load_model(settings).generation_config
    (tmp_path / "target/generation_config.json").unlink()
    bench = Bench(ScriptedModel(generation_config=load_model(settings).generation_config))
    assert bench.prepare().request.sampling == SamplingParams(1.0, 0.95, 20, presence_penalty=1.5)
    for code in ({"tools": TOOLS}, {"format": "json"}):
        assert bench.prepare(**code).request.sampling == SamplingParams(0.6, 0.95, 20)
    assert bench.prepare(presence_penalty=0).request.sampling.presence_penalty == 0
    assert bench.prepare(temperature=0).request.sampling.presence_penalty == 0
    assert bench.prepare(temperature=0, presence_penalty=1).request.sampling.presence_penalty == 1


def complete(bench, prompt):
    body = CompletionRequest.parse({"prompt": prompt})
    return bench.chat.prepare(body, Settings(), "test").request.prompt


@pytest.mark.parametrize("prompt", ["ab", ["ab"], [97, 98], [[97, 98]]])
def test_a_completion_takes_text_or_tokens(prompt):
    assert complete(template_bench(), prompt) == [97, 98]


@pytest.mark.parametrize("prompt", ["", [], ["a", ""], ["a"] * 129, [999], [-1], [1.5], None])
def test_a_bad_prompt_is_refused(prompt):
    with pytest.raises(RequestError) as refusal:
        complete(template_bench(), prompt)
    assert refusal.value.param == "prompt"


def test_a_prompt_must_leave_one_token_of_context():
    bench = Bench(ScriptedModel(context_length=10))
    assert len(complete(bench, "a" * 9)) == 9
    with pytest.raises(RequestError) as refusal:
        complete(bench, "a" * 10)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("messages", [asking("word " * 2_000_000), QUESTION * (MAX_MESSAGES + 1)])
def test_an_enormous_prompt_is_refused_mostly_untokenized(messages, monkeypatch):
    bench, read = template_bench(), []
    encode = bench.model.tokenizer.encode
    monkeypatch.setattr(
        bench.model.tokenizer,
        "encode",
        lambda text, **options: read.append(len(text)) or encode(text, **options),
    )
    with pytest.raises(RequestError) as refusal:
        bench.prepare(messages)
    assert refusal.value.code == "context_length_exceeded"
    assert sum(read) < 100_000


def test_threads_prepare_at_once_what_each_would_alone():
    bench = Bench(FAMILIES["qwen"].model())

    def prepare(number):
        request = bench.prepare(asking("é" * number), tools=TOOLS, tool_choice="required").request
        return request.prompt, request.boundaries, request.grammar.masks(()).tolist()

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(prepare, range(0, 1600, 100)))
    assert together == list(map(prepare, range(0, 1600, 100)))


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [1] * 99},
        {"messages": [{"role": "user", "content": [1] * 99}]},
        {"messages": [{"role": "assistant", "tool_calls": [1] * 99}]},
        {"tools": [{}] * 99},
        {"logit_bias": dict.fromkeys(map(str, range(99)), "x")},
        {"prompt": [1.5] * 99},
    ],
)
def test_validation_stops_at_the_first_wrong_item(fields):
    """Listing every fault of a large body holds the GIL for seconds."""
    shape = CompletionRequest if "prompt" in fields else ChatRequest
    with pytest.raises(ValidationError) as caught:
        shape.model_validate({"messages": [{"role": "user"}], **fields})
    assert caught.value.error_count() <= 2


def test_function_call_is_refused_only_if_it_names_a_function():
    body = {"messages": [{"role": "user"}]}
    assert ChatRequest.parse({**body, "function_call": "none"}) == ChatRequest.parse(body)
    with pytest.raises(RequestError, match="function_call"):
        ChatRequest.parse({**body, "function_call": {"name": "f"}})


def test_too_many_messages_are_refused_before_any_is_validated():
    with pytest.raises(RequestError) as refusal:
        ChatRequest.model_validate({"messages": [None] * (MAX_MESSAGES + 1)})
    assert refusal.value.code == "context_length_exceeded"

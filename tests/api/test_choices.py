"""Several replies to one request, the prompt's own log probabilities, and filling a gap."""

import mlx.core as mx
import openai
import pytest
from mlx_lm import load

from mtplxd.schema.replies import UNENFORCED_HEADER
from mtplxd.schema.routes import CHAT
from tests.support.chat import FAMILIES, QUESTION
from tests.support.daemon import HELLO, running_daemon
from tests.support.models import tiny_model
from tests.support.scripted import ScriptedModel

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on text completions
PROMPT = "one and two, then three of them. " * 12


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"), head=True, max_position_embeddings=1024)


@pytest.fixture(scope="module")
def real(tiny):
    with running_daemon(model=str(tiny.folder), head=str(tiny.head), quantize="none") as daemon:
        yield daemon


def test_n_replies_share_one_prefill_and_are_those_of_n_seeds(real):
    fields = {"temperature": 1, "max_tokens": 8, "ignore_eos": True}
    reply = real.client.completion(f"n: {PROMPT}", n=3, seed=5, **fields)
    usage, runs = reply["usage"], real.client.stats().recent_requests
    read = [
        run.usage.prompt_tokens - run.usage.prompt_tokens_details.cached_tokens
        for run in runs
        if run.id.startswith(reply["id"])
    ]
    assert len(read) == 3
    assert sum(read) < usage["prompt_tokens"] + 10
    alone = [real.client.completion(f"n: {PROMPT}", seed=seed, **fields) for seed in (5, 6, 7)]
    texts = [choice["text"] for choice in reply["choices"]]
    assert texts == [each["choices"][0]["text"] for each in alone]
    assert len(set(texts)) == 3
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (
        alone[0]["usage"]["prompt_tokens"],
        24,
    )


def test_streamed_choices_each_follow_the_schema(daemon, model):
    model.reply = '{"a": 1} and more'
    fields = {"n": 3, "response_format": {"type": "json_object"}}
    with daemon.openai().chat.completions.stream(model="x", messages=HELLO, **fields) as stream:
        choices = stream.get_final_completion().choices
    assert [(c.index, c.message.content) for c in choices] == [(i, '{"a": 1}') for i in range(3)]


def test_the_most_choices_follow_a_schema_in_one_sandbox():
    model, sandboxes = ScriptedModel("42 and more"), set()
    with running_daemon(model.load) as daemon:
        zygote = daemon.daemon.chat._compiler._zygote
        model.before_pass = lambda tokens: sandboxes.update(zygote.grown_bytes)
        reply = daemon.client.chat_completion(HELLO, n=128, json_schema={"enum": [42]})
    assert [choice["message"]["content"] for choice in reply["choices"]] == ["42"] * 128
    assert (len(sandboxes), zygote.grown_bytes) == (1, {})


def test_more_prompts_than_the_queue_holds_are_answered_in_order():
    model = ScriptedModel(lambda prompt: prompt.upper())
    prompts = [f"prompt {number}" for number in range(12)]
    flags = {"engine_options": {"max_queued": 2}, "max_running_requests": 2}
    with running_daemon(model.load, **flags) as daemon:
        choices = daemon.client.completion(prompts, n=2)["choices"]
    assert [c["index"] for c in choices] == list(range(24))
    assert [c["text"] for c in choices] == [text.upper() for text in prompts for _ in range(2)]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_the_models_own_log_probabilities_of_the_prompt(real, tiny, max_tokens):
    model, tokenizer = load(str(tiny.folder))
    tokens = tokenizer.encode(PROMPT)
    logits = model(mx.array([tokens]))[0, :-1].astype(mx.float32)
    expected = (logits - mx.logsumexp(logits, -1, keepdims=True))[
        mx.arange(len(logits)), mx.array(tokens[1:])
    ]
    fields = {"model": "x", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    create = real.openai().completions.create
    for choice in create(prompt=[PROMPT, tokens], **fields).choices:
        scores = choice.logprobs
        assert choice.text.startswith(PROMPT)
        assert len(scores.tokens) == len(tokens) + max_tokens
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[1 : len(tokens)] == pytest.approx(expected.tolist(), abs=0.02)
        pairs = zip(scores.tokens[: len(tokens)], scores.text_offset, strict=False)
        assert all(PROMPT.startswith(token, offset) for token, offset in pairs)
    chunks = [chunk.choices[0] for chunk in create(prompt=PROMPT, stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [t for c in chunks if c.logprobs for t in c.logprobs.tokens] == scores.tokens


def test_an_echoed_reply_that_ends_at_once_still_has_its_entry(real):
    """lm-eval drops the last entry, as the reply's."""
    end = min(real.daemon.engine.lifecycle.eos_tokens)
    fields = {"echo": True, "logprobs": 0, "max_tokens": 5, "logit_bias": {end: 100}}
    reply = real.client.completion("one two", **fields)
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("one two", "stop")
    assert len(choice["logprobs"]["tokens"]) == reply["usage"]["prompt_tokens"] + 1
    for max_tokens in (0, 3):
        [plain] = real.client.completion("one", echo=True, max_tokens=max_tokens)["choices"]
        assert (plain["text"][:3], plain["logprobs"]) == ("one", None)


def test_a_suffix_goes_between_the_models_own_tokens(daemon):
    tokens = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
    model = ScriptedModel("a + b<|file_sep|>other.py", added_tokens=tokens)
    fields = {"model": "x", "prompt": "return ", "suffix": "\n"}
    with pytest.raises(openai.BadRequestError, match="no fill-in-the-middle"):
        daemon.openai().completions.create(**fields)
    with running_daemon(model.load, socket=str(daemon.socket) + "2") as coder:
        [choice] = coder.openai().completions.create(**fields).choices
    assert model.prompts == ["<|fim_prefix|>return <|fim_suffix|>\n<|fim_middle|>"]
    assert (choice.text, choice.finish_reason) == ("a + b", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_header_names_what_a_schema_leaves_unenforced(daemon, model, stream):
    model.reply = "[]"
    schema = {"type": "array", "uniqueItems": True, "items": {"type": "string", "format": "path"}}
    reply = daemon.fetch("POST", CHAT, {"messages": HELLO, "json_schema": schema, "stream": stream})
    assert (reply.status, reply.headers[UNENFORCED_HEADER]) == (200, "format, uniqueItems")


def test_a_custom_tool_loop_in_chat_completions():
    family = FAMILIES["json"]
    model = family.model(family.calls(("run", {"input": "ls -l"})))
    fields = {"model": "x", "tools": [{"type": "custom", "custom": {"name": "run"}}]}
    with running_daemon(model.load) as daemon:
        create = daemon.openai().chat.completions.create
        message = create(messages=QUESTION, **fields).choices[0].message
        [call] = message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "total 0"}
        create(messages=[*QUESTION, message, result], **fields)
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "run", "ls -l")
    assert model.reply in model.prompts[-1]

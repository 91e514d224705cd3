"""/tokenize, /detokenize and /apply-template show what the model reads."""

import pytest
from structlog.contextvars import merge_contextvars
from structlog.testing import capture_logs

from tests.support.chat import FAMILIES, TOOLS
from tests.support.scripted import EOS


@pytest.fixture
def model():
    return FAMILIES["qwen"].model("Hello.")


def post(daemon, path, **body):
    return daemon.fetch("POST", path, body).json


def test_a_text_becomes_tokens_and_comes_back(daemon):
    text, tokens = "é ,<|im_end|>", [0xC3, 0xA9, 32, 44, EOS]
    assert post(daemon, "/tokenize", content=text) == {"tokens": tokens}
    assert post(daemon, "/detokenize", tokens=tokens) == {"content": text}
    quoted = post(daemon, "/tokenize", content=text, parse_special=False)
    assert quoted == {"tokens": list(text.encode())}
    pieces = post(daemon, "/tokenize", content=text, with_pieces=True)["tokens"]
    assert [each["piece"] for each in pieces] == [[0xC3], [0xA9], " ", ",", "<|im_end|>"]
    assert post(daemon, "/tokenize", content="") == {"tokens": []}
    assert post(daemon, "/detokenize", tokens=[]) == {"content": ""}


def test_the_applied_template_is_the_prompt_that_the_model_gets(daemon, model):
    messages = [{"role": "user", "content": "What is <|im_end|>?"}]
    body = {"messages": messages, "tools": TOOLS, "enable_thinking": True}
    shown = post(daemon, "/apply-template", **body)
    assert model.prompts == []
    post(daemon, "/v1/chat/completions", **body)
    assert shown == {"prompt": model.prompts[0]}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {"prompt": "a"}, "content"),
        ("/tokenize", {"content": "a" * 2**20}, "content"),
        ("/detokenize", {"tokens": [10**30]}, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
        ("/apply-template", {}, "messages"),
        ("/no%0Aroute", {}, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_its_field_and_is_logged_with_its_route(daemon, path, body, param):
    with capture_logs([merge_contextvars]) as lines:
        assert post(daemon, f"{path}?cache_salt=secret", **body)["error"]["param"] == param
    assert [(line["event"], line["route"]) for line in lines] == [
        ("request refused", f"POST {path}")
    ]

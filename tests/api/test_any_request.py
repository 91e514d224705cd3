"""Whatever a client sends, it gets an answer or a 400."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtplxd.schema import routes
from mtplxd.schema.requests import ChatRequest, CompletionRequest, Message
from mtplxd.settings import Settings
from tests.support.daemon import HELLO, running_daemon
from tests.support.models import tiny_model

EDGES = [0, 1, -1, 2, 20, 0.5, 1e-320, 1e308, 2**31, 2**63, 2**64, 10**400, True, False, None]
WORDS = ["", "auto", "off", "none", "required", "1", "\ud83d", "\0", "<|im_end|>", "{{ x }}", "日"]
KEYS = ["type", "text", "function", "name", "arguments", "schema", "include_usage", "5", "-1"]

scalars = st.sampled_from(EDGES) | st.sampled_from(WORDS) | st.text(max_size=5)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=4,
)


def fields_of(shape, values=scalars | values):
    return st.dictionaries(st.sampled_from(sorted(shape.model_fields)), values, max_size=2)


messages = st.builds(
    lambda role, fields: {"role": role, "content": "a", **fields},
    st.sampled_from(["system", "developer", "user", "assistant", "tool"]),
    fields_of(Message),
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    tiny = tiny_model(tmp_path_factory.mktemp("tiny"), head=True, max_position_embeddings=96)
    with running_daemon(model=str(tiny.folder), head=str(tiny.head)) as daemon:
        yield daemon


def check(daemon, method, path, body):
    reply = daemon.fetch(method, path, body)
    assert reply.status in (200, 400) or "model_not_found" in reply.text, reply.text
    assert 'data: {"error"' not in reply.text
    assert reply.status == 200 or reply.json["error"]["message"]


@settings(max_examples=150)
@given(st.just(HELLO) | st.lists(messages, max_size=3), fields_of(ChatRequest), st.booleans())
def test_no_chat_request_gives_a_500(served, messages, fields, stream):
    body = {"messages": messages, "max_tokens": 3, "stream": stream, **fields}
    check(served, "POST", routes.CHAT, body)


@settings(max_examples=100)
@given(st.just("a") | values, fields_of(CompletionRequest))
def test_no_completion_request_gives_a_500(served, prompt, fields):
    check(served, "POST", routes.COMPLETIONS, {"prompt": prompt, "max_tokens": 3, **fields})


@settings(max_examples=100)
@given(fields_of(Settings) | st.dictionaries(st.sampled_from(WORDS), values))
def test_no_settings_change_gives_a_500_or_breaks_the_next_reply(served, changes):
    check(served, "PATCH", routes.SETTINGS, changes)
    assert served.client.completion("a", max_tokens=3)["choices"]

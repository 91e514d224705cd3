"""Each field and item of the SDKs' requests is honoured, refused by name, or listed here as idle.

The walk reads the installed packages' own types, so one that a new release adds fails it.
"""

import collections.abc
import types
import typing
from dataclasses import replace
from functools import cache

import pytest
import typing_extensions
from anthropic.types import beta, message_count_tokens_params, message_create_params
from openai.types import chat, completion_create_params, responses

from mtplxd.chat.grammar.compiler import GrammarCompiler
from mtplxd.chat.processor import ChatProcessor
from mtplxd.errors import RequestError
from mtplxd.schema.messages import MessagesRequest
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.schema.responses import ResponsesRequest
from mtplxd.settings import Settings
from tests.support.chat import FAMILIES, QUESTION
from tests.support.scripted import ScriptedModel

# Why each leaves the answer alone. `A.B` is the field B of an object whose type, role or place is
# A, and `A:B` is an object of the type B in the field A. Nothing inside any of them is tried.
IDLE = {
    "It is read outside the prompt: by the router, the store or the dialect": """
        request.model request.stream request.store stream_options request.previous_response_id
        input:item_reference custom.eager_input_streaming reasoning.summary
        reasoning.generate_summary request.top_logprobs
    """,
    "It is about accounts, routing, speed or display": """
        request.metadata request.user safety_identifier service_tier access_programs storage_routing
        inference_geo request.speed user_profile_id workspace_id request.betas billing_policy
        diagnostics server_timeout_minutes prediction enabled.display adaptive.display
    """,
    "Every prefix is cached anyway": """
        cache_control prompt_cache_key prompt_cache_retention prompt_cache_breakpoint
        prompt_cache_options.mode prompt_cache_options.ttl comparison_response_id
    """,
    "It only shortens a history that is too long, which gets a 400 here": """
        truncation context_management:a edits:clear_tool_uses_20250919 edits:compact_20260112
        thinking_turns.value
    """,
    "It is for what never happens here: a hosted call, an image, a refusal by policy": """
        max_tool_calls request.image fallbacks fallback_credit_token block_binding
    """,
    "It labels or annotates an item whose content reaches the prompt": """
        id call_id tool_call_id tool_use_id caller phase annotations output_text.logprobs
        text.citations json_schema.name message.status reasoning.status function_call.status
        function_call_output.status custom_tool_call_output.status shell_call.status
        shell_call.environment shell_call_output.status shell_call_output.max_output_length
        apply_patch_call.status tool_search_call.status tool_search_call.execution
        tool_search_output.status tool_search_output.execution
    """,
    "It says how the client runs a tool": "async max_characters",
    "Only the model that wrote it can read it": """
        thinking.signature content:redacted_thinking reasoning.encrypted_content
    """,
    "No chat template has such a control": "verbosity",
    "It is the default, or all that is allowed": """
        response_format:text format:text tool_choice:auto resumption:disabled environment:local
        tool.disable_parallel_tool_use thread:create
    """,
    "It acts only beside other items, as test_whole_requests.py shows": """
        clear_at defer_loading input:configuration_update tools:tool_search
        tools:tool_search_tool_bm25_20251119 tools:tool_search_tool_regex_20251119
    """,
}
LISTED = {name for names in IDLE.values() for name in names.split()}

FUNCTIONS = [{"name": name} for name in ("a", "b", "c")]
FINISHED = {"continue_final_message": False}
MESSAGES = {
    "messages": QUESTION,
    "tools": [each | {"input_schema": {}} for each in FUNCTIONS],
}
REQUESTS = {
    "chat": (
        chat.completion_create_params.CompletionCreateParamsStreaming,
        ChatRequest,
        {"messages": QUESTION, "tools": [{"function": each} for each in FUNCTIONS]} | FINISHED,
    ),
    "completions": (
        completion_create_params.CompletionCreateParamsStreaming,
        CompletionRequest,
        {"prompt": "Go."},
    ),
    "responses": (
        responses.response_create_params.ResponseCreateParamsStreaming,
        ResponsesRequest,
        {"input": QUESTION, "tools": FUNCTIONS},
    ),
    "messages": (message_create_params.MessageCreateParamsStreaming, MessagesRequest, MESSAGES),
    "count_tokens": (
        message_count_tokens_params.MessageCountTokensParams,
        MessagesRequest,
        MESSAGES,
    ),
    "beta messages": (
        beta.message_create_params.MessageCreateParamsStreaming,
        MessagesRequest,
        MESSAGES,
    ),
    "beta count_tokens": (
        beta.message_count_tokens_params.MessageCountTokensParams,
        MessagesRequest,
        MESSAGES,
    ),
}
SCALARS = {
    str: ["a", "b"],
    int: [2, 3],
    float: [0.5, 0.25],
    bool: [False, True],
    # Each passes for a schema, for arguments, and for an entry of `allowed_tools`.
    object: [{"name": name, "function": {"name": name}} for name in "ab"],
}
LEFT_OUT = object()
SAID = ("type", "content", "schema")  # optional, but an object says nothing without them


def options(kind):
    """The types in a union, without their wrappers."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, typing_extensions.TypeAliasType):
        return options(kind.__value__)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return options(inner[0])
    if origin in (typing.Union, types.UnionType):
        return [each for member in inner for each in options(member)]
    return [] if kind is type(None) else [kind]


@cache
def fields(kind):
    """Each field's type and whether it is required, for an object. None for any other type."""
    if not typing_extensions.is_typeddict(kind):
        return None
    hints = typing_extensions.get_type_hints(kind, include_extras=True)
    return {
        name: (hint, typing.get_origin(hint) is typing.Required) for name, hint in hints.items()
    }


def item_type(kind):
    origin = typing.get_origin(kind)
    is_list = origin in (list, collections.abc.Iterable, collections.abc.Sequence)
    return typing.get_args(kind)[0] if is_list else None


def samples(kind):
    """The least values of a type that is no union."""
    if fields(kind) is not None:
        needed = (n for n, (_, required) in fields(kind).items() if required or n in SAID)
        least = {name: samples(options(fields(kind)[name][0])[0])[0] for name in needed}
        return [least | {"text": least["type"]} if "text" in least else least]
    if item := item_type(kind):
        return [[value] for value in samples(options(item)[0])]
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    if typing.get_origin(kind) is dict:
        return SCALARS[object] if typing.get_args(kind)[1] is not int else [{"1": 2}]
    return SCALARS.get(kind, [])


class Walk:
    """The requests that differ from a plain one in one place, and what becomes of them."""

    def __init__(self, request_type, processor):
        self._type, self._processor = request_type, processor
        self.skipped, self.faults = set(), set()

    def outcome(self, body):
        """All that decides the answer, or the refusal."""
        try:
            parsed = self._type.parse(body)
            choices = self._processor.prepare_all(parsed, Settings(), "test")
        except RequestError as error:
            return error
        first = choices[0]
        request = replace(first.request, stop_rule=None, grammar=None)
        budget = getattr(first.request.grammar, "_budget", None)
        return request, budget, first.unenforced, parsed.stop, len(choices), bool(first.echo)

    def skips(self, *names):
        self.skipped |= LISTED.intersection(names)
        return not LISTED.isdisjoint(names)

    def members(self, kind, value, owner, place):
        """Try each field of an object. `place` makes a body that holds such an object."""
        label = value.get("type") or value.get("role") or owner
        for name, (hint, required) in fields(kind).items():

            def with_field(new, name=name):
                return place({k: v for k, v in (value | {name: new}).items() if v is not LEFT_OUT})

            is_constant = required and len([v for k in options(hint) for v in samples(k)]) == 1
            if name in ("type", "role") or (is_constant and isinstance(value.get(name), str)):
                continue
            if not (self.skips(name, f"{label}.{name}") or self.acts(hint, name, with_field)):
                self.faults.add(f"{label}.{name} changes nothing")

    def acts(self, hint, name, place):
        """Whether some value changes the outcome. Each type of object must, on its own."""
        without, acted = self.outcome(place(LEFT_OUT)), False
        outcomes = [] if isinstance(without, RequestError) else [without]
        for kind in options(hint):
            if item := item_type(kind):
                acted |= self.acts(item, name, lambda new: place([] if new is LEFT_OUT else [new]))
                continue
            for value in samples(kind):
                tag = value.get("type") if fields(kind) else None
                if tag and self.skips(f"{name}:{tag}"):
                    acted = True
                elif isinstance(outcome := self.outcome(place(value)), RequestError):
                    acted = True
                    # The path leads to the field or to an object around it, which is named.
                    if not (outcome.param and str(outcome).startswith(outcome.param)):
                        self.faults.add(f"{name} is refused without a name: {outcome}")
                elif fields(kind) is None:
                    outcomes.append(outcome)
                else:
                    acted = True
                    self.members(kind, value, name, place)
                    if tag and outcome == without:
                        self.faults.add(f"{name}:{tag} changes nothing")
        return acted or any(outcome != outcomes[0] for outcome in outcomes)


@cache
def walked(name, extra=None):
    params, request_type, plain = REQUESTS[name]
    family = FAMILIES["qwen"]
    template = "{{ reasoning_effort }} {{ preserve_thinking }} " + family.template
    model = ScriptedModel(template=template, added_tokens=family.tokens)
    walk = Walk(request_type, ChatProcessor(model))

    def place(body):
        """Messages follow the question, since the template drops the thinking before it."""
        turns = {k: QUESTION + body[k] for k in ("messages", "input") if type(body.get(k)) is list}
        return body | turns

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GrammarCompiler, "compile", lambda self, reply: (None, reply))
        walk.members(extra or params, plain, "request", place)
    return walk


@pytest.mark.parametrize("name", REQUESTS)
def test_each_field_acts_or_is_refused_by_name_or_is_known_to_be_idle(name):
    assert sorted(walked(name).faults) == []


def test_all_that_is_listed_as_idle_is_in_an_sdk():
    assert LISTED - {entry for name in REQUESTS for entry in walked(name).skipped} == set()


def test_the_walk_notices_a_new_field():
    class Later(chat.ChatCompletionUserMessageParam, total=False):
        tone: str

    class Request(typing_extensions.TypedDict, total=False):
        messages: list[Later]
        length: int

    faults = {"user.tone changes nothing", "request.length changes nothing"}
    assert walked("chat", Request).faults == faults

"""A model's chat template. What it can do is found by rendering samples, not from its name."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mtplxd.chat.calls.families import find_syntax
from mtplxd.chat.history import Abilities, Turn, fit, strictly
from mtplxd.chat.reader import Thinking
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.errors import RequestError
from mtplxd.schema.requests import ChatRequest, Tool, replace_lone_surrogates

_THINKING = (Thinking("<think>", "</think>"), Thinking("<|channel>thought", "<channel|>"))
_EFFORTS = ("low", "medium", "high", "xhigh", "max")

# Transformers takes these as its own arguments; `chat_template` would run a client's template.
_RESERVED = {
    *("self", "messages", "conversation", "conversations", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens", "padding"),
    *("truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"),
    "return_assistant_tokens_mask",
}
# The first turn opens within this many tokens, and nothing worth keeping comes before it.
_PREAMBLE = 3


class Template:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        # mlx-lm's wrapper turns thinking on whatever the template's own default, so it is used
        # only for the models whose template it holds as Python code.
        self._renderer = tokenizer if tokenizer._chat_template else tokenizer._tokenizer
        self._vocabulary = vocabulary
        self._source = str(tokenizer.chat_template)
        self._thinking = self._find_thinking(tokenizer)

        user, reply = _turn("user", "QUESTION"), _turn("assistant", "REPLY")
        system, again = _turn("system", "RULES"), _turn("user", "FOLLOWUP")
        # Some vision models' templates read content only as parts, and skip a plain string.
        self._wants_parts = False
        if "QUESTION" not in self._sample([user]):
            self._wants_parts = "QUESTION" in self._sample([_in_parts(user)])
        reminded = self._sample([system, user, reply, _turn("system", "REMINDER"), again])
        as_object, as_string = (self._tool_sample(a) for a in ({"key": 1}, json.dumps({"key": 1})))
        # A template that expects a string fails on an object, or prints it as Python would.
        takes_object = "CALLED" not in as_string or (
            "CALLED" in as_object and "{'key'" not in as_object
        )
        sample = as_object if takes_object else as_string
        self._can = Abilities(
            system="RULES" in self._sample([system, user]),
            later_system="RULES" in reminded and "REMINDER" in reminded,
            calls="CALLED" in sample,
            results="RESULT" in sample,
            arguments_as_object=takes_object,
        )
        declaration = self._sample([user], [_SAMPLE_TOOL])
        self.shows_tools = "DECLARED" in declaration
        self.syntax = find_syntax(declaration + sample, tokenizer)
        self.markup = self.syntax.markup if self.syntax else ""
        if self._thinking:
            self.markup += self._thinking.opener + self._thinking.closer
        self._efforts = [
            effort
            for effort in _EFFORTS
            if "reasoning_effort" in self._source
            and self._sample([user], enable_thinking=True, reasoning_effort=effort)
        ]
        self._turn_openers = self._find_turn_openers(self._sample([user, reply, again]))

    def render(self, body: ChatRequest, tools: Sequence[Tool], thinks: bool | None) -> str:
        """`thinks` is the default for a request that does not say."""
        variables = self._variables(body, thinks)
        declared = [tool.model_dump() for tool in tools] or None
        turns = fit(body.messages, self._can)
        # A template is a program, and may fail in any way.
        try:
            text = self._apply(turns, declared, variables)
        except Exception:
            try:
                text = self._apply(strictly(turns), declared, variables)
            except Exception as error:
                raise RequestError(
                    f"The model's chat template refused the request: {str(error)[:500]}",
                    param="messages",
                    code="template_error",
                ) from None
        return replace_lone_surrogates(text)

    def thinking_after(self, prompt: str) -> Thinking | None:
        if self._thinking is None:
            return None
        if prompt.rstrip().endswith(self._thinking.opener):
            return replace(self._thinking, state="open")
        if prompt.rstrip().endswith(self._thinking.closer):
            return replace(self._thinking, state="closed")
        return self._thinking

    def boundaries(self, text: str, prompt: Sequence[int]) -> list[int]:
        """Where each turn starts, and where the next request will stop agreeing with this one.

        Templates end a prompt with thinking markers that they drop once the turn is in the past.
        """
        found = [index for index, token in enumerate(prompt) if token in self._turn_openers]
        if self._thinking:
            markers = "|".join(map(re.escape, (self._thinking.opener, self._thinking.closer)))
            if tail := re.search(rf"(?:(?:{markers})\s*)+$", text[-100:]):
                end, remaining = len(prompt), len(tail[0].encode())
                while end and remaining > 0:
                    end -= 1
                    remaining -= len(self._vocabulary.bytes_of(prompt[end]))
                found.append(end)
        return sorted({length for length in found if length >= _PREAMBLE})

    def _variables(self, body: ChatRequest, thinks: bool | None) -> dict[str, Any]:
        given = body.chat_template_kwargs
        if reserved := sorted(_RESERVED & given.keys()):
            raise RequestError(
                f"chat_template_kwargs cannot set {reserved[0]}; leave it out.",
                param="chat_template_kwargs",
            )
        variables: dict[str, Any] = {}
        if body.reasoning_effort is not None:
            thinks = body.reasoning_effort in _EFFORTS
            if thinks and self._efforts:
                # Templates refuse the levels that they lack. Take the next one up.
                at_least = _EFFORTS[_EFFORTS.index(body.reasoning_effort) :]
                known = (effort for effort in self._efforts if effort in at_least)
                variables["reasoning_effort"] = next(known, self._efforts[-1])
        thinks = given.get("enable_thinking", given.get("thinking", thinks))
        if thinks is not None:
            variables["enable_thinking"] = thinks
            if re.search(r"\bthinking\b", self._source):  # DeepSeek's name for it
                variables["thinking"] = thinks
        return variables | given

    def _apply(self, turns: list[Turn], tools: list[Turn] | None, variables: dict[str, Any]) -> str:
        if self._wants_parts:
            turns = list(map(_in_parts, turns))
        text: str = self._renderer.apply_chat_template(
            turns, tools=tools, tokenize=False, add_generation_prompt=True, **variables
        )
        return text

    def _sample(self, turns: list[Turn], tools: list[Turn] | None = None, **variables: Any) -> str:
        try:
            return self._apply(turns, tools, variables)
        except Exception:
            return ""

    def _tool_sample(self, arguments: object) -> str:
        function = {"name": "CALLED", "arguments": arguments}
        call = {"id": "sample123", "type": "function", "function": function}
        return self._sample(
            [
                _turn("user", "QUESTION"),
                _turn("assistant", "") | {"tool_calls": [call]},
                _turn("tool", "RESULT") | {"tool_call_id": "sample123", "name": "f"},
            ],
            [_SAMPLE_TOOL],
        )

    def _find_thinking(self, tokenizer: Any) -> Thinking | None:
        if tokenizer.has_thinking:
            return Thinking(tokenizer.think_start, tokenizer.think_end)
        return next(
            (t for t in _THINKING if t.closer in self._source or t.opener in self._source), None
        )

    def _find_turn_openers(self, sample: str) -> set[int]:
        """The last control token before a user's text, and before the place of the reply."""
        control = {
            token
            for text, token in self._vocabulary.added.items()
            if text.strip() and text not in self.markup
        }
        openers = set()
        for text in (sample.partition("FOLLOWUP")[0], sample):
            openers |= set([t for t in self._vocabulary.encode(text) if t in control][-1:])
        return openers


def _turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def _in_parts(turn: Turn) -> Turn:
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "DECLARED",
        "description": "A sample.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "integer", "description": "A sample."}},
            "required": ["key"],
        },
    },
}

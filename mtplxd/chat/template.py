"""A conversation to a prompt, through a model's chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mtplxd.chat.calls import harmony
from mtplxd.chat.calls.json_arguments import DeepSeek, Kimi
from mtplxd.chat.calls.prompted import Prompted, describe_tools
from mtplxd.chat.calls.syntax import Syntax
from mtplxd.chat.declaration import declare
from mtplxd.chat.history import Message, fit, join_replies, strictly
from mtplxd.chat.probing import EFFORTS, probe
from mtplxd.chat.reader import Thinking
from mtplxd.chat.renderer import Renderer
from mtplxd.chat.shield import MARK, Shield
from mtplxd.chat.vocabulary import Vocabulary
from mtplxd.errors import RequestError
from mtplxd.schema.conversation import Conversation, Tool, Turn
from mtplxd.schema.shapes import replace_lone_surrogates

# Transformers takes these as its own arguments; `chat_template` would run a client's template.
_RESERVED = {
    *("self", "messages", "conversation", "conversations", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens", "padding"),
    *("truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"),
    "return_assistant_tokens_mask",
}
# The first turn opens within this many tokens, and nothing worth keeping comes before it.
_PREAMBLE = 3
# A call's name comes within this many characters of its first marker.
_CALL_HEAD = 64
_EXAMPLE = ("tool_name", {"parameter_name": "value"})


@dataclass(frozen=True)
class Prompt:
    text: str
    thinking: Thinking | None  # None if the reply cannot think, or has gone past its thinking
    continued: bool = False


class Template:
    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, model: str, replacement: str | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._renderer = Renderer(tokenizer, replacement)
        self._habits = habits = probe(self._renderer, tokenizer, replaced=replacement is not None)
        self.channels = habits.channels

        self._prompted = Prompted(listed="smollm" in (model + self._renderer.source).lower())
        # DeepSeek's older templates write its calls, and leave the tools to the system message.
        own_calls = isinstance(habits.syntax, DeepSeek) and habits.can.calls
        self._lists_tools = habits.shows_tools and habits.syntax is not None
        native = habits.syntax if self._lists_tools or own_calls else None
        self.syntax: Syntax = native or self._prompted
        self._writer = native if isinstance(native, DeepSeek | Kimi) else self._prompted
        self._can = habits.can if native else replace(habits.can, calls=False, results=False)

        self.markup = self.syntax.markup + (harmony.MARKUP if self.channels else "")
        if thinking := habits.thinking:
            self.markup += "".join((thinking.opener, thinking.closer, *thinking.wrapping))
        samples = habits.chat + habits.tool_loop
        self.shield = Shield(vocabulary, self._renderer.source + samples + self.markup)
        self._turn_openers = self._find_turn_openers()
        # A replaced template may close a turn with a token that the checkpoint does not stop at.
        closing = self._controls(habits.chat.partition("REPLY")[2].partition("FOLLOWUP")[0])
        self.turn_ends = closing[:1] if replacement and not self.channels else []

    def render(
        self, conversation: Conversation, tools: Sequence[Tool], thinks: bool | None
    ) -> Prompt:
        """`thinks` is the default for a request that does not say."""
        turns = [self._apart_from_thinking(turn) for turn in join_replies(conversation.turns)]
        last = turns[-1]
        unfinished = last.role == "assistant" and not last.calls
        begun = turns.pop() if unfinished and conversation.continues is not False else None
        turns = self.shield(turns) or [Turn("user")]
        typed = self._lists_tools and self._habits.reads_types
        flat = not self._habits.shows_nested
        declared = self.shield([declare(tool, typed=typed, flat=flat) for tool in tools])
        if declared and not self._lists_tools:
            place = next((i for i, turn in enumerate(turns) if turn.role != "system"), len(turns))
            turns.insert(
                place, Turn("system", describe_tools(declared, self._writer.write([_EXAMPLE])))
            )
            declared = []
        fitted = fit(
            turns, self._can if tools else self._habits.can, self._writer.write, self._prompted
        )
        variables = self._variables(conversation, thinks)
        text = self._apply(fitted.messages, declared or None, variables, conversation.param)
        text = self._with_preambles(text, fitted.preambles)
        prompt = Prompt(text, self._thinking_after(text))
        if begun and (begun.text or begun.reasoning):
            prompt = self._continue(prompt, begun)
        return replace(prompt, text=replace_lone_surrogates(prompt.text))

    def boundaries(self, text: str, prompt: Sequence[int]) -> list[int]:
        """Where each turn starts, and where the next request will stop agreeing with this one.

        Templates end a prompt with thinking markers that they drop once the turn is in the past.
        """
        found = [index for index, token in enumerate(prompt) if token in self._turn_openers]
        if thinking := self._habits.thinking:
            markers = "|".join(map(re.escape, (thinking.opener, thinking.closer)))
            tail = re.search(rf"(?:(?:{markers})\s*)+$", text[-100:])
            if tail and not self.channels:
                end, remaining = len(prompt), len(tail[0].encode())
                while end and remaining > 0:
                    end -= 1
                    remaining -= len(self._vocabulary.bytes_of(prompt[end]))
                found.append(end)
        return sorted({length for length in found if length >= _PREAMBLE})

    def _apply(
        self,
        messages: list[Message],
        tools: list[Message] | None,
        variables: dict[str, Any],
        param: str,
    ) -> str:
        try:
            return self._renderer.render(messages, tools, variables)
        except Exception:
            try:
                return self._renderer.render(strictly(messages), tools, variables)
            except Exception as error:
                raise RequestError(
                    f"The model's chat template refused the request: {str(error)[:500]}",
                    param=param,
                    code="template_error",
                ) from None

    def _apart_from_thinking(self, turn: Turn) -> Turn:
        """Many clients send a reply's thinking back inside its text, between the model's tags."""
        thinking = self._habits.thinking
        if turn.role != "assistant" or not thinking:
            return turn
        before, opened, rest = turn.text.partition(thinking.opener)
        if not opened or before.strip():
            return turn
        thought, closed, text = rest.partition(thinking.closer)
        if not closed:
            return turn
        text = text.removeprefix(harmony.ANSWER).lstrip("\n")
        return replace(turn, text=text, reasoning=turn.reasoning or thought.strip("\n") or "\n")

    def _with_preambles(self, text: str, preambles: Sequence[str]) -> str:
        """Put each text where the model wrote it: before the call whose name is marked."""
        first, *rest = text.split(MARK)
        pieces, unplaced = [first], {str(i): said for i, said in enumerate(preambles, 1)}
        for number, following in zip(rest[::2], rest[1::2], strict=False):
            if said := unplaced.pop(number, None):
                before = pieces.pop()
                found = (at for opener in self.syntax.openers if (at := before.rfind(opener)) >= 0)
                at = min((at for at in found if at > len(before) - _CALL_HEAD), default=len(before))
                said = harmony.PREAMBLE + said + harmony.NEXT if self.channels else said
                pieces += [before[:at], said, before[at:]]
            pieces.append(following)
        return "".join(pieces)

    def _thinking_after(self, prompt: str) -> Thinking | None:
        thinking = self._habits.thinking
        if thinking is None or self.channels:
            return thinking
        end = prompt[-200:].rstrip()
        if end.endswith(thinking.opener):
            return replace(thinking, state="open")
        if end.endswith((thinking.closer, *thinking.wrapping)):
            return replace(thinking, state="closed")
        return thinking

    def _continue(self, prompt: Prompt, begun: Turn) -> Prompt:
        """The prompt as it stood when the model had written this much of its reply."""
        text, said, thinking = prompt.text, begun.text, prompt.thinking
        thought, in_thought = begun.reasoning.strip("\n"), not said and begun.reasoning != "\n"
        if thinking and said.lstrip().startswith(thinking.opener):
            thought, said, in_thought = said.lstrip().removeprefix(thinking.opener), "", True
        state = thinking.state if thinking else None
        if thinking and (
            in_thought or state == "open" or (state == "optional" and begun.reasoning)
        ):
            gap = "" if self.channels else "\n"
            text += "" if state == "open" else thinking.opener + gap
            text += self.shield(thought.lstrip("\n"))
            if in_thought:
                return Prompt(text, replace(thinking, state="open"), continued=True)
            text += gap + thinking.closer + 2 * gap
            text += harmony.ANSWER if self.channels else "".join(thinking.wrapping[:1])
        elif state != "closed":
            text += self._habits.lead
        return Prompt(text + self.shield(said), None, continued=True)

    def _variables(self, conversation: Conversation, thinks: bool | None) -> dict[str, Any]:
        given, efforts = conversation.variables, self._habits.efforts
        if reserved := sorted(_RESERVED & given.keys()):
            raise RequestError(
                f"chat_template_kwargs cannot set {reserved[0]}; leave it out.",
                param="chat_template_kwargs",
            )
        if conversation.thinking == "adaptive":
            thinks = thinks is not False
        elif conversation.thinking:
            thinks = conversation.thinking == "on"
        variables: dict[str, Any] = {}
        if conversation.effort in EFFORTS and efforts and thinks is not False:
            # Templates refuse the levels that they lack. Take the next one up.
            at_least = EFFORTS[EFFORTS.index(conversation.effort) :]
            variables["reasoning_effort"] = next((e for e in efforts if e in at_least), efforts[-1])
        thinks = given.get("enable_thinking", given.get("thinking", thinks))
        if thinks is not None:
            variables["enable_thinking"] = thinks
            if re.search(r"\bthinking\b", self._renderer.source):  # DeepSeek's name for it
                variables["thinking"] = thinks
        if thinks is False and self.channels:  # gpt-oss always thinks.
            variables["reasoning_effort"] = "low"
        if thinks is False and "thinking_budget" in self._renderer.source:  # Seed's switch
            variables["thinking_budget"] = 0
        return variables | self.shield(dict(given))

    def _controls(self, text: str) -> list[int]:
        """The control tokens in a sample, but for those of thinking and calls."""
        added = self._vocabulary.added
        control = {added[name] for name in self.shield.controls if name not in self.markup}
        if self.channels:
            control.add(added.get(harmony.START, -1))
        return [token for token in self._vocabulary.encode(text) if token in control]

    def _find_turn_openers(self) -> set[int]:
        """The last control token before a user's text, and before the place of each kind of reply.

        Gemma 4 keeps a tool loop in one turn, where only the end of a result marks that place.
        """
        chat = self._habits.chat
        samples = (chat.partition("FOLLOWUP")[0], chat, self._habits.tool_loop)
        return {token for text in samples for token in self._controls(text)[-1:]}

"""Chat templating: a conversation to the text of a prompt."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError

from mtplxd import paths
from mtplxd.chat.escaping import MARK, Escaper
from mtplxd.chat.output.text_parser import ThinkingTags
from mtplxd.chat.prompt.capabilities import EFFORTS, Message, TemplateCapabilities, probe
from mtplxd.chat.prompt.history import RESULT, join_replies, strict_messages, to_messages, with_name
from mtplxd.chat.prompt.tools import declare
from mtplxd.chat.tool_calls import harmony
from mtplxd.chat.tool_calls.detection import MlxLmFormat
from mtplxd.chat.tool_calls.json_formats import DeepSeek, Hermes, Kimi
from mtplxd.chat.tool_calls.prompted import Prompted, describe_tools
from mtplxd.checkpoints.vocabulary import Vocabulary
from mtplxd.errors import RequestError, UsageError
from mtplxd.schema.base import replace_lone_surrogates
from mtplxd.schema.conversation import Conversation, PastCall, Turn
from mtplxd.schema.images import IMAGE_MARK

# Transformers takes these as its own arguments; `chat_template` would run a client's template.
_RESERVED = {
    *("self", "messages", "conversation", "conversations", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens", "padding"),
    *("truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"),
    "return_assistant_tokens_mask",
}
# Templates' switches for the thinking of the replies before the last question.
_KEEP_THINKING = ("preserve_thinking", "preserved_thinking", "keep_past_thinking")
_DROP_THINKING = ("clear_thinking", "drop_thinking", "truncate_history_thinking")
# The first turn opens within this many tokens, and nothing worth keeping comes before it.
_MIN_BOUNDARY = 3
# A call's name comes within this many characters of its first marker.
_NAME_WITHIN = 64
_EXAMPLE = PastCall("", "tool_name", {"parameter_name": "value"})


class Prompt(NamedTuple):
    """A rendered conversation."""

    text: str
    thinking: ThinkingTags | None  # None if the reply cannot think, or has gone past its thinking
    continued: bool = False  # The text ends inside the reply.


@dataclass(frozen=True)
class Renderer:
    """The call of `apply_chat_template`, with the checkpoint's template or a replacement."""

    tokenizer: Any
    replacement: str | None
    text_as_part: bool = False  # Some vision models' templates skip content that is a plain string.
    thinking_as_part: bool = False  # Ministral's takes thinking only as a part of the content.
    image: str = ""  # what the template should write for an image part

    @property
    def source(self) -> str:
        return self.replacement or str(self.tokenizer.chat_template)

    def render(self, messages: list[Message], tools: Any = None, /, **variables: Any) -> str:
        """Run the template, which is a program and may raise anything.

        Images' marks stay in the text. Those of a user stand where the template puts image parts.
        """
        asked = (message["content"] for message in messages if message["role"] == "user")
        if marks := [mark for text in asked for mark in IMAGE_MARK.findall(text) if self.image]:
            with suppress(Exception):  # It may refuse such parts, or drop them.
                first, *rest = self._run(messages, tools, variables, True).split(self.image)
                return first + "".join(m + text for m, text in zip(marks, rest, strict=True))
        return self._run(messages, tools, variables, False)

    def _run(self, messages: list[Message], tools: Any, variables: Message, images: bool) -> str:
        # mlx-lm's wrapper turns thinking on whatever the template's own default, so it is used
        # only for the models whose template it holds as Python code.
        in_python = self.tokenizer._chat_template and not self.replacement
        tokenizer = self.tokenizer if in_python else self.tokenizer._tokenizer
        options = {"chat_template": self.replacement} if self.replacement else {}
        options |= variables
        messages = [self._in_parts(message, images) for message in messages]
        text: str = tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=True, **options
        )
        return text

    def sample(self, messages: list[Message], tools: Any = None, **variables: Any) -> str:
        """Like `render`, but empty if the template refuses."""
        try:
            return self.render(messages, tools, **variables)
        except Exception:
            return ""

    def adapted(self) -> "Renderer":
        """A renderer that gives content as a list of parts, where the template needs that."""
        user = {"role": "user", "content": "QUESTION"}
        renderer, other = self, replace(self, text_as_part=True)
        if "QUESTION" not in self.sample([user]) and "QUESTION" in other.sample([user]):
            renderer = other
        thought = [user, {"role": "assistant", "content": "REPLY", "reasoning_content": "THOUGHT"}]
        other = replace(renderer, thinking_as_part=True)
        shown = "" if "THOUGHT" in renderer.sample(thought) else other.sample(thought)
        is_raw = "'thinking'" in shown or '"thinking"' in shown
        return other if "THOUGHT" in shown and not is_raw else renderer

    def _in_parts(self, message: Message, images: bool) -> Message:
        if images and message["role"] == "user" and IMAGE_MARK.search(message["content"]):
            pieces = enumerate(IMAGE_MARK.split(message["content"]))
            both = [{"type": "image"} if n % 2 else {"type": "text", "text": t} for n, t in pieces]
            return message | {"content": [part for part in both if part.get("text") != ""]}
        parts = [{"type": "text", "text": message["content"]}]
        if self.thinking_as_part and (thought := message.get("reasoning_content")):
            return message | {"content": [{"type": "thinking", "thinking": thought}, *parts]}
        return message | {"content": parts} if self.text_as_part else message


class ChatTemplate:
    """A chat template, with a workaround for each capability that it lacks."""

    def __init__(
        self, renderer: Renderer, can: TemplateCapabilities, vocabulary: Vocabulary
    ) -> None:
        self._renderer, self.capabilities, self._vocabulary = renderer, can, vocabulary
        self._lists_tools = can.tools and can.call_format is not None
        # DeepSeek's older templates write its calls, and leave the tools to the system message.
        own_calls = isinstance(can.call_format, DeepSeek) and can.calls
        native = can.call_format if self._lists_tools or own_calls else None
        self.call_format = native or Prompted()
        writes = isinstance(native, DeepSeek | Kimi | Hermes | MlxLmFormat)
        self._writer = self.call_format if writes else Prompted()
        self._can_with_tools = can if native else replace(can, calls=False, results=False)

        self.markup = self.call_format.markup + (harmony.Harmony.markup if can.channels else "")
        if thinking := can.thinking:
            self.markup += "".join((thinking.opener, thinking.closer, *thinking.wrapping))
        chat, tool_loop = can.sample_chat, can.sample_tool_loop
        self.escape = Escaper(
            vocabulary, renderer.source + renderer.image + chat + tool_loop + self.markup + RESULT
        )
        # The last special token before a user's text, and before the place of each kind of reply.
        # Gemma 4 keeps a tool loop in one turn, where only the end of a result marks that place.
        samples = (chat.partition("FOLLOWUP")[0], chat, tool_loop)
        self._turn_openers = {token for text in samples for token in self._turn_tokens(text)[-1:]}
        # A template may close a turn with a token that the checkpoint does not stop at.
        closing = self._turn_tokens(chat.partition("REPLY")[2].partition("FOLLOWUP")[0])
        ends = set(vocabulary.eos_tokens)
        is_unlisted = (renderer.replacement or ends.isdisjoint(closing)) and not can.channels
        self.stop_tokens = set(closing[:1] if is_unlisted else ()) - ends

    def render(self, conversation: Conversation, thinks: bool | None) -> Prompt:
        """The prompt. `thinks` is the default for a request that does not say whether to think."""
        can, tools = self.capabilities, [tool for tool in conversation.tools if not tool.deferred]
        *earlier, last = map(self._split_thinking, conversation.turns)
        continues = last.role == "assistant" and conversation.continues is not False
        turns = join_replies([*map(with_name, earlier), last if continues else with_name(last)])
        begun = turns.pop() if continues and not turns[-1].calls else None
        turns = self.escape(turns) or [Turn("user")]
        typed, flat = self._lists_tools and can.typed_tools, not can.nested_tools
        declared = self.escape([declare(tool, typed=typed, flat=flat) for tool in tools])
        if declared and not self._lists_tools:
            place = next((i for i, turn in enumerate(turns) if turn.role != "system"), len(turns))
            example = self._writer.write([_EXAMPLE])
            turns.insert(place, Turn("system", describe_tools(declared, example)))
            declared = []
        can = self._can_with_tools if conversation.tools else can
        messages, preambles = to_messages(turns, can, self._writer)
        variables = self._variables(conversation, thinks)
        try:
            text = self._render_or_retry(messages, declared or None, variables)
        except Exception as error:
            message = f"The model's chat template refused the request: {str(error)[:500]}"
            raise RequestError(message, param=conversation.param, code="template_error") from None
        text = self._with_preambles(text, preambles)
        prompt = Prompt(text, self._thinking_after(text))
        if begun and (begun.text or begun.reasoning):
            prompt = self._continue(prompt, begun)
        return prompt._replace(text=replace_lone_surrogates(prompt.text))

    def boundaries(self, text: str, prompt: Sequence[int]) -> list[int]:
        """Where each turn starts, and where the next request will stop agreeing with this one.

        Templates end a prompt with thinking markers that they drop once the turn is in the past.
        """
        found = [index for index, token in enumerate(prompt) if token in self._turn_openers]
        if thinking := self.capabilities.thinking:
            markers = "|".join(map(re.escape, (thinking.opener, thinking.closer)))
            tail = re.search(rf"(?:(?:{markers})\s*)+$", text[-100:])
            if tail and not self.capabilities.channels:
                end, remaining = len(prompt), len(tail[0].encode())
                while end and remaining > 0:
                    end -= 1
                    remaining -= len(self._vocabulary.bytes_of(prompt[end]))
                found.append(end)
        return sorted({length for length in found if length >= _MIN_BOUNDARY})

    def _render_or_retry(self, messages: list[Message], tools: Any, variables: Message) -> str:
        try:
            return self._renderer.render(messages, tools, **variables)
        except Exception:
            return self._renderer.render(strict_messages(messages), tools, **variables)

    def _split_thinking(self, turn: Turn) -> Turn:
        """Move thinking out of a reply's text, where many clients send it back between its tags."""
        thinking = self.capabilities.thinking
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
                found = (
                    at for opener in self.call_format.openers if (at := before.rfind(opener)) >= 0
                )
                at = min(
                    (at for at in found if at > len(before) - _NAME_WITHIN), default=len(before)
                )
                if self.capabilities.channels:
                    said = harmony.PREAMBLE + said + harmony.NEXT
                pieces += [before[:at], said, before[at:]]
            pieces.append(following)
        return "".join(pieces)

    def _thinking_after(self, prompt: str) -> ThinkingTags | None:
        thinking = self.capabilities.thinking
        if thinking is None or self.capabilities.channels:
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
            gap = "" if self.capabilities.channels else "\n"
            text += "" if state == "open" else thinking.opener + gap
            text += self.escape(thought.lstrip("\n"))
            if in_thought:
                return Prompt(text, replace(thinking, state="open"), continued=True)
            text += gap + thinking.closer + 2 * gap
            text += harmony.ANSWER if self.capabilities.channels else "".join(thinking.wrapping[:1])
        elif state != "closed":
            text += self.capabilities.reply_prefix
        return Prompt(text + self.escape(said), None, continued=True)

    def _variables(self, conversation: Conversation, thinks: bool | None) -> dict[str, Any]:
        given, efforts = conversation.variables, self.capabilities.efforts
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
        if thinks is False and self.capabilities.channels:  # gpt-oss always thinks.
            variables["reasoning_effort"] = "low"
        if thinks is False and "thinking_budget" in self._renderer.source:  # Seed's switch
            variables["thinking_budget"] = 0
        if (keeps := conversation.keeps_thinking) is not None:
            variables |= dict.fromkeys(_KEEP_THINKING, keeps)
            variables |= dict.fromkeys(_DROP_THINKING, not keeps)
        return {**variables, **self.escape(dict(given))}

    def _turn_tokens(self, text: str) -> list[int]:
        """The special tokens in a sample, except those of thinking and calls."""
        added = self._vocabulary.added
        special = {added[name] for name in self.escape.special_tokens if name not in self.markup}
        if self.capabilities.channels:
            special.add(added.get(harmony.START, -1))
        return [token for token in self._vocabulary.encode(text) if token in special]


def load_template(
    vocabulary: Vocabulary, file: Path | None, image: str = ""
) -> ChatTemplate | None:
    """Probe a file's template, or else the checkpoint's. None if the checkpoint has none."""
    tokenizer = vocabulary.tokenizer
    if not (file or tokenizer.has_chat_template):
        return None
    renderer = Renderer(tokenizer, read_template(file) if file else None, image=image).adapted()
    capabilities = probe(renderer.sample, renderer.source, tokenizer, replaced=bool(file))
    return ChatTemplate(renderer, capabilities, vocabulary)


def read_template(path: Path) -> str:
    """The text of the `chat_template` setting's file. Raises UsageError unless it is a template."""
    # Not at the top: transformers prints a notice unless mlx-lm was imported first.
    from transformers.utils.chat_template_utils import render_jinja_template

    source = paths.read_user_text(path)
    if "messages" not in source or not ("{%" in source or "{{" in source):
        raise UsageError(f"chat_template: {path} is not a Jinja template that reads `messages`.")
    if source.lstrip().startswith(('{"', "{\n", "{ ", '"')):
        raise UsageError(f"chat_template: {path} is JSON. Save the template's own text instead.")
    try:
        render_jinja_template([], chat_template=source)
    except TemplateSyntaxError as error:
        raise UsageError(
            f"chat_template: {path}, line {error.lineno}, is not valid Jinja: {error.message}"
        ) from None
    return source

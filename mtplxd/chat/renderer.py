"""Runs a chat template: the checkpoint's, or a file's in its place."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from mtplxd import paths
from mtplxd.chat.history import Message
from mtplxd.errors import UsageError


def read_template(path: Path) -> str:
    """The `chat_template` setting's file. Raises UsageError unless it is a template."""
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


class Renderer:
    def __init__(self, tokenizer: Any, replacement: str | None) -> None:
        # mlx-lm's wrapper turns thinking on whatever the template's own default, so it is used
        # only for the models whose template it holds as Python code.
        in_python = tokenizer._chat_template and replacement is None
        self._tokenizer = tokenizer if in_python else tokenizer._tokenizer
        self._options = {} if replacement is None else {"chat_template": replacement}
        self.source = replacement or str(tokenizer.chat_template)

        # Some vision models' templates read content only as parts, and skip a plain string.
        self._text_as_part = self._thinking_as_part = False
        user = {"role": "user", "content": "QUESTION"}
        if "QUESTION" not in self.sample([user]):
            self._text_as_part = True
            self._text_as_part = "QUESTION" in self.sample([user])
        # Ministral's reads thinking only as a part.
        thought = [user, {"role": "assistant", "content": "REPLY", "reasoning_content": "THOUGHT"}]
        if "THOUGHT" not in self.sample(thought):
            self._thinking_as_part = True
            sample = self.sample(thought)
            self._thinking_as_part = "THOUGHT" in sample and "'thinking'" not in sample
            self._thinking_as_part &= '"thinking"' not in sample

    def render(
        self, messages: list[Message], tools: list[Message] | None, variables: dict[str, Any]
    ) -> str:
        """A template is a program, and may raise anything."""
        text: str = self._tokenizer.apply_chat_template(
            list(map(self._in_parts, messages)),
            tools=tools,
            tokenize=False,
            add_generation_prompt=True,
            **self._options,
            **variables,
        )
        return text

    def sample(
        self, messages: list[Message], tools: list[Message] | None = None, **variables: Any
    ) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, tools, variables)
        except Exception:
            return ""

    def _in_parts(self, message: Message) -> Message:
        parts = [{"type": "text", "text": message["content"]}]
        if self._thinking_as_part and (thought := message.get("reasoning_content")):
            return message | {"content": [{"type": "thinking", "thinking": thought}, *parts]}
        return message | {"content": parts} if self._text_as_part else message

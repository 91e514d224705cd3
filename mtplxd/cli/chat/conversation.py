"""The conversation of `mtplxd chat`, and the commands that it takes."""

import difflib
import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from mtplxd.cli.flags import CHAT_HELP
from mtplxd.cli.printing import ReplyPrinter
from mtplxd.client import APIError, Messages, MTPLXClient
from mtplxd.errors import MtplxError, UsageError
from mtplxd.host.terminal import note
from mtplxd.paths import decode_user_text, state_dir

if TYPE_CHECKING:
    from mtplxd.cli.chat.reply import LiveReply

_COMMANDS = ("/new", "/clear", "/help", "/model", "/models", "/exit", "/quit", "/bye")
_FIELDS = ("max_tokens", "temperature", "seed", "draft_block_size")


def run(args: Namespace) -> None:
    client, interactive = MTPLXClient(args.socket, url=args.url), sys.stdin.isatty()
    on_screen = sys.stdout.isatty() and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    conversation = _Conversation(client, args, is_live=interactive and on_screen and not args.plain)
    if args.model:
        conversation.choose(args.model)
    else:
        conversation.model = _wait_for_model(client)
    if interactive:
        note(f"Talking to {conversation.model}. {CHAT_HELP[0]} /help says more.")
    for message in _typed(keeps_history=not args.no_history) if interactive else _piped():
        if message.strip() in ("/exit", "/quit", "/bye"):
            break
        if interactive and (meant := _misspelt_command(message.strip())):
            note(f"There is no command {message.strip()}. Did you mean {meant}?")
            continue
        try:
            _handle(message, conversation)
        except (MtplxError, KeyboardInterrupt) as error:
            # The conversation outlasts a refusal, and a restart of the daemon.
            if not interactive:
                raise
            note(str(error) or "Stopped.")


def _misspelt_command(text: str) -> str | None:
    """The command that this text nearly is. Only a near miss counts, as it may be a path."""
    if text in _COMMANDS or not re.fullmatch(r"/\w{1,8}", text):
        return None
    return next(iter(difflib.get_close_matches(text.lower(), _COMMANDS, n=1, cutoff=0.8)), None)


def _handle(message: str, conversation: "_Conversation") -> None:
    match message.split(maxsplit=1):
        case []:
            pass
        case ["/new" | "/clear"]:
            conversation.messages.clear()
        case ["/help" | "/?"]:
            note(*CHAT_HELP)
        case ["/model" | "/models"]:
            conversation.list_models()
        case ["/model", name] if "\n" not in name.strip():
            conversation.choose(name.strip())
            note(f"Talking to {conversation.model}.")
        case _:
            conversation.say(message)


class _Conversation:
    """The messages so far, and the model that answers them."""

    def __init__(self, client: MTPLXClient, args: Namespace, *, is_live: bool) -> None:
        self.messages: Messages = []
        self.model = ""  # that the user believes to be answering
        self._client = client
        self._system = [{"role": "system", "content": args.system}] if args.system else []
        self._fields = {field: getattr(args, field) for field in _FIELDS}
        self._is_live = is_live

    def list_models(self) -> None:
        states = {
            each.id: f"default, {each.status}" if each.default else each.status
            for each in self._client.stats().models
        }
        for number, name in enumerate(self._names(), 1):
            state = states.get(name, "unloaded")
            note(f"{'*' if name == self.model else ' '} {number}  {name} ({state})")

    def _names(self) -> list[str]:
        cards = {each["id"]: each["capabilities"] for each in self._client.models()["data"]}
        names = dict.fromkeys([*(each.id for each in self._client.stats().models), *cards])
        return [name for name in names if "chat" in cards.get(name, ["chat"])]

    def choose(self, name: str) -> None:
        """Switch models. An unknown name is refused here, as the daemon might use its default."""
        names = self._names()
        numbered = {str(number): each for number, each in enumerate(names, 1)}
        name = next((each for each in names if each.lower() == name.lower()), name)
        if name not in names and name not in numbered:
            raise UsageError(
                f"The daemon has no model {name!r}. Choose one of {', '.join(names)}, "
                "or get it with `mtplxd models pull`. The setting `models` says which are served."
            )
        self.model = self._fields["model"] = name if name in names else numbered[name]

    def say(self, text: str) -> None:
        """Get an answer, forgetting the oldest messages if that makes the question fit."""
        for start in range(0, len(self.messages) + 1, 2):
            try:
                self._ask([*self.messages[start:], {"role": "user", "content": text}])
            except APIError as error:
                if error.code != "context_length_exceeded" or start == len(self.messages):
                    raise
            else:
                if start:
                    note("The context is full, so the oldest messages were forgotten.")
                return

    def _ask(self, messages: Messages) -> None:
        chunks = self._client.stream_chat_completion([*self._system, *messages], **self._fields)
        display, answer, finish_reason = self._display(), "", None
        try:
            with closing(chunks), display.shown():
                for chunk in chunks:
                    if not isinstance(display, ReplyPrinter):
                        display.request_id = chunk["id"]
                    if chunk["model"] != self.model:
                        note(f"The model has changed from {self.model} to {chunk['model']}.")
                        self.model = chunk["model"]
                    for choice in chunk["choices"]:
                        delta, finish_reason = choice["delta"], choice["finish_reason"]
                        answer += delta.get("content") or ""
                        display.reasoning(delta.get("reasoning_content") or "")
                        display.content(delta.get("content") or "")
        finally:
            if answer:  # What was shown stays in the conversation, even if it was stopped.
                self.messages = [*messages, {"role": "assistant", "content": answer}]
        note(_summary(chunk["usage"], chunk["timings"], finish_reason))

    def _display(self) -> "ReplyPrinter | LiveReply":
        if not self._is_live:
            return ReplyPrinter()
        from mtplxd.cli.chat.reply import LiveReply

        return LiveReply(self._client, self._fields.get("model"))


def _summary(usage: Mapping[str, Any], timings: Mapping[str, Any], finish: str | None) -> str:
    parts = [
        f"{usage['completion_tokens']} tokens",
        f"{timings['decode_tokens_per_second']:.1f} t/s",
    ]
    if drafted := usage["accepted_draft_tokens"] + usage["rejected_draft_tokens"]:
        parts.append(f"{usage['accepted_draft_tokens'] / drafted:.0%} of drafts accepted")
    if finish == "length":
        parts.append("cut off at the token limit")
    return f"[{', '.join(parts)}]"


def _wait_for_model(client: MTPLXClient) -> str:
    if (stats := client.stats()).model is None:
        note("Waiting for the daemon to load its model.")
    while stats.model is None:
        time.sleep(0.25)
        stats = client.stats()
    return stats.model.id


def _piped() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield decode_user_text(line, "Standard input").rstrip("\n")


def _typed(*, keeps_history: bool) -> Iterator[str]:
    from mtplxd.cli.chat.editor import typed_messages

    return typed_messages(state_dir() / "chat_history" if keeps_history else None)

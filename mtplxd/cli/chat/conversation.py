"""The conversation of `mtplxd chat`, and the commands that it takes."""

import difflib
import os
import re
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from mtplxd.cli.daemon.status import HEALTHY
from mtplxd.cli.flags import CHAT_HELP
from mtplxd.cli.printing import ReplyPrinter
from mtplxd.client import APIError, Messages, MTPLXClient, NotRunningError
from mtplxd.errors import MtplxError, UsageError
from mtplxd.host.terminal import note
from mtplxd.paths import decode_user_text, read_standard_input, state_dir
from mtplxd.schema.images import image_part
from mtplxd.schema.replies import ChatChunk

if TYPE_CHECKING:
    from mtplxd.cli.chat.reply import LiveReply

_LEAVE = ("/exit", "/quit", "/bye")
_COMMANDS = ("/new", "/clear", "/help", "/image", "/model", "/think", "/think off", *_LEAVE)
_FIELDS = ("max_tokens", "temperature", "seed", "draft_block_size", "thinking", "thinking_budget")
_REPLY_TOKENS = 1024  # of room, below which a context counts as full
_RESTART_SECONDS = 30.0  # for a daemon to listen again. Its model may then take any time to load.


def run(args: Namespace) -> None:
    client, interactive = MTPLXClient(args.socket, url=args.url), sys.stdin.isatty()
    on_screen = sys.stdout.isatty() and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    conversation = _Conversation(client, args, is_live=interactive and on_screen and not args.plain)
    model = client.stats().model
    conversation.model = model.id if model else _wait_for_daemon(client)
    if args.model:
        conversation.choose(args.model)
    if args.message is not None:
        conversation.say(_whole_message(args.message))
        return
    if interactive:
        note(f"Talking to {conversation.model}. {CHAT_HELP[0]} /help says more.")
    for message in _typed(keeps_history=not args.no_history) if interactive else _piped():
        if message.strip() in _LEAVE:
            break
        try:
            _handle(message, conversation)
        except (MtplxError, KeyboardInterrupt) as error:
            # The conversation outlasts a refusal, and a restart of the daemon.
            if not interactive:
                raise
            note(str(error) or "Stopped.")


def _whole_message(given: str) -> str:
    piped = read_standard_input() if given == "-" or not sys.stdin.isatty() else ""
    if not (parts := [text for text in ("" if given == "-" else given, piped) if text.strip()]):
        raise UsageError("The message is empty. Give one, or none to begin a conversation.")
    return "\n\n".join(parts)


def _no_command(text: str) -> UsageError:
    near = difflib.get_close_matches(text.lower(), _COMMANDS, n=1, cutoff=0.7)
    advice = f"Did you mean {near[0]}?" if near else "/help lists them."
    return UsageError(f"There is no command {text}. {advice} To send it, put a space before it.")


def _handle(message: str, conversation: "_Conversation") -> None:
    match message.split(maxsplit=1):
        case []:
            pass
        case ["/new" | "/clear"]:
            conversation.messages.clear()
            conversation.images.clear()
        case ["/help" | "/?"]:
            note(*CHAT_HELP)
        case ["/image"]:
            raise UsageError("Name a file: /image FILE.")
        case ["/image", name]:
            conversation.images.append(image_part(_typed_path(name.strip())))
            note("The image goes with your next message.")
        case ["/model" | "/models"]:
            conversation.list_models()
        case ["/model", name] if "\n" not in name.strip():
            conversation.choose(name.strip())
            note(f"Talking to {conversation.model}.")
        case ["/think", *word] if (switch := "".join(word).strip() or "on") in ("on", "off"):
            conversation.fields["thinking"] = switch == "on"
            note(f"Thinking is {switch}, for a model that can switch it.")
        case _ if re.match(r"/[\w?-]+(\s|$)", message):  # and not a path or a comment
            raise _no_command(message.partition("\n")[0][:40].strip())
        case _:
            conversation.say(message)


def _typed_path(text: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    with suppress(ValueError):
        if not os.path.exists(text) and len(words := shlex.split(text)) == 1:  # noqa: PTH110
            return words[0]
    return text


class _Conversation:
    """The messages so far, and the model that answers them."""

    def __init__(self, client: MTPLXClient, args: Namespace, *, is_live: bool) -> None:
        self.messages: Messages = []
        self.images = list(map(image_part, args.image))  # for the next message
        self.model = ""  # that the user believes to be answering
        self.fields = {field: getattr(args, field) for field in _FIELDS}
        self._client = client
        self._system = [{"role": "system", "content": args.system}] if args.system else []
        self._is_live, self._lacks_room = is_live, False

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
        found = [
            each
            for number, each in enumerate(names, 1)
            if name.lower() in (str(number), each.lower(), each.rpartition("/")[2].lower())
        ]
        if name not in names and len(found) != 1:
            raise UsageError(
                f"The daemon has no model {name!r}. Choose one of {', '.join(found or names)}, "
                "or get it with `mtplxd models pull`. The setting `models` says which are served."
            )
        self.model = self.fields["model"] = name if name in names else found[0]

    def say(self, text: str) -> None:
        """Get an answer, forgetting the older half of the turns until the question fits.

        Forgetting only one would leave the reply no room, and miss the prefix cache at each turn.
        """
        images, self.images = self.images, []  # One that is refused must not be sent for ever.
        content = [*images, {"type": "text", "text": text}] if images else text
        earlier = self.messages
        kept = _later_half(earlier) if self._lacks_room and len(earlier) > 2 else earlier
        while True:
            try:
                self._ask_through_restart([*kept, {"role": "user", "content": content}])
                break
            except APIError as error:
                if error.code != "context_length_exceeded" or not kept:
                    raise
                kept = _later_half(kept)
        if kept is not earlier:
            note("The context is full, so the oldest messages were forgotten.")

    def _ask_through_restart(self, messages: Messages) -> None:
        before = self.messages
        try:
            self._ask(messages)
        except (NotRunningError, APIError) as error:
            is_away = isinstance(error, NotRunningError) or error.code == "unavailable"
            if not is_away or self.messages is not before:  # A part of the answer was shown.
                raise
            _wait_for_daemon(self._client)
            self._ask(messages)

    def _ask(self, messages: Messages) -> None:
        chunks = self._client.stream_chat_completion([*self._system, *messages], **self.fields)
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
        context, used = 0, chunk["usage"]["total_tokens"]
        with suppress(MtplxError):  # The reply is whole, whatever has become of the daemon.
            context = getattr(self._client.stats(self.model).model, "context_length", 0)
        self._lacks_room = 0 <= context - used < min(context // 5, _REPLY_TOKENS)
        note(_summary(chunk, finish_reason, context))

    def _display(self) -> "ReplyPrinter | LiveReply":
        if not self._is_live:
            return ReplyPrinter()
        from mtplxd.cli.chat.reply import LiveReply

        return LiveReply(self._client, self.fields.get("model"))


def _later_half(messages: Messages) -> Messages:
    return messages[len(messages) - len(messages) // 4 * 2 :]


def _summary(last: ChatChunk, finish: str | None, context: int) -> str:
    usage, timings = last["usage"], last["timings"]
    parts = [
        f"{usage['completion_tokens']} tokens",
        f"{timings['decode_tokens_per_second']:.1f} t/s",
    ]
    if drafted := usage["accepted_draft_tokens"] + usage["rejected_draft_tokens"]:
        parts.append(f"{usage['accepted_draft_tokens'] / drafted:.0%} of drafts accepted")
    if context:
        parts.append(f"context {usage['total_tokens'] / context:.0%} of {context:,}")
    if finish == "length":
        parts.append("cut off at the token limit")
    return f"[{', '.join(parts)}]"


def _wait_for_daemon(client: MTPLXClient) -> str:
    """Its default model, once that has loaded. Empty if the daemon stays away."""
    deadline, has_said = time.monotonic() + _RESTART_SECONDS, False
    while time.monotonic() < deadline:
        with suppress(NotRunningError):
            health = client.health()
            if health.model and health.status in HEALTHY:
                return health.model
            if health.status == "loading":
                deadline = time.monotonic() + _RESTART_SECONDS
        if not has_said:
            note("Waiting for the daemon to start and load its model. Ctrl-C stops waiting.")
            has_said = True
        time.sleep(0.25)
    return ""


def _piped() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield decode_user_text(line, "Standard input").rstrip("\n")


def _typed(*, keeps_history: bool) -> Iterator[str]:
    from mtplxd.cli.chat.editor import typed_messages

    return typed_messages(state_dir() / "chat_history" if keeps_history else None)

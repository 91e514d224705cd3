"""`mtplxd chat`: a conversation with the running daemon."""

import argparse
import difflib
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from mtplxd.cli.connection import add_connection_flags, client_from
from mtplxd.cli.printing import ReplyPrinter, note
from mtplxd.errors import MtplxError, UsageError

if TYPE_CHECKING:
    from mtplxd.cli.terminal.reply import LiveReply
    from mtplxd.client import MTPLXClient
    from mtplxd.schema.replies import ChatChunk

_HINT = "/new forgets the conversation, Ctrl-C stops a reply, /exit or Ctrl-D leaves."
_HELP = (
    _HINT,
    "Alt-Enter, or \\ and Enter, starts a new line. A paste is one message.",
    "Up and Ctrl-R bring back earlier messages.",
    "/model lists the daemon's models, and /model NAME or /model NUMBER chooses one.",
)
_COMMANDS = ("/new", "/clear", "/help", "/model", "/models", "/exit", "/quit", "/bye")
_FIELDS = ("max_tokens", "temperature", "seed", "draft_block_size")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", help="One of the daemon's models. Default: its default.")
    add("--system", metavar="TEXT", help="A system message to begin with.")
    add("--max-tokens", type=int, metavar="N", help="The longest reply.")
    add("--temperature", type=float, metavar="T", help="Default: the daemon's.")
    add("--seed", type=int, metavar="N", help="One seed gives one text, at every depth.")
    add("--draft-block-size", "--depth", type=int, metavar="N", help="Default: the daemon's.")
    add("--plain", action="store_true", help="Show replies as written, not as Markdown.")
    add("--no-history", action="store_true", help="Neither read nor write the history file.")
    add_connection_flags(parser)
    parser.epilog = " ".join(_HELP)


def run(args: argparse.Namespace) -> int:
    client, interactive = client_from(args), sys.stdin.isatty()
    on_screen = sys.stdout.isatty() and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    conversation = _Conversation(
        client,
        args.system,
        {field: getattr(args, field) for field in _FIELDS},
        is_live=interactive and on_screen and not args.plain,
    )
    if args.model:
        conversation.choose(args.model)
    else:
        conversation.model = _wait_for_model(client)
    if interactive:
        note(f"Talking to {conversation.model}. {_HINT} /help says more.")
    for message in _typed(keeps_history=not args.no_history) if interactive else _piped():
        if message.strip() in ("/exit", "/quit", "/bye"):
            break
        if interactive and (meant := _misspelt_command(message.strip())):
            note(f"There is no command {message.strip()}. Did you mean {meant}?")
            continue
        try:
            _obey(message, conversation)
        except (MtplxError, KeyboardInterrupt) as error:
            # The conversation outlasts a refusal, and a restart of the daemon.
            if not interactive:
                raise
            note(str(error) or "Stopped.")
    return 0


def _misspelt_command(text: str) -> str | None:
    """Only a near miss, since a message may well be a path."""
    if text in _COMMANDS or not re.fullmatch(r"/\w{1,8}", text):
        return None
    return next(iter(difflib.get_close_matches(text.lower(), _COMMANDS, n=1, cutoff=0.8)), None)


def _obey(message: str, conversation: "_Conversation") -> None:
    match message.split(maxsplit=1):
        case []:
            pass
        case ["/new" | "/clear"]:
            conversation.turns.clear()
        case ["/help" | "/?"]:
            for line in _HELP:
                note(line)
        case ["/model" | "/models"]:
            conversation.list_models()
        case ["/model", name] if "\n" not in name.strip():
            conversation.choose(name.strip())
            note(f"Talking to {conversation.model}.")
        case _:
            conversation.say(message)


class _Conversation:
    def __init__(
        self, client: "MTPLXClient", system: str | None, fields: dict[str, Any], *, is_live: bool
    ) -> None:
        self.turns: list[dict[str, Any]] = []
        self.model = ""  # that the user believes to be answering
        self._client = client
        self._system = [{"role": "system", "content": system}] if system else []
        self._fields = fields
        self._is_live = is_live
        self._answer = ""  # so far

    def list_models(self) -> None:
        for number, each in enumerate(self._client.stats().models, 1):
            state = f"default, {each.status}" if each.default else each.status
            note(f"{'*' if each.id == self.model else ' '} {number}  {each.id} ({state})")

    def choose(self, name: str) -> None:
        """The daemon would give any other name its default, so a slip is caught here."""
        names = [each.id for each in self._client.stats().models]
        numbered = {str(number): each for number, each in enumerate(names, 1)}
        if name not in names and name not in numbered:
            raise UsageError(
                f"The daemon has no model {name!r}. Choose one of {', '.join(names)}, "
                "or add it to the setting `models` and restart the daemon."
            )
        self.model = self._fields["model"] = name if name in names else numbered[name]

    def say(self, text: str) -> None:
        """Get an answer, forgetting the oldest turns if that makes the question fit."""
        from mtplxd.client import APIError

        for start in range(0, len(self.turns) + 1, 2):
            try:
                self._ask([*self.turns[start:], {"role": "user", "content": text}])
            except APIError as error:
                if error.code != "context_length_exceeded" or start == len(self.turns):
                    raise
            else:
                if start:
                    note("The context is full, so the oldest turns were forgotten.")
                return

    def _ask(self, turns: list[dict[str, Any]]) -> None:
        chunks = self._client.stream_chat_completion([*self._system, *turns], **self._fields)
        self._answer = ""
        try:
            with closing(chunks):
                summary = self._show_live(chunks) if self._is_live else self._print(chunks)
        finally:
            if self._answer:  # What was shown stays in the conversation, even if it was stopped.
                self.turns = [*turns, {"role": "assistant", "content": self._answer}]
        note(summary)

    def _print(self, chunks: Iterator["ChatChunk"]) -> str:
        printer = ReplyPrinter()
        try:
            return self._read(chunks, printer)
        finally:
            printer.end_reasoning()
            if self._answer:
                print(flush=True)

    def _show_live(self, chunks: Iterator["ChatChunk"]) -> str:
        from mtplxd.cli.terminal.progress import Progress
        from mtplxd.cli.terminal.reply import LiveReply

        progress = Progress(self._client, self._fields.get("model"))
        reply = LiveReply(progress)
        with reply.shown():
            return self._read(progress.following(chunks), reply)

    def _read(self, chunks: Iterator["ChatChunk"], shown: "ReplyPrinter | LiveReply") -> str:
        finish_reason = None
        for chunk in chunks:
            if chunk["model"] != self.model:
                note(f"The model has changed from {self.model} to {chunk['model']}.")
                self.model = chunk["model"]
            for choice in chunk["choices"]:
                delta, finish_reason = choice["delta"], choice["finish_reason"]
                self._answer += delta.get("content") or ""
                shown.reasoning(delta.get("reasoning_content") or "")
                shown.content(delta.get("content") or "")
        return _summary(chunk["usage"], chunk["timings"], finish_reason)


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


def _wait_for_model(client: "MTPLXClient") -> str:
    if (stats := client.stats()).model is None:
        note("Waiting for the daemon to load its model.")
    while stats.model is None:
        time.sleep(0.25)
        stats = client.stats()
    return stats.model.id


def _piped() -> Iterator[str]:
    from mtplxd.paths import decode_user_text

    for line in sys.stdin.buffer:
        yield decode_user_text(line, "Standard input").rstrip("\n")


def _typed(*, keeps_history: bool) -> Iterator[str]:
    from mtplxd.cli.terminal.editor import typed_messages
    from mtplxd.paths import state_dir

    return typed_messages(state_dir() / "chat_history" if keeps_history else None)

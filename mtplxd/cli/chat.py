"""`mtplxd chat`: a conversation with the running daemon, one line a turn."""

import argparse
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from mtplxd.cli.connection import add_connection_flags, client_from
from mtplxd.cli.printing import ReplyPrinter, note
from mtplxd.errors import MtplxError

if TYPE_CHECKING:
    from mtplxd.client import MTPLXClient

_HINT = "/new forgets the conversation, Ctrl-C stops a reply, /exit or Ctrl-D leaves."
_FIELDS = ("max_tokens", "temperature", "seed", "draft_block_size")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="A system message to begin with.")
    add("--max-tokens", type=int, metavar="N", help="The longest reply.")
    add("--temperature", type=float, metavar="T", help="Default: the daemon's.")
    add("--seed", type=int, metavar="N", help="One seed gives one text, at every depth.")
    add("--draft-block-size", "--depth", type=int, metavar="N", help="Default: the daemon's.")
    add_connection_flags(parser)
    parser.epilog = _HINT


def run(args: argparse.Namespace) -> int:
    client, interactive = client_from(args), sys.stdin.isatty()
    model = _wait_for_model(client)
    if interactive:
        note(f"Talking to {model}. {_HINT}")
    conversation = _Conversation(client, args.system, {f: getattr(args, f) for f in _FIELDS})
    for line in _lines(interactive):
        if line.strip() in ("/exit", "/quit"):
            break
        if line.strip() == "/new":
            conversation.turns.clear()
        elif line.strip() == "/help":
            note(_HINT)
        elif line.strip():
            try:
                conversation.say(line)
            except (MtplxError, KeyboardInterrupt) as error:
                # The conversation outlasts a refusal, and a restart of the daemon.
                if not interactive:
                    raise
                note(str(error) or "Stopped.")
    return 0


class _Conversation:
    def __init__(self, client: "MTPLXClient", system: str | None, fields: dict[str, Any]) -> None:
        self._client = client
        self._system = [{"role": "system", "content": system}] if system else []
        self._fields = fields
        self.turns: list[dict[str, Any]] = []

    def say(self, text: str) -> None:
        """Get an answer, forgetting the oldest turns if that makes the question fit."""
        from mtplxd.client import APIError

        for start in range(0, len(self.turns) + 1, 2):
            try:
                self._answer([*self.turns[start:], {"role": "user", "content": text}])
            except APIError as error:
                if error.code != "context_length_exceeded" or start == len(self.turns):
                    raise
            else:
                if start:
                    note("The context is full, so the oldest turns were forgotten.")
                return

    def _answer(self, turns: list[dict[str, Any]]) -> None:
        answer, finish_reason, printer = "", None, ReplyPrinter()
        chunks = self._client.stream_chat_completion([*self._system, *turns], **self._fields)
        try:
            with closing(chunks):
                for chunk in chunks:
                    for choice in chunk["choices"]:
                        delta, finish_reason = choice["delta"], choice["finish_reason"]
                        answer += delta.get("content") or ""
                        printer.reasoning(delta.get("reasoning_content") or "")
                        printer.content(delta.get("content") or "")
        finally:
            printer.end_reasoning()
            if answer:  # What was shown stays in the conversation, even if it was stopped.
                print(flush=True)
                self.turns = [*turns, {"role": "assistant", "content": answer}]
        note(_summary(chunk["usage"], chunk["timings"], finish_reason))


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


def _lines(interactive: bool) -> Iterator[str]:
    from mtplxd.paths import decode_user_text

    if not interactive:
        for line in sys.stdin.buffer:
            yield decode_user_text(line, "Standard input").rstrip("\n")
        return
    with suppress(ImportError):
        import readline  # noqa: F401  # gives input() line editing and history
    while True:
        try:
            yield input("> ")
        except EOFError:
            print()
            return

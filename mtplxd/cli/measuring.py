"""What `tune` and `bench` share: their flags, and keeping an eye on a daemon that competes."""

import argparse
import json
import re
from collections.abc import Callable, Sequence

from pydantic import BaseModel

from mtplxd.cli.options import add_json_flag, add_settings_flags
from mtplxd.errors import MtplxError, UsageError
from mtplxd.settings import Settings
from mtplxd.tuning.display import note

_SETTINGS = (
    *("model", "head", "quantize", "kv_bits", "draft_lm_head", "trust_remote_code"),
    *("draft_top_p", "temperature", "top_p", "top_k", "min_p", "thinking", "socket"),
)


def add_measuring_flags(
    parser: argparse.ArgumentParser,
    *,
    max_tokens: int,
    least_repeats: int = 1,
    more_settings: Sequence[str] = (),
) -> None:
    parser.add_argument(
        "--repeats",
        type=number(least_repeats, 100),
        default=3,
        metavar="N",
        help="Timed passes over the prompts (default: %(default)s).",
    )
    parser.add_argument(
        "--max-tokens",
        type=number(16, 100_000),
        default=max_tokens,
        metavar="N",
        help="The length of each reply (default: %(default)s).",
    )
    add_json_flag(parser)
    add_settings_flags(parser, only=(*_SETTINGS, *more_settings))


def number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def numbers(least: int, most: int) -> Callable[[str], list[int]]:
    """Parses "1,2,3" or "1 2 3" to a sorted list."""

    def parse(text: str) -> list[int]:
        return sorted(set(map(number(least, most), text.replace(",", " ").split() or [text])))

    return parse


def within_maximum(depths: Sequence[int], maximum: int) -> list[int]:
    """The drafting depths that the head supports."""
    kept = [depth for depth in depths if 0 < depth <= maximum]
    if not kept:
        raise UsageError(f"--depths needs a depth from 1 to {maximum}, this head's maximum.")
    if skipped := [str(depth) for depth in depths if depth > maximum]:
        note(f"Skipping depth {', '.join(skipped)}: this head's maximum is {maximum}.")
    return kept


class DaemonWatch:
    """Tells whether a daemon has been using the machine since this was made."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.model: str | None = None  # the one that it serves
        self.busy_at_start, self._work = self._look()
        self.running = self.busy_at_start or self._work is not None

    def competed(self) -> bool:
        busy, work = self._look()
        return self.busy_at_start or busy or work != self._work

    def _look(self) -> tuple[bool, tuple[int, int] | None]:
        from mtplxd.client import MTPLXClient, NotRunningError
        from mtplxd.paths import socket_path

        path = socket_path(self._settings)
        try:
            with MTPLXClient(socket=path, timeout=5) as client:
                stats = client.stats()
        except NotRunningError:
            return False, None
        except MtplxError:
            return True, None  # it is there, and cannot say that it is idle
        self.model = stats.model.id if stats.model else None
        busy = any(
            model.status == "loading" or model.active_requests + model.queued_requests
            for model in stats.models
        )
        totals = [model.totals for model in stats.models]
        return busy, (sum(t.prompt_tokens for t in totals), sum(t.rounds for t in totals))


def print_json(results: Sequence[BaseModel], **about: object) -> None:
    print(json.dumps({**about, "results": [each.model_dump() for each in results]}, indent=2))

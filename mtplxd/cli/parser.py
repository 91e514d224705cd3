"""argparse, with forgiving flag spellings and errors of one line."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from mtplxd.errors import printable

# The metavar of a flag that works alone (`--thinking`) or with a value (`--thinking off`).
SWITCH = "on|off"
_SWITCH_WORDS = ("on", "off", "true", "false", "yes", "no", "1", "0", "auto")


class Parser(argparse.ArgumentParser):
    """An argument parser that takes `_` for `-`, and suggests the flag that was meant."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation in a script would break when a new flag shares its prefix.
        super().__init__(**{"allow_abbrev": False, **options})

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        for index, word in enumerate(words):
            if word == "--":
                break
            if word.startswith("--") and " " not in word.partition("=")[0]:
                words[index] = self._respell(word, "".join(words[index + 1 : index + 2]))
        parsed, unknown = super().parse_known_args(words, namespace)
        if unknown:
            self.error(self._describe_unknown(unknown))
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        sentence = message if message.endswith((".", "?")) else f"{message}."
        self.exit(2, f"{self.prog}: {printable(sentence)} See `{self.prog} --help`.\n")

    def _respell(self, word: str, following: str) -> str:
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        action = self._option_string_actions.get(flag)
        is_switch = action is not None and action.metavar == SWITCH
        if is_switch and not equals and following.lower() not in _SWITCH_WORDS:
            return f"{flag}=on"  # Else it would take the prompt after it for its value.
        return flag + equals + value

    def _describe_unknown(self, words: list[str]) -> str:
        # Values are not repeated: one of them may be an API key after a misspelt flag.
        flags = [word.partition("=")[0] for word in words if word.startswith("-")]
        if not flags:
            return f"Unexpected argument {words[0]!r}. {self._advice_on_arguments()}"
        advice = suggestion(flags[0], self._option_string_actions, cutoff=0.7)
        return f"There is no flag {flags[0]}.{advice}"

    def _advice_on_arguments(self) -> str:
        if self._get_positional_actions():
            return "Put text that has spaces in quotes."
        if "--model" in self._option_string_actions:
            return "Name a model with --model, and put text that has spaces in quotes."
        return "This command takes only flags."


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    import difflib  # Only a mistake waits for this import.

    nearest = difflib.get_close_matches(word, known, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""

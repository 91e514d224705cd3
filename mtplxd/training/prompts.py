"""Varied conversations for a model to complete, drawn from the grammar in prompts.toml."""

import random
import re
import tomllib
import zlib
from importlib import resources

GAP = "…"
_TURNS = 5
_RULE = re.compile(r"\$(_|[a-z][a-z_]*)|\$\{([a-z_]+)\}")


class Prompts:
    def __init__(self, rng: random.Random) -> None:
        grammar = resources.files("mtplxd.training").joinpath("prompts.toml").read_text("utf-8")
        self._rules = {
            name: [choice.strip() for choice in choices.split("|")]
            for name, choices in tomllib.loads(grammar).items()
        }
        self._rng = rng

    def conversation(self, held_out: bool) -> list[dict[str, str]]:
        """Chat messages in which each GAP, and so every reply, is left to the model."""
        first = self._expand("first")
        # The text decides the side, so no conversation opens the same way on both.
        while (zlib.crc32(first.encode()) % 16 == 0) != held_out:
            first = self._expand("first")
        messages = []
        if self._rng.random() < 0.15:
            messages.append({"role": "system", "content": self._expand("system")})
        for prompt in [first, *(self._expand("later") for _ in range(_TURNS - 1))]:
            messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": GAP}]
        return messages

    def _expand(self, rule: str) -> str:
        if rule == "_":
            return " "
        if rule == "integer":
            return str(self._rng.randint(2, self._rng.choice((12, 99, 500))))
        choice = self._rng.choice(self._rules[rule])
        return _RULE.sub(lambda found: self._expand(found[1] or found[2]), choice)

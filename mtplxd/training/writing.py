"""The model writes its own training text, many conversations in step.

Each row follows a script of template and prompt tokens with gaps. The model fills a gap until it
ends the message, and the script goes on with the next, so no row waits for another. The script
is followed on the device: every step has the same shape and needs no mask.
"""

import random
import re
import tomllib
import zlib
from collections.abc import Callable
from importlib import resources
from typing import Any

import mlx.core as mx
import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from mtplxd.errors import ModelError
from mtplxd.models.backend import current_backend
from mtplxd.models.protocols import SamplingRow
from mtplxd.models.rows import to_ints
from mtplxd.training.corpus import Corpus
from mtplxd.training.teacher import Teacher

GAP = "…"
_USER_MESSAGES = 5
_RULE = re.compile(r"\$(_|[a-z][a-z_]*)|\$\{([a-z_]+)\}")
_GREEDY = 1e-7
_REPLY_TEMPERATURES = (_GREEDY, _GREEDY, 0.3, 0.5, 0.7, 0.7, 0.8, 0.9, 1.0, 1.0)
_PROMPT_TEMPERATURE = 0.8
_PROMPT_TOKENS = 64
_REPLY_TOKENS = 400


def write_rows(
    teacher: Teacher,
    *,
    rows: int,
    length: int,
    seed: int,
    keep_states: bool,
    on_step: Callable[[int], bool],
    on_interrupt: Callable[[Corpus], None] = lambda _: None,
) -> Corpus:
    """Write one batch. `on_step` gets the number of tokens so far, and returns False to stop.

    On an interrupt, `on_interrupt` gets what has been written.
    """
    held_out = np.arange(rows) < min(max(rows // 12, 2), 16)
    script, temperatures = map(mx.array, _scripts(teacher, held_out, length, random.Random(seed)))
    is_end_token = mx.array(
        [n in teacher.tokenizer.eos_token_ids for n in range(teacher.vocab_size)]
    )
    # A held-out row is judged on its greedy replies alone.
    counts_below = mx.array([[2 * _GREEDY if held else 2.0] for held in held_out])
    cache, key = teacher.new_cache(rows, length), mx.random.key(seed)
    place = mx.ones((rows, 1), mx.int32)  # in the script
    filled = mx.zeros((rows, 1), mx.int32)  # of the current gap
    token = script[:, :1]

    tokens, counted = np.zeros((rows, length), np.int32), np.zeros((rows, length), np.bool_)
    states = np.zeros((rows, length, teacher.hidden_size if keep_states else 0), np.float16)
    results: list[mx.array] = []
    tokens[:, :1] = np.array(token)
    position = 0
    try:
        for position in range(length):
            state = teacher.states(token, cache)[:, 0]
            key, subkey = mx.random.split(key)
            temperature = mx.take_along_axis(temperatures, place, axis=1)
            sampled = _sample(teacher.logits(state) / temperature, subkey)[:, None]

            entry = mx.take_along_axis(script, place, axis=1)
            in_gap = entry < 0
            stays = in_gap & ~is_end_token[sampled] & (filled < -entry)
            place = place + (in_gap & ~stays)
            token = mx.where(stays, sampled, mx.take_along_axis(script, place, axis=1))
            place, filled = place + ~stays, (filled + 1) * stays

            # Read the previous step only now, so that the device ran it while this one was built.
            if results:
                tokens[:, position] = np.array(results[0])[:, 0]
                counted[:, position] = np.array(results[1])[:, 0]
            results = [token, in_gap & (token == sampled) & (temperature < counts_below)]
            mx.async_eval(results, place, filled)
            if keep_states:
                states[:, position] = np.array(state.astype(mx.float16))
            if not on_step(rows * (position + 1)):
                break
    except KeyboardInterrupt:
        counted[:, position:] = False
        on_interrupt(Corpus(tokens, counted, held_out, states).without_loops())
        raise
    mx.eval(results)
    return Corpus(tokens, counted, held_out, states).without_loops()


def _sample(logits: mx.array, key: mx.array) -> mx.array:
    if (backend := current_backend()).native:
        keys = to_ints(mx.random.randint(0, 2**31 - 1, (len(logits),), key=key))
        rows = [SamplingRow(each, 1.0, 0, 1.0, 0.0) for each in keys]
        return backend.operations.sample(logits, rows)[0]
    return mx.random.categorical(logits, key=key).astype(mx.int32)


def _scripts(
    teacher: Teacher, held_out: NDArray[np.bool_], length: int, rng: random.Random
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Each row's token ids, with -n for a gap of up to n tokens, and each gap's temperature."""
    prompts, tokenizer = PromptGrammar(rng), teacher.tokenizer
    conversations = [prompts.conversation(bool(held)) for held in held_out]
    texts = [render(tokenizer, messages).split(GAP) for messages in conversations]
    pieces = [piece for text in texts for piece in text]
    encoded = iter(tokenizer._tokenizer(pieces, add_special_tokens=False)["input_ids"])

    # A step uses two entries at most: a gap that ends, and the token after it.
    width = 2 * length + 2
    script = np.full((len(texts), width), min(tokenizer.eos_token_ids, default=0), np.int32)
    temperatures = np.ones(script.shape, np.float32)
    for row, (messages, text) in enumerate(zip(conversations, texts, strict=True)):
        # Held-out replies are greedy, so that the report is what greedy decoding will see.
        reply = _GREEDY if held_out[row] else rng.choice(_REPLY_TEMPERATURES)
        roles = iter([m["role"] for m in messages for _ in range(m["content"].count(GAP))])
        entries = list(next(encoded))
        for _ in text[1:]:
            is_reply, following = next(roles, "assistant") == "assistant", next(encoded)
            if following and len(entries) < width:
                temperatures[row, len(entries)] = reply if is_reply else _PROMPT_TEMPERATURE
                entries += [-(_REPLY_TOKENS if is_reply else _PROMPT_TOKENS), *following]
        script[row, : len(entries)] = entries[:width]
    return script, temperatures


def render(tokenizer: Any, messages: list[dict[str, Any]]) -> str:
    """A conversation as the model would read it."""
    if not tokenizer.has_chat_template:
        ends = {"assistant": tokenizer.eos_token or "\n\n"}
        return "".join(m["content"] + ends.get(m["role"], "\n\n") for m in messages)
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=False))
    except TemplateError as error:
        if len(messages) > 1 and messages[0]["role"] == "system":  # Some templates lack the role.
            return render(tokenizer, messages[1:])
        raise ModelError(
            f"The model's chat template refuses a conversation: {error}. "
            "Pass plain text with --data."
        ) from error


class PromptGrammar:
    """Varied conversations for a model to complete, drawn from the grammar in prompts.toml."""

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
        for prompt in [first, *(self._expand("later") for _ in range(_USER_MESSAGES - 1))]:
            messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": GAP}]
        return messages

    def _expand(self, rule: str) -> str:
        if rule == "_":
            return " "
        if rule == "integer":
            return str(self._rng.randint(2, self._rng.choice((12, 99, 500))))
        choice = self._rng.choice(self._rules[rule])
        return _RULE.sub(lambda found: self._expand(found[1] or found[2]), choice)

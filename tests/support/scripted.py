"""A model that writes what it is told to, for tests of everything above the model.

    model = ScriptedModel("Hello there", head="good")
    with running(model) as engine: ...            # or create_engine(..., load=model.load)

Its tokenizer has one token a byte (ids 0 to 255), then the special tokens. After each prompt it
writes the reply and an end token. Its attributes can be changed between requests.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import mlx.core as mx
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mtplxd.controller import DepthController
from mtplxd.engine.engine import Engine
from mtplxd.loader.engines import create_engine
from mtplxd.models.backend import current_backend
from mtplxd.models.protocols import ForwardBatch, LoadedModel
from mtplxd.schema.model import DepthRange, ModelInfo
from mtplxd.settings import Settings

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EOS = 256
BYTES_PER_TOKEN = 1024
CHUNK = 256

Script = str | Sequence[int]


def byte_tokenizer(template: str | None = TEMPLATE, added_tokens: Sequence[str] = ()):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable}
    vocabulary |= {chr(256 + index): byte for index, byte in enumerate(others)}
    inner = Tokenizer(models.BPE(vocabulary, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<|im_end|>", "<|im_start|>"])
    inner.add_tokens(list(added_tokens))
    fast = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", chat_template=template
    )
    return TokenizerWrapper(fast, eos_token_ids=[EOS])


class ScriptedModel:
    """`reply` is text, token ids, or a function from the prompt's text to either.

    `head` is None, "good" (always right), "bad" (always wrong) or "adversarial" (wrong from
    draft 1, 2, 3 and 4 in turn). `delay` is slept in each target pass, and `before_pass` is
    called with each sequence's tokens in it, to block or to raise. `prompts` has their texts.

    A reply starts where logits are first asked for, so two equal prompts get equal replies.
    """

    image_processor = None

    def __init__(
        self,
        reply: Script | Callable[[str], Script] = "Hello from the script.",
        *,
        head: str | None = "good",
        template: str | None = TEMPLATE,
        added_tokens: Sequence[str] = (),
        family: str = "llama",
        context_length: int = 32768,
        max_depth: int = 4,
        generation_config: dict | None = None,
    ):
        self.reply = reply
        self.head = head
        self.delay = 0.0
        self.before_pass: Callable[[list[int]], None] | None = None
        self.prompts: list[str] = []
        self.loads = 0
        self.tokenizer = byte_tokenizer(template, added_tokens)
        self.eos_tokens = frozenset({EOS})
        self.generation_config = generation_config or {}
        self.info = ModelInfo(
            id="scripted",
            family=family,
            backend="cpu-native",
            quantization="none",
            head=head and f"{head} script",
            fingerprint="scripted",
            depths=DepthRange(minimum=1, default=2, maximum=max_depth) if head else DepthRange(),
            context_length=context_length,
            vocab_size=EOS + 2 + len(added_tokens),
            weight_bytes=1,
        )
        self.batches: list[list[int]] = []  # each pass's rows, by sequence
        self._latest: list[_Cache] = []

    def load(self, settings=None) -> LoadedModel:
        self.loads += 1
        backend = replace(current_backend(), least_chunk=CHUNK, most_chunk=CHUNK)
        head = _Head(self) if self.head else None
        return LoadedModel(
            self.info, backend, self, head, self.tokenizer, self.eos_tokens, self.generation_config
        )

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def new_cache(self):
        return _Cache([])

    def cache_bytes(self, tokens):
        return tokens * BYTES_PER_TOKEN

    def forward(self, batch):
        spans, ids, hidden = batch.spans, batch.tokens.tolist(), []
        assert batch.positions == ForwardBatch.appending(spans).positions
        for index, (cache, rows, reversible) in enumerate(spans):
            own, ids = ids[:rows], ids[rows:]
            # A row's hidden state is its sequence and its position.
            hidden += [(index, cache.offset + row) for row in range(rows)]
            cache.tokens += own
            if rows > 1 and not reversible:
                cache.script = None  # The prompt goes on.
            if self.before_pass and not cache.warming_up:
                self.before_pass(own)
        if not spans[0].cache.warming_up:
            self.batches.append([span.rows for span in spans])
            del self.batches[:-10_000]
            time.sleep(self.delay)
        self._latest = [span.cache for span in spans]
        return mx.array(hidden)

    def logits(self, hidden):
        following = []
        for index, position in hidden.tolist():
            cache = self._latest[index]
            if cache.script is None:
                reply = [] if cache.warming_up else self._reply_to(cache.tokens)
                cache.script = cache.tokens + reply
            following.append(cache.scripted(position + 1))
        return self.certain(following)

    def certain(self, tokens):
        logits = np.zeros((len(tokens), self.info.vocab_size), np.float32)
        logits[range(len(tokens)), tokens] = 50.0
        return mx.array(logits)

    def _reply_to(self, prompt):
        self.prompts.append(self.tokenizer.decode(prompt))
        reply = self.reply(self.prompts[-1]) if callable(self.reply) else self.reply
        return self.encode(reply) if isinstance(reply, str) else list(reply)


class _Cache:
    is_trimmable = True

    def __init__(self, tokens):
        self.tokens = tokens
        self.script = None

    @property
    def offset(self):
        return len(self.tokens)

    @property
    def nbytes(self):
        return self.offset * BYTES_PER_TOKEN

    @property
    def warming_up(self):
        return self.tokens[:2] == [0, 1]

    def scripted(self, position):
        return self.script[position] if position < len(self.script) else EOS

    def rollback(self, rows):
        del self.tokens[self.offset - rows :]

    def arrays(self):
        return []

    def reserve(self, tokens):
        pass

    def shared_blocks(self, writing=False):
        return {}

    def copy(self, length=None):
        return _Cache(self.tokens[:length])


class Stateless:
    """The state of a drafter that needs none but a count of its rounds."""

    nbytes = backlog = rounds = 0
    knows_script = True
    cache = None
    can_catch_up = False

    def observe(self, token_ids, hidden):
        pass

    def arrays(self):
        return []

    def shared_blocks(self, writing=False):
        return {}

    def copy(self, length=None):
        return Stateless()


class ListDrafter:
    """A drafter whose subclass says, by `guess`, what each draft's logits are."""

    retokenize = None

    def new_state(self):
        return Stateless()

    def cache_bytes(self, tokens):
        return 0

    least_bytes = cache_bytes

    def draft(self, states, last_tokens, caches):
        going = list(zip(states, caches, strict=True))
        for state in states:
            state.rounds += 1
        for index in count():
            rows = zip(going, last_tokens, strict=True)
            guesses = [self.guess(*each, index, last) for each, last in rows]
            places, tokens = yield mx.concatenate(guesses), None
            going, last_tokens = [going[place] for place in places], tokens.tolist()


class _Head(ListDrafter):
    def __init__(self, model):
        self._model = model

    def guess(self, state, cache, index, last_token):
        right = {"good": 99, "bad": 0, "adversarial": (state.rounds - 1) % 4}[self._model.head]
        token = cache.scripted(cache.offset + 1 + index)
        return self._model.certain([token if index < right else (token + 1) % EOS])


def fresh_controller(info, settings):
    """A controller that knows nothing and stores nothing."""
    return DepthController(info.depths.maximum)


def running(model, *, telemetry=None, limits=None, **settings) -> Engine:
    """An engine around anything with `load`, to be used in a `with`."""
    return create_engine(
        Settings(**settings),
        telemetry,
        make_controller=fresh_controller,
        load=model.load,
        **(limits or {}),
    )

"""Engines around real models, with a part swapped or watched."""

import threading
from dataclasses import replace

import mlx.core as mx

from mtplxd.engine.engine import Engine
from mtplxd.engine.request import BlockingCollector, Request
from mtplxd.loader.engines import create_engine
from mtplxd.loader.loading import load_model
from mtplxd.schema.model import DepthRange
from tests.support.scripted import ListDrafter, Stateless, fresh_controller


def engine_for(settings, wrap=lambda model: model, limits=None, **changes) -> Engine:
    """`wrap` gets the loaded model, and returns the one to serve."""
    settings = settings.model_copy(update=changes)
    limits = {"remembered_tokens": 0} | (limits or {})
    return create_engine(
        settings,
        make_controller=fresh_controller,
        load=lambda settings: wrap(load_model(settings)),
        **limits,
    )


class Oracle(ListDrafter):
    """A head that has been shown the texts, prompts included, that plain decoding gives.

    "good" drafts them, "bad" never does, and "adversarial" spoils draft 1, 2, 3 or 4 in turn, and
    goes on with the true text as if nothing had happened.
    """

    def __init__(self):
        self.texts, self.kind = [], "good"

    def install(self, model):
        self._size = model.info.vocab_size
        depths = DepthRange(minimum=1, default=3, maximum=6)
        return replace(model, drafter=self, info=model.info.model_copy(update={"depths": depths}))

    def new_state(self):
        return _Reader([])

    def guess(self, state, cache, index, last_token):
        read = state.token_ids
        text = next((text for text in self.texts if text[: len(read)] == read), [])
        token = [*text[len(read) + 1 + index :], 0][0]
        if self.kind == "bad" or (self.kind != "good" and index == state.rounds % 4):
            token ^= 1
        return mx.where(mx.arange(self._size) == token, 0.0, -mx.inf)[None]


class _Reader(Stateless):
    def __init__(self, token_ids):
        self.token_ids = token_ids

    def observe(self, token_ids, hidden):
        self.token_ids += token_ids

    def copy(self, length=None):
        return _Reader(self.token_ids[:length])


class WatchedTarget:
    """Notes the rows of each pass and of each projection, and the sequences in each pass."""

    def __init__(self):
        self.read, self.projected, self.sequences = [], [], []
        self.before_pass = lambda tokens, spans: None

    def install(self, model):
        self._target = model.target
        return replace(model, target=self)

    def __getattr__(self, name):
        return getattr(self._target, name)

    def forward(self, batch):
        tokens, spans = batch.tokens, batch.spans
        self.read.append(tokens.size)
        self.sequences.append(len(spans))
        self.before_pass(tokens, spans)
        return self._target.forward(batch)

    def logits(self, hidden):
        self.projected.append(len(hidden))
        return self._target.logits(hidden)


def together(engine, requests):
    """Submit requests so that the engine meets them all at once, and return their collectors."""
    collectors, submitted = [BlockingCollector() for _ in requests], threading.Event()
    holder = Request("holder", [2], 1)
    held = threading.Event()
    engine.submit(holder, BlockingCollector(lambda *_: (held.set(), submitted.wait(30))))
    held.wait(30)
    for request, collector in zip(requests, collectors, strict=True):
        collector.cancel = engine.submit(request, collector).cancel
    submitted.set()
    return collectors

"""Engines around real models, with a part swapped or watched."""

from dataclasses import replace

import mlx.core as mx

from mtplxd.engine.worker import Engine
from mtplxd.models.loading import load_model
from tests.support.scripted import fresh_controller


def engine_for(settings, wrap=lambda model: model, **changes) -> Engine:
    """`wrap` gets the loaded model, and returns the one to serve."""
    settings = settings.model_copy(update=changes)
    return Engine(settings, fresh_controller, load=lambda settings: wrap(load_model(settings)))


class Oracle:
    """A head that has been shown the text, prompt included, that plain decoding gives.

    "good" drafts it, "bad" never does, and "adversarial" spoils one draft, a different one in
    each round, and goes on with the true text as if nothing had happened.
    """

    nbytes = 0

    def __init__(self):
        self.text, self.kind, self._rounds = [], "good", 0

    def install(self, model):
        return replace(model, head=self)

    def draft(self, last_token, depth, pick, cache):
        drafts = [*self.text[cache.offset + 1 :], *[0] * depth][:depth]
        self._rounds += 1
        for index in range(depth):
            if self.kind == "bad" or (self.kind != "good" and index == self._rounds % (depth + 1)):
                drafts[index] ^= 1
        return mx.array(drafts, mx.int32)

    def new_state(self):
        return self

    def copy(self, length=None):
        return self

    def observe(self, tokens, hidden):
        pass

    def arrays(self):
        return []


class WatchedTrunk:
    """Notes the rows of each pass and of each projection."""

    def __init__(self):
        self.read, self.projected = [], []

    def install(self, model):
        self._trunk = model.trunk
        return replace(model, trunk=self)

    def __getattr__(self, name):
        return getattr(self._trunk, name)

    def forward(self, tokens, cache, **options):
        self.read.append(tokens.size)
        return self._trunk.forward(tokens, cache, **options)

    def logits(self, hidden):
        self.projected.append(len(hidden))
        return self._trunk.logits(hidden)

"""A clock for the engine that only a scripted model's passes move, so that timings are exact."""

from mtplxd.engine import scheduler, sequence
from tests.support.scripted import ScriptedModel

PLAIN_SECONDS = 0.01
# No three bytes occur twice, so nothing can be drafted from the context.
UNREPEATED = [token for first in range(40, 120) for token in (first, 35, 250 - first)]


def clocked_model(monkeypatch, round_cost, reply=UNREPEATED, **options) -> ScriptedModel:
    """A pass that verifies d drafts takes `model.round_cost[d]` plain steps."""
    model = ScriptedModel(reply, **options)
    model.round_cost, model.now = round_cost, 1.0

    def charge(tokens):
        drafts = min(len(tokens), len(model.round_cost)) - 1
        model.now += PLAIN_SECONDS * model.round_cost[drafts]

    def read():
        model.now += 1e-12  # a real clock never stands still
        return model.now

    model.before_pass = charge
    for module in (scheduler, sequence):
        monkeypatch.setattr(module, "perf_counter", read)
    return model

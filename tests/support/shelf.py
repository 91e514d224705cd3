"""Scripted models by name, for a daemon or engines that serve several."""

from mtplxd.engine.pool.memory_budget import MemoryBudget
from tests.support.daemon import running_daemon
from tests.support.scripted import ScriptedModel

WEIGHTS = 10**9


class Shelf(dict):
    def __init__(self, *names):
        self.loaded, self.settings, self.before_load = [], {}, {}
        for name in names:
            self[name] = model = ScriptedModel(f"I am {name}.")
            changes = {"id": name, "fingerprint": name, "weight_bytes": WEIGHTS}
            model.info = model.info.model_copy(update=changes)

    def load(self, settings):
        self.before_load.get(settings.model, lambda: None)()
        self.loaded.append(settings.model)
        self.settings[settings.model] = settings
        return self[settings.model].load()

    def options(self, total=10 * WEIGHTS):
        return {"budget": MemoryBudget(total), "weigh": lambda settings: WEIGHTS}

    def serving(self, default, *listed, total=10 * WEIGHTS, **flags):
        options = self.options(total)
        return running_daemon(
            self.load, engine_options=options, model=default, models=list(listed), **flags
        )

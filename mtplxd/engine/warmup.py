"""Pays for first use (kernel compilation, paging in weights) before any request is timed."""

from mtplxd.engine.messages import Request, Sampling
from mtplxd.engine.runner import Runner
from mtplxd.engine.step import Segment, Step
from mtplxd.models.protocols import LoadedModel


def warm_up(model: LoadedModel) -> None:
    """Run a prefill, a plain step and a drafted round, and keep nothing of them."""
    runner, token_ids = Runner(model), [0, 1]
    sampling = Sampling(temperature=1.0, top_p=0.9, top_k=20, seed=0)
    runner.open(0, Request("warm-up", token_ids, sampling=sampling))
    runner.states.create(0, len(token_ids), drafts=True)
    for depth in (0, 0, min(2, model.info.depths.maximum)):
        runner.start(Step([Segment(0, token_ids, depth=depth)]))
        (result,) = runner.finish()
        rows, token_ids = len(token_ids), [result.picks[0].id]
        runner.keep(0, rows, token_ids)

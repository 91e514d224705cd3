"""Pays for first use (kernel compilation, paging in weights) before any request is timed."""

from mtplxd.controller import DepthController
from mtplxd.engine.collect import Collector
from mtplxd.engine.job import Job, Ticket
from mtplxd.engine.messages import Request, Sampling
from mtplxd.engine.prefix_cache import PrefixCache
from mtplxd.models.protocols import LoadedModel
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry


def warm_up(model: LoadedModel, settings: Settings) -> None:
    """Run a prefill, a plain step and a drafted round, and keep nothing of them."""
    sampling = Sampling(temperature=1.0, top_p=0.9, top_k=20, seed=0)
    request = Request("warm-up", [0, 1], sampling=sampling, ignore_eos=True)
    telemetry = Telemetry()
    telemetry.request_queued(request.id, len(request.prompt))
    policy = DepthController(model.info.depths.maximum).start_request()
    job = Job(Ticket(request, Collector(), 5), model, policy, PrefixCache(0), telemetry)
    for depth in (0, 0, 2):
        job.step(settings.model_copy(update={"draft_block_size": depth}), alone=False)

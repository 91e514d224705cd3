"""The controller beside every fixed depth, on the same simulated machine and the same text."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from pydantic import BaseModel, computed_field

from mtplxd.controller import DepthController
from mtplxd.controller.defaults import Start
from mtplxd.drafters.ngram import ReplyIndex
from mtplxd.engine.input_queue import InputQueue
from mtplxd.engine.kv.memory import MemoryPlan
from mtplxd.engine.request import BlockingCollector, Request, RequestHandle
from mtplxd.engine.scheduler import Scheduler
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry
from mtplxd.tuning.simulation.machines import Machine, Workload
from mtplxd.tuning.simulation.runner import SimulatedRunner, Text

REPLY_TOKENS = 400
_PLENTY = 2**40


class Contest(BaseModel):
    """Tokens a second for one machine and workload."""

    machine: str
    workload: str
    fixed: list[float]
    policy: float
    changes: int  # of the policy's depth
    seconds: float  # that the policy took

    @computed_field  # type: ignore[prop-decorator]
    @property
    def share_of_best(self) -> float:
        return self.policy / max(self.fixed)


class Run(NamedTuple):
    """What one contestant did."""

    tokens_per_second: float
    seconds: float
    changes: Sequence[float]  # the times of the changes of depth


def contest(
    machine: Machine, workload: Workload, tokens: int, seed: int = 0, clients: int = 1, **how: Any
) -> Contest:
    """Each client gets `tokens` in all. `how` are settings."""
    *fixed, policy = (
        simulate(machine, workload, tokens, seed, clients, Settings(draft_block_size=depth, **how))
        for depth in (*range(machine.max_depth + 1), None)
    )
    return Contest(
        machine=machine.name,
        workload=workload.name if clients == 1 else f"{clients} requests",
        fixed=[each.tokens_per_second for each in fixed],
        policy=policy.tokens_per_second,
        changes=len(policy.changes),
        seconds=policy.seconds,
    )


def simulate(
    machine: Machine, workload: Workload, tokens: int, seed: int, clients: int, settings: Settings
) -> Run:
    """Serve clients who each send a new request after a reply. The controller knows nothing."""
    settings = settings.model_copy(update={"prefix_cache_bytes": 0})
    replies = clients * max(1, tokens // REPLY_TOKENS)
    texts = {str(n): Text(workload, n, REPLY_TOKENS, seed) for n in range(replies)}
    waiting = [
        Request(name, text.token_ids[: workload.prompt_tokens], REPLY_TOKENS)
        for name, text in reversed(texts.items())
    ]
    runner, queue = SimulatedRunner(machine, texts, seed), InputQueue(Telemetry())
    controller = DepthController(machine.max_depth, settings, Start(in_blocks=machine.in_blocks))
    plan = MemoryPlan(0, _PLENTY, _PLENTY, _PLENTY, lambda _: 0, _PLENTY)
    simulated = cast(Any, runner), lambda: runner.seen.now
    scheduler = Scheduler(runner.model, plan, controller, queue, ReplyIndex(), *simulated)
    changes, queues = list[float](), scheduler.queues
    queue.telemetry.decision = lambda *_: changes.append(runner.true.now)  # type: ignore[method-assign]
    while waiting or queue.busy:
        while waiting and len(queues.waiting) + len(queues.running) < clients:
            queue.add(RequestHandle(waiting.pop(), BlockingCollector(), _PLENTY), clients)
            scheduler.add(queue.take(queue.pending()))
        scheduler.step(settings)
    assert queue.telemetry.totals().completion_tokens == replies * REPLY_TOKENS
    return Run(replies * REPLY_TOKENS / runner.true.now, runner.true.now, changes)

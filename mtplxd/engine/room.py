"""What one engine asks of the shared budget before a step, and which requests that lets in."""

from mtplxd.engine.budget import STALLED, Share
from mtplxd.engine.intake import Intake, Ticket
from mtplxd.engine.memory import MemoryPlan, reach
from mtplxd.engine.scheduler import Scheduler


def make_room(share: Share, plan: MemoryPlan, intake: Intake, scheduler: Scheduler) -> bool:
    """Set `plan.cache_bytes`, and say whether there is a step to run and the memory for it.

    The longest text must fit. The scheduler makes the others wait, if they do not fit beside it.
    """
    weights = plan.weight_bytes
    reserved, longest = scheduler.demand()
    longest = max(longest, _longest(intake.untaken()))
    needed = weights + max(reserved, plan.text_bytes(longest))
    is_stalled = longest > 0 and needed > share.held and not share.ask(needed, STALLED)
    if is_stalled and share.gives_up():
        scheduler.cut_longest()
        return make_room(share, plan, intake, scheduler)
    if is_stalled:
        needed = max(weights + reserved, share.needed)
    elif arrivals := intake.arrivals():
        wanted = max(needed, weights + plan.text_bytes(_longest(arrivals)))
        if share.ask(wanted, intake.since):
            needed = wanted
            intake.let_in(arrivals)
    else:
        share.withdraw(intake.since)
    busy = intake.busy
    share.settle(needed, weights + plan.most_cache_bytes, busy=busy)
    plan.cache_bytes = share.held - weights
    return busy and not is_stalled


def _longest(tickets: list[Ticket]) -> int:
    return max((reach(len(each.request.prompt), each.max_tokens) for each in tickets), default=0)

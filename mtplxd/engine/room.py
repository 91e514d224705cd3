"""What one engine asks of the shared budget before a step, and which requests that lets in."""

from mtplxd.engine.budget import STALLED, Share
from mtplxd.engine.intake import Intake, Ticket
from mtplxd.engine.memory import reach
from mtplxd.engine.scheduler import Scheduler
from mtplxd.settings import Settings


def make_room(share: Share, intake: Intake, scheduler: Scheduler, settings: Settings) -> bool:
    """Set the plan's `cache_bytes`. Says whether there is a step to run, and the memory for it.

    The longest text must fit. The scheduler makes the others wait, if they do not fit beside it.
    """
    plan, weights = scheduler.plan, scheduler.plan.weight_bytes
    reserved, longest = scheduler.demand()
    longest = max(longest, _longest(intake.untaken()))
    needed = weights + max(reserved, plan.text_bytes(longest))
    is_stalled = longest > 0 and needed > share.held and not share.ask(needed, STALLED)
    if is_stalled and share.gives_up():
        if scheduler.cut_longest():
            return make_room(share, intake, scheduler, settings)
        is_stalled = False  # Prompts had their room before they were let in.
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
    before, plan.cache_bytes = plan.cache_bytes, share.held - weights
    if plan.cache_bytes < before:
        scheduler.check_memory(settings)
    return busy and not is_stalled


def _longest(tickets: list[Ticket]) -> int:
    return max((reach(len(each.request.prompt), each.max_tokens) for each in tickets), default=0)

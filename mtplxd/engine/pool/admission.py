"""Moves new requests from the input queue to the scheduler, once the shared budget has memory."""

from mtplxd.engine.input_queue import InputQueue
from mtplxd.engine.kv.memory import tokens_to_reserve
from mtplxd.engine.pool.memory_budget import STALLED, Reservation
from mtplxd.engine.pooling import PoolingScheduler
from mtplxd.engine.scheduler import Scheduler
from mtplxd.settings.model import Settings


def admit(
    input_queue: InputQueue,
    scheduler: Scheduler | PoolingScheduler,
    reservation: Reservation,
    settings: Settings,
) -> bool:
    """Reserve memory for the next step. Returns whether there is a step, and the memory for it.

    The longest sequence must fit. The scheduler makes the others wait if they do not fit beside it.
    """
    plan, weights = scheduler.plan, scheduler.plan.weight_bytes
    reserved, longest = scheduler.demand()
    needed = weights + max(reserved, plan.sequence_bytes(longest))
    is_stalled = longest > 0 and needed > reservation.held and not reservation.ask(needed, STALLED)
    if is_stalled and reservation.breaks_deadlock():
        if scheduler.end_longest_reply():
            return admit(input_queue, scheduler, reservation, settings)
        is_stalled = False  # Only prompts are left, and their memory was reserved on admission.
    if is_stalled:
        needed = max(weights + reserved, reservation.needed)
    elif pending := input_queue.pending():
        longest = max(tokens_to_reserve(len(h.request.prompt), h.max_tokens) for h in pending)
        wanted = max(needed, weights + plan.sequence_bytes(longest))
        if reservation.ask(wanted, input_queue.oldest_arrival):
            needed = wanted
            scheduler.add(input_queue.take(pending))
    else:
        reservation.withdraw(input_queue.oldest_arrival)
    busy = input_queue.busy
    reservation.settle(needed, weights + plan.most_cache_bytes, busy=busy)
    before, plan.cache_bytes = plan.cache_bytes, reservation.held - weights
    if plan.cache_bytes < before:
        scheduler.check_memory(settings)
    return busy and not is_stalled

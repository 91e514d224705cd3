"""Total speed and latency by number of clients."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import median
from time import perf_counter
from typing import TypeVar

from pydantic import BaseModel

from mtplxd.schema.usage import Timings, Usage
from mtplxd.tuning.measurement import paired_ratio

_Item = TypeVar("_Item")
_LEAST_REQUESTS = 4


class ConcurrencyRow(BaseModel):
    clients: int
    total_tokens_per_second: float  # prefill's time included
    against_fewest: float
    tokens_per_second_each: float
    first_token_seconds: float
    drafted_share: float  # of the tokens written, from any kind of draft


def total_speed(send: Callable[[_Item], int], items: Sequence[_Item], clients: int) -> float:
    """Tokens a second, when each client sends the next item as soon as it has its reply."""
    pool, started = ThreadPoolExecutor(clients), perf_counter()
    try:
        return sum(pool.map(send, items)) / (perf_counter() - started)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def concurrency_rows(
    complete: Callable[[int], tuple[Usage, Timings]],
    client_counts: Sequence[int],
    *,
    repeats: int,
    progress: Callable[[str, int, int], None],
) -> list[ConcurrencyRow]:
    """`complete(n)` sends request number n. The numbers of clients take turns."""
    speeds: dict[int, list[float]] = {clients: [] for clients in client_counts}
    replies: dict[int, list[tuple[Usage, Timings]]] = {clients: [] for clients in client_counts}
    numbers = count()
    complete(next(numbers))
    for turn, clients in enumerate([*client_counts] * repeats):
        progress(f"{clients} clients", turn, len(client_counts) * repeats)

        def send(number: int, found: list[tuple[Usage, Timings]] = replies[clients]) -> int:
            found.append(reply := complete(number))
            return reply[0].completion_tokens

        items = [next(numbers) for _ in range(max(clients, _LEAST_REQUESTS // clients * clients))]
        speeds[clients].append(total_speed(send, items, clients))
    return [
        ConcurrencyRow(
            clients=clients,
            total_tokens_per_second=median(speeds[clients]),
            against_fewest=paired_ratio(speeds[clients], speeds[client_counts[0]]),
            tokens_per_second_each=median(t.decode_tokens_per_second for _, t in found),
            first_token_seconds=median(t.time_to_first_token_seconds for _, t in found),
            drafted_share=sum(u.accepted_draft_tokens + u.context_drafts.accepted for u, _ in found)
            / sum(u.completion_tokens for u, _ in found),
        )
        for clients, found in replies.items()
    ]

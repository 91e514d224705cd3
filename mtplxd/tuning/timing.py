"""Timing contestants side by side, on a machine whose speed drifts with heat and load."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import log, sqrt
from statistics import fmean, median
from time import perf_counter
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from mtplxd.host.terminal import note

_Contestant = TypeVar("_Contestant")
_Work = TypeVar("_Work")
_Result = TypeVar("_Result")


def interleaved(
    run: Callable[[_Contestant, _Work], _Result],
    contestants: Iterable[_Contestant],
    waves: Iterable[_Work],
    title: str = "",
) -> dict[_Contestant, list[_Result]]:
    """Run every contestant on each wave's work. With a `title`, show the progress."""
    results: dict[_Contestant, list[_Result]] = {each: [] for each in contestants}
    order, runs = list(results), []
    for work in waves:
        runs += [(each, work) for each in order]
        order.append(order.pop(0))  # Whoever goes first finds a cooler chip, so that rotates.
    console = Console(stderr=True)
    if title and not console.is_terminal:
        note(f"{title}: timing {len(runs)} runs")
    # The bar is drawn between runs only, since a thread that drew it would disturb their timing.
    bar = track(runs, title, console=console, auto_refresh=False, transient=True)
    for each, work in bar if title and console.is_terminal else runs:
        results[each].append(run(each, work))
    return results


def seconds_of(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def total_speed(send: Callable[[_Work], int], items: Sequence[_Work], clients: int) -> float:
    """Tokens a second, when each client sends the next item as soon as it has its reply."""
    pool, started = ThreadPoolExecutor(clients), perf_counter()
    try:
        return sum(pool.map(send, items)) / (perf_counter() - started)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def paired_ratio(values: Sequence[float], baselines: Sequence[float]) -> float:
    """The median ratio of figures that were measured side by side."""
    return median(value / baseline for value, baseline in zip(values, baselines, strict=True))


def student_t(freedom: int) -> float:
    """Near the two-sided 95% point of Student's t, from 3 degrees of freedom."""
    return 2 + 3 / freedom


def noise_band(speeds: Sequence[Sequence[float]]) -> float:
    """The share by which two variants' speeds may differ by chance, from two repeats or more.

    What slows a whole repeat slows each variant in it, so that is taken out first.
    """
    logs = [[log(speed) for speed in variant] for variant in speeds]
    repeat_means = [fmean(repeat) for repeat in zip(*logs, strict=True)]
    squares = 0.0
    for variant in logs:
        offsets = [value - mean for value, mean in zip(variant, repeat_means, strict=True)]
        squares += sum((offset - fmean(offsets)) ** 2 for offset in offsets)
    freedom = (len(logs) - 1) * (len(repeat_means) - 1)
    return student_t(freedom) * sqrt(2 * squares / freedom / len(repeat_means))

"""The benchmarks of `mtplxd bench`, with their tables: by depth, of prefill, and by clients."""

from collections.abc import Callable, Sequence
from itertools import count, islice, pairwise
from statistics import median

from pydantic import BaseModel

from mtplxd.host.terminal import percent, table
from mtplxd.schema.usage import Timings, Usage
from mtplxd.tuning.harness import NO_DRAFTER, POLICY, Bench, Measurement, fixed
from mtplxd.tuning.prompts import CODE, Prompt
from mtplxd.tuning.timing import interleaved, paired_ratio, total_speed
from mtplxd.tuning.tune import speed_cells

WORTH_A_DRAFT = 1.05
_CHART_WIDTH = 20
_LEAST_REQUESTS = 4


class Cell(BaseModel):
    """The measurements of one depth, or of the policy."""

    name: str
    depth: int | None  # None: the policy
    mean_depth: float
    speed: float
    spread: float | None
    speedup: float
    acceptance: float | None
    verify_ms: float  # a whole round: drafting, verifying, sampling and repair


class Grid(BaseModel):
    """The speed at every depth, for one kind of prompt and one length of context."""

    kind: str
    context_tokens: int  # the longest prompt
    cells: list[Cell]
    inflection: int | None
    policy_share_of_best: float


def inflection(speeds: Sequence[tuple[int, float]]) -> int | None:
    """The first depth from which one more draft gains under 5%. None: they all gain more."""
    for (depth, speed), (deeper, next_speed) in pairwise(speeds):
        if next_speed < speed * WORTH_A_DRAFT ** (deeper - depth):
            return depth
    return None


def depth_grid(
    bench: Bench, kind: str, prompts: Sequence[Prompt], context: int, depths: Sequence[int]
) -> Grid:
    depths, title = sorted({0, *depths}), f"{kind} {context or ''}".strip()
    found = bench.measure([*map(fixed, depths), POLICY], prompts, title, padded_to=context)
    cells = [
        Cell(
            name=each.name,
            depth=depth,
            mean_depth=each.mean_depth,
            speed=each.speed,
            spread=each.spread,
            speedup=paired_ratio(each.speeds, found[0].speeds),
            acceptance=each.acceptance,
            verify_ms=1000 * median(round.seconds for round in each.rounds),
        )
        for depth, each in zip([*depths, None], found, strict=True)
    ]
    speedups = [cell.speedup for cell in cells[:-1]]
    best = found[speedups.index(max(speedups))]
    return Grid(
        kind=kind,
        context_tokens=max(len(run.request.prompt) for run in best.runs),
        cells=cells,
        inflection=inflection(list(zip(depths, speedups, strict=True))),
        policy_share_of_best=paired_ratio(found[-1].speeds, best.speeds),
    )


def grid_table(grid: Grid) -> str:
    fastest = max(cell.speedup for cell in grid.cells)
    rows = [["depth", "t/s", "spread", "vs AR", "accepted", "verify ms", ""]]
    for cell in grid.cells:
        chart = ("█" * round(_CHART_WIDTH * cell.speedup / fastest)).ljust(_CHART_WIDTH)
        if cell.depth is None:
            chart += f" mean depth {cell.mean_depth:.1f}"
        elif cell.depth == grid.inflection:
            chart += " ◀ inflection"
        speed = speed_cells(cell.speed, cell.spread, cell.speedup)
        rows.append([cell.name, *speed, percent(cell.acceptance), f"{cell.verify_ms:.1f}", chart])
    summary = f"auto reaches {grid.policy_share_of_best:.3f} of the best fixed depth"
    if grid.inflection is None:
        summary += "; no inflection, as each further draft gains 5% or more"
    title = f"{grid.kind}, {grid.context_tokens} tokens of context"
    return f"{title}\n{table(rows, left=(0, 6))}\n{summary}"


class PrefillFigures(BaseModel):
    """The speeds and the peak memory of one variant."""

    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    peak_bytes: int  # of MLX's arrays, always with the weights of the target and the drafter


class PrefillRow(BaseModel):
    """One length of prompt, with the drafter and without."""

    prompt_tokens: int
    without_head: PrefillFigures
    with_head: PrefillFigures | None = None
    prefill_ratio: float | None = None


def prefill_row(bench: Bench, length: int) -> PrefillRow:
    variants = [NO_DRAFTER, POLICY] if bench.info.head else [NO_DRAFTER]
    title = f"prefill {length}"
    plain, *drafted = bench.measure(variants, CODE[:1], title, padded_to=length, ignore_eos=True)
    row = PrefillRow(prompt_tokens=len(plain.runs[0].request.prompt), without_head=_figures(plain))
    if drafted:
        row.with_head = _figures(drafted[0])
        row.prefill_ratio = paired_ratio(drafted[0].prefill_speeds, plain.prefill_speeds)
    return row


def _figures(found: Measurement) -> PrefillFigures:
    return PrefillFigures(
        prefill_tokens_per_second=median(found.prefill_speeds),
        decode_tokens_per_second=found.speed,
        peak_bytes=max(run.peak_bytes for run in found.runs),
    )


def prefill_table(results: Sequence[PrefillRow]) -> str:
    rows = [["prompt", "head", "prefill t/s", "vs no head", "decode t/s", "peak MiB"]]
    for row in results:
        sides = ("no", row.without_head, 1), ("yes", row.with_head, row.prefill_ratio)
        for label, side, ratio in sides:
            if side:
                prefill = [f"{side.prefill_tokens_per_second:.0f}", f"{ratio:.3f}×"]
                rest = [f"{side.decode_tokens_per_second:.1f}", f"{side.peak_bytes / 2**20:.0f}"]
                rows.append([str(row.prompt_tokens), label, *prefill, *rest])
    return table(rows)


class ConcurrencyRow(BaseModel):
    """The total speed and the latency with one number of clients."""

    clients: int
    total_tokens_per_second: float  # prefill's time included
    against_fewest: float
    tokens_per_second_each: float
    first_token_seconds: float
    drafted_share: float  # of the output tokens, from any kind of draft


def concurrency_rows(
    complete: Callable[[int], tuple[Usage, Timings]], client_counts: Sequence[int], repeats: int
) -> list[ConcurrencyRow]:
    """`complete(n)` sends request number n."""
    replies: dict[int, list[tuple[Usage, Timings]]] = {clients: [] for clients in client_counts}
    numbers = count()

    def wave(clients: int, _: int) -> float:
        def send(number: int) -> int:
            replies[clients].append(reply := complete(number))
            return reply[0].completion_tokens

        requests = max(clients, _LEAST_REQUESTS // clients * clients)
        return total_speed(send, list(islice(numbers, requests)), clients)

    complete(next(numbers))  # to warm up
    speeds = interleaved(wave, client_counts, range(repeats), "concurrency")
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


def concurrency_table(results: Sequence[ConcurrencyRow]) -> str:
    fewest = results[0].clients
    rows = [["clients", "total t/s", f"vs {fewest}", "t/s each", "first token", "drafted"]]
    for row in results:
        total = [f"{row.total_tokens_per_second:.1f}", f"{row.against_fewest:.2f}×"]
        each = [f"{row.tokens_per_second_each:.1f}", f"{row.first_token_seconds:.2f} s"]
        rows.append([str(row.clients), *total, *each, percent(row.drafted_share)])
    return table(rows)

"""Runs the controller on a simulated machine, beside every fixed depth on the same text.

The controller starts knowing nothing. Its filter assumes independent, log-normal noise and a slow
drift; it also gets noise that lingers, heavy tails, stalls and a neighbour who comes and goes.
Every contestant is charged the true cost, so that the comparison itself is free of timing noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, pi, sin, sqrt
from random import Random

from pydantic import BaseModel, computed_field

from mtplxd.controller import DepthController, Policy
from mtplxd.controller.costs import Work
from mtplxd.controller.defaults import CHEAP_ROUNDS

NOISE, NOISE_MEMORY = 0.1, 0.5  # its size, and its correlation from one step to the next
TAIL, TAIL_INDEX = 0.02, 1.5  # Pareto delays, whose variance is infinite
NEIGHBOUR, NEIGHBOUR_TOKENS = 1.5, 250  # the slowdown, and how long it usually lasts
STALL_CHANCE, STALL = 0.005, 5.0
FIRST_USE = 10.0  # the first round at a depth compiles its kernels
DRIFT, DRIFT_TOKENS = 0.2, 3000  # heat: amplitude and period
UNPIPELINED = 0.2  # extra plain steps for the first of a run of them
CATCH_UP = 0.003  # plain steps for each token that the head has missed
# Attention grows with the context, and more so in a round of many rows.
STEP_PER_TOKEN, DRAFT_PER_TOKEN = 1 / 20_000, 1 / 200_000


@dataclass(frozen=True)
class Machine:
    """The costs of a lone request's rounds on a simulated machine."""

    name: str
    plain_ms: float
    round_cost: Sequence[float]  # by depth from 0, in plain steps


@dataclass(frozen=True)
class Workload:
    """Text that takes each row of `acceptance` (by depth) in turn, for `stretch` tokens."""

    name: str
    acceptance: Sequence[Sequence[float]]
    stretch: int = 400
    reply_tokens: int = 400
    prompt_tokens: Sequence[int] = (200,)


# The first seven follow users' public measurements and an early CPU trial, with some points
# interpolated. The rest are invented, to have shapes that those lack.
MACHINES = (
    Machine("cpu-135m", 19.1, (1, 1.15, 1.37, 1.53, 1.87, 2.22)),
    Machine("m5-max-27b-tuned", 41.0, (1, 1.2, 1.31, 1.4)),
    Machine("m5-max-27b-stock", 30.7, (1, 1.42, 1.9, 2.34)),
    Machine("m5-ultra-cheap-rows", 20.0, CHEAP_ROUNDS[:7]),
    Machine("m1-max-27b", 69.7, (1, 1.29, 1.8, 1.47)),
    Machine("moe-35b-a3b", 10.6, (1, 1.29, 1.75, 2.32)),
    Machine("moe-never-pays", 51.0, (1, 2.25, 3.4, 4.5)),
    Machine("gentle-slope", 5.0, (1, 1.14, 1.28, 1.42, 1.62, 1.77, 1.92)),
    Machine("cliff-after-3", 12.0, (1, 1.1, 1.2, 1.3, 2.3, 2.4, 2.5)),
    Machine("dear-first-draft", 25.0, (1, 1.9, 1.95, 2.0, 2.05)),
    Machine("nearly-free", 8.0, (1, 1.04, 1.07, 1.1, 1.13, 1.16)),
)


@dataclass(frozen=True)
class BatchMachine:
    """The costs of batches on a simulated machine, in plain steps of one request."""

    name: str
    plain_ms: float
    free_rows: int  # which cost no more than one
    row: float  # each further one
    draft_pass: float
    draft_row: float
    sequence: float
    tile: int = 1  # rows are paid for in multiples of this

    def steps(self, work: Work) -> float:
        rows = -(-work.rows // self.tile) * self.tile
        drafting = work.passes * self.draft_pass + (work.draft_rows - work.passes) * self.draft_row
        target = 1 + max(0, rows - self.free_rows) * self.row
        return target + drafting + (work.sequences - 1) * self.sequence


# The first two follow SmolLM2 on two cores. The others are invented.
BATCH_MACHINES = (
    BatchMachine("cpu-135m", 6.5, 3, 0.21, 0.14, 0.03, 0.04),
    BatchMachine("cpu-1.7b", 70.0, 4, 0.19, 0.1, 0.02, 0.02),
    BatchMachine("wide-gpu", 10.0, 48, 0.02, 0.08, 0.002, 0.01),
    BatchMachine("tiled-gpu", 30.0, 8, 0.06, 0.1, 0.005, 0.03, tile=8),
)
BATCH_SIZES = (2, 4, 8, 16)
BATCH_DEPTH = 4

CODE = (0.92, 0.87, 0.86, 0.84, 0.82)
PROSE = (0.73, 0.59, 0.58, 0.55, 0.52)
WEAK = (0.46, 0.41, 0.42, 0.40, 0.40)
WORKLOADS = (
    Workload("code", [CODE]),
    Workload("prose", [PROSE]),
    Workload("weak", [WEAK]),
    Workload("broken", [(0.0,)]),
    Workload("alternating", [CODE, PROSE]),
    Workload("shifting", [CODE, WEAK, PROSE], stretch=700, reply_tokens=2000),
    Workload("long", [CODE, PROSE], stretch=2000, prompt_tokens=(200, 6000, 24_000)),
)


class Contest(BaseModel):
    """Tokens a second for one machine and workload."""

    machine: str
    workload: str
    fixed: list[float]
    policy: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def share_of_best(self) -> float:
        return self.policy / max(self.fixed)


def contest(machine: Machine, workload: Workload, tokens: int, seed: int = 0) -> Contest:
    depths = range(len(machine.round_cost))
    return Contest(
        machine=machine.name,
        workload=workload.name,
        fixed=[simulate(machine, workload, tokens, depth, seed) for depth in depths],
        policy=simulate(machine, workload, tokens, DepthController(depths[-1]), seed),
    )


def batch_contest(machine: BatchMachine, size: int, tokens: int, seed: int = 0) -> Contest:
    """Requests on code, prose and weak text, each of which writes `tokens` in all."""
    depths = range(BATCH_DEPTH + 1)
    return Contest(
        machine=machine.name,
        workload=f"{size} requests",
        fixed=[simulate_batch(machine, size, tokens, depth, seed) for depth in depths],
        policy=simulate_batch(machine, size, tokens, DepthController(BATCH_DEPTH), seed),
    )


class _Conditions:
    """How slow the machine truly is as the text goes on, and how its timings err."""

    def __init__(self, seed: str, tokens: int) -> None:
        self._random, self._noise, self._used = Random(seed), 0.0, set[int]()
        self._slowdowns: list[float] = []
        while len(self._slowdowns) <= tokens:
            for slowdown in 1, 1, NEIGHBOUR:
                self._slowdowns += [slowdown] * int(self._random.expovariate(1 / NEIGHBOUR_TOKENS))

    def slowdown(self, written: int) -> float:
        return self._slowdowns[written] * (1 + DRIFT * sin(2 * pi * written / DRIFT_TOKENS))

    def timing(self, seconds: float, rows: int) -> float:
        random = self._random
        fresh = random.gauss(0, NOISE * sqrt(1 - NOISE_MEMORY**2))
        self._noise = NOISE_MEMORY * self._noise + fresh
        seconds *= exp(self._noise) + TAIL * (random.paretovariate(TAIL_INDEX) - 1)
        seconds *= STALL if random.random() < STALL_CHANCE else 1
        seconds *= 1 if rows in self._used else FIRST_USE
        self._used.add(rows)
        return seconds


def _accepted(difficulty: Sequence[float], start: int, depth: int, chances: Sequence[float]) -> int:
    count = 0
    while count < depth and difficulty[start + count] < chances[min(count, len(chances) - 1)]:
        count += 1
    return count


def simulate(
    machine: Machine, workload: Workload, tokens: int, chooser: DepthController | int, seed: int = 0
) -> float:
    """Tokens a second under a controller or at a fixed depth."""
    text, conditions = (
        Random(f"{seed} {workload.name}"),
        _Conditions(f"{seed} {machine.name}", tokens),
    )
    difficulty = [text.random() for _ in range(tokens + len(machine.round_cost))]
    written, total_seconds = 0, 0.0
    for number, first in enumerate(range(0, tokens, workload.reply_tokens)):
        policy = chooser if isinstance(chooser, int) else chooser.start_request()
        prompt_tokens = workload.prompt_tokens[number % len(workload.prompt_tokens)]
        missed = 0
        while written < min(first + workload.reply_tokens, tokens):
            context = prompt_tokens + written - first
            depth = policy if isinstance(policy, int) else policy.choose(context)
            row = workload.acceptance[written // workload.stretch % len(workload.acceptance)]
            accepted = _accepted(difficulty, written, depth, row)
            steps = machine.round_cost[depth] + context * (STEP_PER_TOKEN + depth * DRAFT_PER_TOKEN)
            steps += CATCH_UP * missed if depth else UNPIPELINED * (missed == 0)
            seconds = steps * conditions.slowdown(written) * machine.plain_ms / 1000
            total_seconds += seconds
            written += accepted + 1
            missed = 0 if depth else missed + 1
            if not isinstance(policy, int):
                seen = conditions.timing(seconds, depth + 1)
                policy.observe(depth=depth, accepted=accepted, seconds=seen, context_tokens=context)
    return written / total_seconds


def simulate_batch(
    machine: BatchMachine, size: int, tokens: int, chooser: DepthController | int, seed: int = 0
) -> float:
    """Tokens a second in all, from `size` clients who each send a new request after a reply."""
    text, conditions = Random(f"{seed} {size}"), _Conditions(f"{seed} {machine.name}", tokens)
    difficulties = [[text.random() for _ in range(4 * tokens)] for _ in range(size)]
    written, total_seconds, reply_tokens, context = [0] * size, 0.0, 400, 400
    policies: dict[tuple[int, int], Policy] = {}
    while sum(written) < size * tokens:
        replies = [(client, count // reply_tokens) for client, count in enumerate(written)]
        if isinstance(chooser, int):
            counts, work = [chooser] * size, Work.at_depth(chooser, size)
        else:
            policies = {key: policies.get(key) or chooser.start_request() for key in replies}
            bids = [policy.head_bid(context, BATCH_DEPTH) for policy in policies.values()]
            counts, work, _ = chooser.allocator.allocate(bids, context).shares
        seconds = machine.steps(work) * conditions.slowdown(sum(written) // size)
        total_seconds += seconds * machine.plain_ms / 1000
        before = sum(written)
        for (client, reply), depth in zip(replies, counts, strict=True):
            chances = (CODE, PROSE, WEAK)[(client + reply) % 3]
            accepted = _accepted(difficulties[client], written[client], depth, chances)
            written[client] += accepted + 1
            if policy := policies.get((client, reply)):
                policy.learn_head(depth, accepted)
                policy.advance(accepted + 1, context)
        if not isinstance(chooser, int):
            seen = conditions.timing(seconds * machine.plain_ms / 1000, work.rows)
            chooser.allocator.observe(work, sum(written) - before - size, seen, context)
    return sum(written) / total_seconds

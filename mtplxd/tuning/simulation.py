"""Runs the controller on a simulated machine, beside every fixed depth on the same text.

The controller starts knowing nothing and sees timings with noise and stalls. Every contestant is
charged the true, drifting cost, so that the comparison itself is free of timing noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import pi, sin
from random import Random

from pydantic import BaseModel, computed_field

from mtplxd.controller import DepthController

NOISE = 0.1
STALL_CHANCE, STALL = 0.005, 5.0
FIRST_USE = 10.0  # the first round at a depth compiles its kernels
DRIFT, DRIFT_TOKENS = 0.2, 3000  # heat: amplitude and period
UNPIPELINED = 0.2  # extra plain steps for the first of a run of them
CATCH_UP = 0.003  # plain steps for each token that the head has missed
# Attention grows with the context, and more so in a round of many rows.
STEP_PER_TOKEN, DRAFT_PER_TOKEN = 1 / 20_000, 1 / 200_000


@dataclass(frozen=True)
class Machine:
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


# The first six follow users' public measurements and an early CPU trial, with some points
# interpolated. The rest are invented, to have shapes that those lack.
MACHINES = (
    Machine("cpu-135m", 19.1, (1, 1.15, 1.37, 1.53, 1.87, 2.22)),
    Machine("m5-max-27b-tuned", 41.0, (1, 1.2, 1.31, 1.4)),
    Machine("m5-max-27b-stock", 30.7, (1, 1.42, 1.9, 2.34)),
    Machine("m1-max-27b", 69.7, (1, 1.29, 1.8, 1.47)),
    Machine("moe-35b-a3b", 10.6, (1, 1.29, 1.75, 2.32)),
    Machine("moe-never-pays", 51.0, (1, 2.25, 3.4, 4.5)),
    Machine("gentle-slope", 5.0, (1, 1.14, 1.28, 1.42, 1.62, 1.77, 1.92)),
    Machine("cliff-after-3", 12.0, (1, 1.1, 1.2, 1.3, 2.3, 2.4, 2.5)),
    Machine("dear-first-draft", 25.0, (1, 1.9, 1.95, 2.0, 2.05)),
    Machine("nearly-free", 8.0, (1, 1.04, 1.07, 1.1, 1.13, 1.16)),
)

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


def simulate(
    machine: Machine, workload: Workload, tokens: int, chooser: DepthController | int, seed: int = 0
) -> float:
    """Tokens a second under a controller or at a fixed depth."""
    text, timing = Random(f"{seed} {workload.name}"), Random(f"{seed} {machine.name}")
    difficulty = [text.random() for _ in range(tokens + len(machine.round_cost))]
    written, total_seconds, used = 0, 0.0, set[int]()
    for number, first in enumerate(range(0, tokens, workload.reply_tokens)):
        policy = chooser if isinstance(chooser, int) else chooser.start_request()
        prompt_tokens = workload.prompt_tokens[number % len(workload.prompt_tokens)]
        missed = 0
        while written < min(first + workload.reply_tokens, tokens):
            context = prompt_tokens + written - first
            depth = policy if isinstance(policy, int) else policy.choose(context)
            row = workload.acceptance[written // workload.stretch % len(workload.acceptance)]
            accepted = 0
            while (
                accepted < depth
                and difficulty[written + accepted] < row[min(accepted, len(row) - 1)]
            ):
                accepted += 1
            steps = machine.round_cost[depth] + context * (STEP_PER_TOKEN + depth * DRAFT_PER_TOKEN)
            steps += CATCH_UP * missed if depth else UNPIPELINED * (missed == 0)
            heat = 1 + DRIFT * sin(2 * pi * written / DRIFT_TOKENS)
            seconds = steps * heat * machine.plain_ms / 1000
            total_seconds += seconds
            written += accepted + 1
            missed = 0 if depth else missed + 1
            if not isinstance(policy, int):
                seen = seconds * timing.lognormvariate(0, NOISE)
                seen *= STALL if timing.random() < STALL_CHANCE else 1
                seen *= 1 if depth in used else FIRST_USE
                used.add(depth)
                policy.observe(depth=depth, accepted=accepted, seconds=seen, context_tokens=context)
    return written / total_seconds

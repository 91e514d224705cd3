"""The simulated machines and workloads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mtplxd.controller.defaults import CHEAP_ROUNDS


@dataclass(frozen=True)
class Machine:
    """What the parts of a step cost on one machine, in milliseconds."""

    name: str
    rows: Mapping[int, float]  # the target's pass, by its rows; other counts lie on a line
    draft: float  # a pass of the drafter
    draft_row: float = 0.0  # each further sequence in that pass
    host: float = 0.0  # the Python time that an overlapped step hides
    wake: float = 0.0  # for each sequence of a head that has sat out some steps
    catch_up: float = 0.0  # for each token that a draft model has yet to prefill
    max_depth: int = 4
    has_margins: bool = False
    in_blocks: bool = False

    @classmethod
    def of_rounds(cls, name: str, plain: float, round_cost: Sequence[float]) -> "Machine":
        """A machine of which only a lone request's rounds are known, in plain steps by depth."""
        drafted = list(enumerate(round_cost))[1:]
        draft = max(0.0, min((cost - 1) / depth for depth, cost in drafted)) / 3
        rows = {depth + 1: plain * (cost - depth * draft) for depth, cost in enumerate(round_cost)}
        return cls(name, rows, plain * draft, max_depth=len(drafted))


@dataclass(frozen=True)
class Workload:
    """Replies that take each row of `acceptance` (by depth) in turn."""

    name: str
    acceptance: Sequence[Sequence[float]]
    repeat_tokens: float = 3.0  # the mean length of a run that repeats earlier text
    prompt_tokens: int = 100


# Fitted to what `benchmarks/steps.py` recorded of SmolLM2 on two cores.
_135M = {1: 9.6, 2: 10.2, 4: 11.9, 6: 15.9, 8: 19.5, 16: 37.3, 32: 67.2, 48: 94.5}
_1_7B = {1: 88.0, 4: 90.0, 8: 113.0, 16: 189.0}
RECORDED = (
    Machine("cpu-135m", _135M, 0.6, 0.2, host=1.4, wake=1.9, max_depth=6, has_margins=True),
    Machine("cpu-1.7b", _1_7B, 8.5, 2.4, host=2.0, catch_up=1.1, max_depth=6, has_margins=True),
)
# The first five follow users' public measurements, with some points interpolated.
MACHINES = (
    *RECORDED,
    Machine.of_rounds("m5-max-27b-stock", 30.7, (1, 1.42, 1.9, 2.34)),
    Machine.of_rounds("m5-ultra-cheap-rows", 20.0, CHEAP_ROUNDS[:7]),
    Machine.of_rounds("m1-max-27b", 69.7, (1, 1.29, 1.8, 1.47)),
    Machine.of_rounds("moe-35b-a3b", 10.6, (1, 1.29, 1.75, 2.32)),
    Machine.of_rounds("moe-never-pays", 51.0, (1, 2.25, 3.4, 4.5)),
    Machine.of_rounds("cliff-after-3", 12.0, (1, 1.1, 1.2, 1.3, 2.3, 2.4)),
)
# The GPUs are invented.
_TILES = {1: 30.0, 8: 30.0, 9: 44.0, 16: 44.0, 17: 58.0, 24: 58.0, 25: 72.0, 32: 72.0, 64: 130.0}
BATCH_MACHINES = (
    *RECORDED,
    Machine("wide-gpu", {1: 10.0, 48: 11.0, 128: 27.0}, 0.8, 0.02, host=3.0, wake=0.3),
    Machine("tiled-gpu", _TILES, 3.0, 0.15, host=5.0, wake=0.5),
)
BATCH_SIZES = (2, 4, 8, 16)

CODE = (0.92, 0.87, 0.86, 0.84, 0.82)
PROSE = (0.73, 0.59, 0.58, 0.55, 0.52)
WEAK = (0.46, 0.41, 0.42, 0.40, 0.40)
WORKLOADS = (
    Workload("code", [CODE]),
    Workload("prose", [PROSE]),
    Workload("weak", [WEAK]),
    Workload("broken", [(0.0,)]),
    Workload("mixed", [CODE, WEAK, PROSE]),
    Workload("edits", [CODE], repeat_tokens=40, prompt_tokens=600),
)
BATCH_WORKLOAD = Workload("chat", [WEAK, PROSE])

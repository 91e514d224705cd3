"""Where the controller starts on a machine that has not been tuned, and what memory allows."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Literal

from mtplxd.host.hardware import Hardware
from mtplxd.schema.controls import DepthSource
from mtplxd.schema.model import Backend, ModelInfo

_ROW_SHARE = 0.7  # of a draft's cost is the target's row, which an n-gram draft costs too
_BLOCK_COST = 0.25  # a block drafter's pass, in plain steps


@dataclass(frozen=True)
class Start:
    """What is known before the first round, from a tuned profile or the hardware table."""

    depth: int = 2
    source: DepthSource = "model"
    plain_seconds: float = 0.02
    round_cost: Sequence[float] = (1.0, 1.2)  # by depth, in plain steps; continued in a line
    acceptance: Sequence[float] = (0.7,)
    ruled_out: frozenset[int] = frozenset()
    in_blocks: bool = False  # The drafter costs the same at any depth.

    def cost(self, depth: int, ngram_drafts: int, sequences: int) -> float:
        """A guess at a step's cost, in plain steps of a lone request."""
        known, last = self.round_cost, len(self.round_cost) - 1
        slope = max(0.02, (known[last] - known[0]) / last)
        lone = known[min(depth, last)] + slope * max(0, depth - last)
        row = min(_ROW_SHARE * slope, 0.5)  # Rows that are thought too dear would never be timed.
        if self.in_blocks and depth and self.source != "tuned":  # The table is of heads.
            lone = 1 + _BLOCK_COST + row * depth
        return lone + row * ((sequences - 1) * (depth + 1) + ngram_drafts)


@dataclass(frozen=True)
class HardwareClass:
    """The starting depth and the costs that are assumed for a kind of machine."""

    backend: Backend
    chip: str  # a regular expression
    depth: int
    round_cost: tuple[float, ...]  # by depth from 0, in plain steps
    evidence: Literal["measured", "public report", "assumed"]
    most_gib: float = inf


# A pass of 1 to 8 rows on MLX's kernels for several rows, from a report on an M5 Ultra that
# gives 2, 3, 4 and 8. A draft of Qwen3.5-4B reads a fifteenth of the bytes of a plain step.
CHEAP_ROWS = (1, 1.07, 1.26, 1.17, 1.17, 1.18, 1.18, 1.18)
CHEAP_ROUNDS = tuple(round(rows + depth / 15, 2) for depth, rows in enumerate(CHEAP_ROWS))

# The first match wins. The M1's report is of a 27B model, on the kernels before those.
HARDWARE_CLASSES = (
    HardwareClass("metal", "M5 (Max|Ultra)", 3, CHEAP_ROUNDS, "public report"),
    HardwareClass("metal", "M1 Max", 3, (1, 1.29, 1.8, 1.47), "public report"),
    HardwareClass("metal", r"M\d+ (Pro|Max|Ultra)", 2, (1, 1.25), "assumed"),
    HardwareClass("metal", "Apple", 1, (1, 1.35), "assumed", most_gib=16),
    HardwareClass("cuda", "", 3, (1, 1.2), "assumed"),
    HardwareClass("cpu-native", "", 3, (1, 1.2, 1.37, 1.6, 1.9), "measured"),
    HardwareClass("cpu-stock", "", 1, (1, 1.9), "assumed"),
)

# A generous guess at what one more row of a pass needs: float32 copies of its logits for the
# sampler, and its attention scores in one layer.
_BYTES_PER_LOGIT = 8 * 4
_BYTES_PER_CONTEXT_TOKEN = 128 * 4
_SHARE_FOR_DRAFTS = 0.25  # of free memory; the caches need the rest


def hardware_class(hardware: Hardware) -> HardwareClass | None:
    for row in HARDWARE_CLASSES:
        fits = hardware.memory_bytes <= row.most_gib * 2**30
        if row.backend == hardware.backend and re.search(row.chip, hardware.chip) and fits:
            return row
    return None


def memory_cap(info: ModelInfo, free_bytes: int) -> Callable[[int], int]:
    """The most drafts that fit in memory, by length of context."""
    room, logits = int(free_bytes * _SHARE_FOR_DRAFTS), info.vocab_size * _BYTES_PER_LOGIT
    return lambda context_tokens: room // (logits + context_tokens * _BYTES_PER_CONTEXT_TOKEN)

"""Where the controller starts on a machine that has not been tuned, and what memory allows."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Literal

from mtplxd.host.hardware import Hardware
from mtplxd.schema.model import Backend, ModelInfo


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

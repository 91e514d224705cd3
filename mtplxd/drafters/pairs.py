"""The drafters that are published apart from their targets, by the target's base name."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mtplxd.checkpoints import hub
from mtplxd.checkpoints.config import Config, text_config
from mtplxd.drafters import draft_model
from mtplxd.drafters.dflash.dflash import DFLASH
from mtplxd.drafters.dflash.dflash2 import DFLASH2
from mtplxd.drafters.dflash.dspark import DSPARK
from mtplxd.drafters.eagle3 import EAGLE3
from mtplxd.drafters.family import Family
from mtplxd.drafters.mtp.gemma4 import GEMMA4
from mtplxd.drafters.mtp.qwen import QWEN3_5
from mtplxd.models.backend import current_backend

_SMALL = draft_model.FAMILY
_GEMMA4 = r"gemma-4-(E2B|E4B|12B|26B-A4B|31B)-it"
# The best for a target comes first. `{}` is the target's part as the pattern spells it.
_PAIRS = (
    (
        r"(Qwen3\.5-4B|Qwen3\.5-9B|Qwen3\.6-27B|Qwen3\.6-35B-A3B|Qwen3\.8-27B)",
        "mlx-community/{}-MTP-4bit",
        QWEN3_5,
    ),
    (_GEMMA4 + "-qat", "mlx-community/gemma-4-{}-it-qat-assistant-4bit", GEMMA4),
    (_GEMMA4 + "(?:-qat)?", "google/gemma-4-{}-it-assistant", GEMMA4),
    (r"Qwen3\.8-27B", "z-lab/Qwen3.8-27B-DFlash2", DFLASH2),
    (r"Qwen3\.5-(4B|9B|27B|35B-A3B|122B-A10B|397B-A17B)", "z-lab/Qwen3.5-{}-DFlash", DFLASH),
    (r"Qwen3\.6-(27B|35B-A3B)", "z-lab/Qwen3.6-{}-DFlash", DFLASH),
    (r"Qwen3-(Coder-30B-A3B|Coder-Next)(?:-Instruct)?", "z-lab/Qwen3-{}-DFlash", DFLASH),
    (r"gpt-oss-(20b|120b)", "z-lab/gpt-oss-{}-DFlash", DFLASH),
    (r"Qwen3-(4b|8b|14b)", "deepseek-ai/dspark_qwen3_{}_block7", DSPARK),
    (r"Qwen3-(4B|8B)", "z-lab/Qwen3-{}-DFlash-b16", DFLASH),
    (r"(?:Meta-)?Llama-3\.1-8B-Instruct", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat", DFLASH),
    (
        r"(Qwen3-8B|Qwen3-32B|Qwen3-30B-A3B|Qwen3-30B-A3B-Thinking-2507)",
        "RedHatAI/{}-speculator.eagle3",
        EAGLE3,
    ),
    (r"(?:Meta-)?(Llama-3\.1-8B-Instruct|gpt-oss-20b)", "RedHatAI/{}-speculator.eagle3", EAGLE3),
    # The smallest of a family, where that is small enough to pay. Llama and Gemma are gated at
    # their publishers.
    (r"SmolLM2-(?:360M|1\.7B)(-Instruct|)", "HuggingFaceTB/SmolLM2-135M{}", _SMALL),
    (r"Qwen2\.5(-Coder|)-(?:3|7|14|32|72)B(-Instruct|)", "Qwen/Qwen2.5{}-0.5B{}", _SMALL),
    (r"Qwen3-(?:4|8|14|32)B(?:-(?:Instruct|Thinking)-2507)?", "Qwen/Qwen3-0.6B", _SMALL),
    (
        r"(?:Meta-)?Llama-3(?:\.[13])?-(?:8|70)B-Instruct",
        "mlx-community/Llama-3.2-1B-Instruct-8bit",
        _SMALL,
    ),
    (r"gemma-3-(?:text-)?4b-it(?:-qat)?", "mlx-community/gemma-3-270m-it-8bit", _SMALL),
    (r"gemma-3-(?:text-)?(?:12|27)b-it(?:-qat)?", "mlx-community/gemma-3-1b-it-8bit", _SMALL),
)
# What conversions add to a name. Any quantization of a target takes the same drafter.
_PACKING = re.compile(
    r"(?:[-_](?:mlx|\d-?bits?|b?f(?:p|loat)?(?:8|16|32)|(?:mx|nv)fp\d|o?q\d(?:e|_0)?|int\d|gs\d+"
    r"|[ad]wq|optiq|ud|unquantized|mixed[-_]\d[-_]\d(?:bit)?))+$",
    re.IGNORECASE,
)
_EXPERTS = re.compile(r"\.(experts|switch_mlp)\.")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_CARD_BYTES = 4096


class Pair(NamedTuple):
    """A drafter's hub id, and its family."""

    drafter: str
    family: Family


def known_drafters(*names: str) -> list[Pair]:
    """The drafters, best first, of the first of these ids or folders that has any."""
    for name in map(base_name, names):
        if found := [
            Pair(drafter.format(*(_spelled(part, pattern) for part in match.groups())), family)
            for pattern, drafter, family in _PAIRS
            if (match := re.fullmatch(pattern, name, re.IGNORECASE))
        ]:
            return found
    return []


def drafters_for(names: Sequence[str], config: Config, tensors: Mapping[str, int]) -> list[Pair]:
    """A target's known drafters, or else the general one. `tensors` are bytes by name or file."""
    text = text_config(config)
    packing = config.get("quantization") or config.get("quantization_config")
    bits = (packing or {}).get("bits") or (4 if packing else 16)
    experts = next(filter(None, map(text.get, _EXPERT_COUNTS)), 1)
    active = (text.get("num_experts_per_tok") or experts) / experts if type(experts) is int else 1
    nbytes = sum(size * (active if _EXPERTS.search(name) else 1) for name, size in tensors.items())
    may_pay = nbytes * 8 / bits >= current_backend().least_to_draft_for
    return known_drafters(*names) or [Pair(hub.CPU_MODEL, _SMALL)] * may_pay


def names_of(name: str, folder: Path, config: Config) -> list[str]:
    """What a checkpoint is called, then what its config and its card say that it was made from."""
    names = [name, folder.name, str(config.get("_name_or_path", ""))]
    if (card := folder / "README.md").is_file():
        with suppress(OSError), card.open(encoding="utf-8", errors="replace") as stream:
            names += re.findall(r"(?m)^base_model:[\s\-\[\"']*([\w./-]+)", stream.read(_CARD_BYTES))
    return list(map(base_name, names))


def base_name(name: str) -> str:
    """A model's name without its owner, revision and packing."""
    # A folder of the Hugging Face cache spells out its repository.
    if cached := re.search(r"/models--[^/]+?--([^/]+)/snapshots/", name):
        name = cached[1]
    else:
        name = name.rstrip("/").rpartition("/")[2].partition("@")[0].rpartition("--")[2]
    return _PACKING.sub("", name[:255])


def _spelled(part: str, pattern: str) -> str:
    spelling = pattern.replace("\\", "")
    start = spelling.lower().index(part.lower())
    return spelling[start : start + len(part)]

"""Prefill and decode speed and peak memory at one length of prompt, with the head and without."""

from dataclasses import replace
from statistics import median

from pydantic import BaseModel

from mtplxd.tuning.harness import HEADLESS, POLICY, Bench, Progress, Variant
from mtplxd.tuning.measurement import Measurement, paired_ratio
from mtplxd.tuning.prompts import CODE


class Side(BaseModel):
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    peak_bytes: int  # of MLX's arrays, with the weights of the target and the head on both sides


class PrefillRow(BaseModel):
    prompt_tokens: int
    without_head: Side
    with_head: Side | None
    prefill_ratio: float | None


def prefill_row(
    bench: Bench, length: int, *, repeats: int, max_tokens: int, progress: Progress | None = None
) -> PrefillRow:
    variants: list[Variant] = [HEADLESS, POLICY] if bench.info.head else [HEADLESS]
    prompt = replace(CODE[0], context_tokens=length)
    found = bench.measure(
        variants,
        [prompt],
        repeats=repeats,
        max_tokens=max_tokens,
        ignore_eos=True,
        progress=progress,
    )
    plain, drafted = found[HEADLESS.name], found.get(POLICY.name)
    return PrefillRow(
        prompt_tokens=len(plain.runs[0].request.prompt),
        without_head=_side(plain),
        with_head=_side(drafted) if drafted else None,
        prefill_ratio=paired_ratio(drafted.prefill_speeds, plain.prefill_speeds)
        if drafted
        else None,
    )


def _side(found: Measurement) -> Side:
    return Side(
        prefill_tokens_per_second=median(found.prefill_speeds),
        decode_tokens_per_second=found.speed,
        peak_bytes=found.peak_bytes,
    )

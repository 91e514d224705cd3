"""Checks exactness, acceptance, speed and memory on the user's own machine and model."""

import platform
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Literal

import mlx.core as mx
from pydantic import BaseModel, computed_field
from rich.filesize import decimal

from mtplxd import __version__
from mtplxd.engine.kv import memory
from mtplxd.engine.request import Request
from mtplxd.errors import printable
from mtplxd.host.hardware import detect
from mtplxd.host.terminal import percent
from mtplxd.loader.loading import load_model
from mtplxd.models.protocols import ForwardBatch, LoadedModel, Span
from mtplxd.schema.model import ModelInfo
from mtplxd.settings import Settings
from mtplxd.telemetry import MISMATCH_ACCEPTANCE
from mtplxd.tuning.harness import NO_DRAFTER, Bench, Load, fixed, open_bench
from mtplxd.tuning.prompts import CODE, PROSE
from mtplxd.tuning.quality import Quality, judge_quality
from mtplxd.tuning.timing import interleaved, seconds_of
from mtplxd.tuning.tune import Comparison, Row, compare_depths, decide, depth_table

_MOST_ROWS, _ROW_CONTEXT_TOKENS, _ROW_REPEATS = 8, 64, 5


@dataclass(frozen=True)
class Check:
    """One finding of the self-test."""

    name: str
    status: Literal["ok", "note", "failed"]
    detail: str


class SelfTest(BaseModel):
    """The report of the self-test."""

    software: str
    hardware: str
    model: ModelInfo
    rows: list[Row]
    row_seconds: list[float]  # of a pass of 1, 2, ... rows
    checks: list[Check]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    def text(self) -> str:
        """A block of Markdown to paste into an issue. It holds no prompt and no reply."""
        info = self.model
        about = [
            f"mtplxd self-test: {'passed' if self.passed else 'FAILED'}",
            f"software  {self.software}",
            f"hardware  {self.hardware}",
            f"model     {info.id} ({info.family}, {info.quantization})",
            f"head      {info.head or 'none'}",
        ]
        checks = [f"{check.status:<7}{check.name:<12}{check.detail}" for check in self.checks]
        shown = "\n".join(map(printable, about)).replace(f"{Path.home()}/", "~/")
        parts = [shown, depth_table(self.rows) if self.rows else "", "\n".join(checks)]
        return "```text\n" + "\n\n".join(filter(None, parts)) + "\n```"


def self_test(settings: Settings, load: Load = load_model, max_tokens: int = 96) -> SelfTest:
    """Nothing is stored. Raises ModelError if the model does not load."""
    with open_bench(settings, 2, max_tokens, load) as bench:
        info, prompts, seconds = bench.info, [CODE[0], PROSE[0]], _row_seconds(bench.model)
        if info.depths.maximum:
            depths = [1, info.depths.default, info.depths.maximum]
            comparison = compare_depths(bench, depths, prompts, "self-test")
            rows, checks = comparison.rows, _drafting(comparison)
        else:
            (plain,) = bench.measure([NO_DRAFTER], prompts)
            detail = f"none, so {plain.speed:.1f} t/s; see `mtplxd inspect`"
            rows, checks = [], [Check("head", "note", detail)]
        checks += [_row_costs(seconds), _batching(bench, max_tokens // 2), _prefill_peak(bench)]
    return SelfTest(
        software=f"mtplxd {__version__}, mlx {version('mlx')}, mlx-lm {version('mlx-lm')}, "
        f"Python {platform.python_version()}, {platform.platform(terse=True)}",
        hardware=str(detect(info.backend)),
        model=info,
        rows=rows,
        row_seconds=seconds,
        checks=checks,
    )


def _row_seconds(model: LoadedModel) -> list[float]:
    """The time of a target pass and its logits by its rows, which decides how far drafting pays."""
    target, cache = model.target, model.target.new_cache()
    context = min(_ROW_CONTEXT_TOKENS, model.info.context_length - _MOST_ROWS)
    tokens = mx.arange(1, context + 1, dtype=mx.int32) % model.info.vocab_size
    mx.eval(target.forward(ForwardBatch.appending([Span(cache, context)], tokens)), cache.arrays())

    def timed(rows: int, _: int) -> float:
        batch = ForwardBatch.appending([Span(cache, rows, True)], tokens[:rows])
        seconds = seconds_of(lambda: mx.eval(target.logits(target.forward(batch))))
        cache.rollback(rows)
        return seconds

    found = interleaved(timed, range(1, _MOST_ROWS + 1), range(1 + _ROW_REPEATS))
    return [median(seconds[1:]) for seconds in found.values()]  # A first use may compile.


def _row_costs(seconds: list[float]) -> Check:
    ratios = " ".join(f"{each / seconds[0]:.2f}" for each in seconds)
    detail = f"1 to {len(seconds)} cost {ratios}, in passes of {1000 * seconds[0]:.1f} ms"
    return Check("rows", "ok", detail)


def _batching(bench: Bench, max_tokens: int) -> Check:
    """Compares requests that share their passes, and draft, with each of them alone and plain."""
    prompts = [*CODE[:2], *PROSE[:2]]
    requests = [bench.request(prompt, max_tokens, seed) for seed, prompt in enumerate(prompts)]
    alone = [bench.run(fixed(0), request) for request in requests]
    together = bench.run_together(fixed(bench.info.depths.default), requests)
    check = _same_text("batching", {judge_quality(bench, together, alone)}, "batching")
    return replace(check, detail=f"{len(requests)} at once: {check.detail}")


def _prefill_peak(bench: Bench) -> Check:
    """Compares the memory that a prompt of two chunks takes with what the engine expects."""
    model, plan = bench.model, bench.memory_plan
    chunk = model.backend.most_chunk
    length = min(2 * chunk, plan.most_tokens - 1)
    pass_bytes = min(plan.pass_bytes, model.footprint.bytes_at(chunk, length))
    allowed = model.cache_bytes(length + 1) + pass_bytes
    request = Request("self-test", [token % 200 + 2 for token in range(length)], max_tokens=1)
    before = memory.in_use()
    peak = bench.run(fixed(0), request).peak_bytes - before
    detail = f"{length:,} tokens took {decimal(peak)} of the {decimal(allowed)} planned"
    if peak > allowed:
        return Check("memory", "failed", f"{detail}; please report this")
    return Check("memory", "ok", detail)


def _same_text(name: str, qualities: set[Quality], suspect: str) -> Check:
    if "failed" in qualities:
        return Check(name, "failed", f"{suspect} changed the text; please report this")
    degree = "up to rounding at a near tie" if "near tie" in qualities else "token for token"
    return Check(name, "ok", f"the text is plain decoding's, {degree}")


def _drafting(comparison: Comparison) -> list[Check]:
    drafted = comparison.rows[1:]
    exactness = _same_text("exactness", {row.quality for row in drafted}, "drafting")

    by_depth = ", ".join(map(percent, comparison.acceptance))
    acceptance = Check("acceptance", "ok", f"by depth: {by_depth}")
    if (first := sum(comparison.acceptance[:1])) < MISMATCH_ACCEPTANCE:
        detail = f"{first:.0%} of first drafts; the drafter does not match this model"
        acceptance = Check("acceptance", "failed", detail)

    best = max(drafted, key=lambda row: row.gain)
    verdict = decide(comparison.rows, comparison.noise)
    detail = f"{best.gain:.2f}× at D{best.depth}, with timing noise of {comparison.noise:.0%}"
    if verdict.why_inconclusive:
        detail = f"inconclusive: {verdict.why_inconclusive}"
    elif not verdict.depth:
        detail += "; where drafting does not pay, the policy decodes plainly"
    return [exactness, acceptance, Check("speed-up", "ok" if verdict.depth else "note", detail)]

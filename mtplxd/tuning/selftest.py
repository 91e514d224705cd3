"""Checks exactness, acceptance, speed and memory on the user's own machine and model."""

import platform
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
from pydantic import BaseModel, computed_field

from mtplxd import __version__
from mtplxd.engine.kv import memory
from mtplxd.engine.request import Request
from mtplxd.errors import printable
from mtplxd.host.hardware import detect
from mtplxd.loader.loading import load_model
from mtplxd.models.protocols import LoadedModel
from mtplxd.schema.model import ModelInfo
from mtplxd.settings import Settings
from mtplxd.telemetry.recorder import MISMATCH_ACCEPTANCE
from mtplxd.tuning.display import depth_table, percent, progress_bar
from mtplxd.tuning.harness import HEADLESS, Bench, Load, fixed, open_bench
from mtplxd.tuning.measurement import Measurement, Run
from mtplxd.tuning.prompts import CODE, PROSE
from mtplxd.tuning.quality import judge_quality
from mtplxd.tuning.row_costs import row_seconds
from mtplxd.tuning.tune import Comparison, compare_depths
from mtplxd.tuning.verdict import Quality, Row, decide


class Check(BaseModel):
    name: str
    status: str  # ok, note or failed
    detail: str


class SelfTest(BaseModel):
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
    seconds: list[float] = []
    length = allowed = 0

    def load_and_time(settings: Settings) -> LoadedModel:
        nonlocal length, allowed
        model = load(settings)
        model.backend.limit_memory()
        seconds[:] = row_seconds(model)
        length, allowed = _planned_prefill(model)
        return model

    with open_bench(settings, load_and_time) as bench, progress_bar("self-test") as progress:
        info, prompts = bench.info, [CODE[0], PROSE[0]]
        if info.depths.maximum:
            depths = [1, info.depths.default, info.depths.maximum]
            comparison = compare_depths(
                bench, depths, prompts, repeats=2, max_tokens=max_tokens, progress=progress
            )
            rows, checks = comparison.rows, _checks(comparison)
        else:
            found = bench.measure([HEADLESS], prompts, repeats=1, max_tokens=max_tokens)
            detail = f"none, so {found[HEADLESS.name].speed:.1f} t/s; see `mtplxd inspect`"
            rows, checks = [], [Check(name="head", status="note", detail=detail)]
        checks += [_row_costs(seconds), _batching(bench, max_tokens // 2)]
        checks.append(_prefill_peak(bench, length, allowed))
    return SelfTest(
        software=f"mtplxd {__version__}, mlx {version('mlx')}, mlx-lm {version('mlx-lm')}, "
        f"Python {platform.python_version()}, {platform.platform(terse=True)}",
        hardware=str(detect(info.backend)),
        model=info,
        rows=rows,
        row_seconds=seconds,
        checks=checks,
    )


def _row_costs(seconds: list[float]) -> Check:
    ratios = " ".join(f"{each / seconds[0]:.2f}" for each in seconds)
    detail = f"1 to {len(seconds)} cost {ratios}, in passes of {1000 * seconds[0]:.1f} ms"
    return Check(name="rows", status="ok", detail=detail)


def _batching(bench: Bench, max_tokens: int) -> Check:
    """Requests that share their passes, and draft, against each of them alone and plain."""
    prompts = [*CODE[:2], *PROSE[:2]]
    requests = [bench.request(prompt, max_tokens, seed) for seed, prompt in enumerate(prompts)]
    alone = [bench.run(fixed(0), request) for request in requests]
    together = bench.run_together(fixed(bench.info.depths.default), requests)
    batched, plain = (
        Measurement([[Run(*each, 0) for each in zip(requests, replies, strict=True)]])
        for replies in (together, alone)
    )
    status, detail = _sameness({judge_quality(bench, batched, plain)}, "batching")
    return Check(name="batching", status=status, detail=f"{len(requests)} at once: {detail}")


def _planned_prefill(model: LoadedModel) -> tuple[int, int]:
    """The length of a prompt of some chunks, and the bytes that the plan expects it to take."""
    plan, chunk = (
        memory.plan_memory(model, memory.usable(model.backend.capacity()), 0),
        model.backend.most_chunk,
    )
    length = min(2 * chunk, plan.most_tokens - 1)
    reading = min(plan.pass_bytes, model.footprint.bytes_at(chunk, length))
    return length, model.cache_bytes(length + 1) + reading


def _prefill_peak(bench: Bench, length: int, allowed: int) -> Check:
    prompt = [token % 200 + 2 for token in range(length)]
    before = memory.in_use()
    mx.reset_peak_memory()
    bench.run(fixed(0), Request("self-test", prompt, max_tokens=1))
    peak = mx.get_peak_memory() - before
    detail = f"{length:,} tokens took {peak / 1e6:,.1f} MB of the {allowed / 1e6:,.1f} planned"
    if peak > allowed:
        return Check(name="memory", status="failed", detail=f"{detail}; please report this")
    return Check(name="memory", status="ok", detail=detail)


def _sameness(qualities: set[Quality], suspect: str) -> tuple[str, str]:
    if "failed" in qualities:
        return "failed", f"{suspect} changed the text; please report this"
    degree = "up to rounding at a near tie" if "near tie" in qualities else "token for token"
    return "ok", f"the text is plain decoding's, {degree}"


def _checks(comparison: Comparison) -> list[Check]:
    drafted = comparison.rows[1:]
    exactness = _sameness({row.quality for row in drafted}, "drafting")

    acceptance = "ok", "by depth: " + ", ".join(map(percent, comparison.acceptance))
    if (first := sum(comparison.acceptance[:1])) < MISMATCH_ACCEPTANCE:
        acceptance = "failed", f"{first:.0%} of first drafts; the head does not match this model"

    best = max(drafted, key=lambda row: row.gain)
    gain = f"{best.gain:.2f}× at D{best.depth}, with timing noise of {comparison.noise:.0%}"
    verdict = decide(comparison.rows, comparison.noise)
    if verdict.doubt:
        speed = "note", f"inconclusive: {verdict.doubt}"
    elif verdict.depth:
        speed = "ok", gain
    else:
        speed = "note", f"{gain}; where drafting does not pay, the policy decodes plainly"

    found = {"exactness": exactness, "acceptance": acceptance, "speed-up": speed}
    return [Check(name=name, status=status, detail=text) for name, (status, text) in found.items()]

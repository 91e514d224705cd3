"""Checks exactness, the head's acceptance and the speed-up on the user's own machine and model."""

import platform
from importlib.metadata import version
from pathlib import Path

from pydantic import BaseModel, computed_field

from mtplxd import __version__
from mtplxd.errors import printable
from mtplxd.host.hardware import detect
from mtplxd.models.loading import load_model
from mtplxd.schema.model import ModelInfo
from mtplxd.settings import Settings
from mtplxd.telemetry.recorder import MISMATCH_ACCEPTANCE
from mtplxd.tuning.display import depth_table, percent, progress_bar
from mtplxd.tuning.harness import HEADLESS, Load, open_bench
from mtplxd.tuning.prompts import CODE, PROSE
from mtplxd.tuning.tune import Comparison, compare_depths
from mtplxd.tuning.verdict import Row, decide


class Check(BaseModel):
    name: str
    status: str  # ok, note or failed
    detail: str


class SelfTest(BaseModel):
    software: str
    hardware: str
    model: ModelInfo
    rows: list[Row]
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
    with open_bench(settings, load) as bench, progress_bar("self-test") as progress:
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
    return SelfTest(
        software=f"mtplxd {__version__}, mlx {version('mlx')}, mlx-lm {version('mlx-lm')}, "
        f"Python {platform.python_version()}, {platform.platform(terse=True)}",
        hardware=str(detect(info.backend)),
        model=info,
        rows=rows,
        checks=checks,
    )


def _checks(comparison: Comparison) -> list[Check]:
    drafted = comparison.rows[1:]
    qualities = {row.quality for row in drafted}
    if "failed" in qualities:
        exactness = "failed", "drafting changed the text; please report this"
    elif "near tie" in qualities:
        exactness = "ok", "the text is plain decoding's, up to rounding at a near tie"
    else:
        exactness = "ok", "the text is plain decoding's, token for token"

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

"""The figures that follow from a variant's timed replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log, sqrt
from statistics import fmean, median, stdev

from mtplxd.engine.collector import Completion
from mtplxd.engine.request import Request, Round


@dataclass(frozen=True)
class Run:
    request: Request
    completion: Completion
    peak_bytes: int

    @property
    def decoded(self) -> int:
        """The tokens that rounds wrote. The first comes from prefill, and an end token counts."""
        return len(self.completion.tokens) - (self.completion.outcome.finish_reason != "stop")

    @property
    def seconds(self) -> float:
        rate = self.completion.outcome.timings.decode_tokens_per_second
        return self.decoded / rate if rate else 0.0


@dataclass(frozen=True)
class Measurement:
    repeats: list[list[Run]]  # each has one run for each prompt

    @property
    def runs(self) -> list[Run]:
        return [run for repeat in self.repeats for run in repeat]

    @property
    def decoded(self) -> int:
        return min(sum(run.decoded for run in repeat) for repeat in self.repeats)

    @property
    def speeds(self) -> list[float]:
        """Tokens decoded each second, in each repeat."""
        return [
            sum(run.decoded for run in repeat) / sum(run.seconds for run in repeat)
            for repeat in self.repeats
        ]

    @property
    def speed(self) -> float:
        return median(self.speeds)

    @property
    def spread(self) -> float | None:
        """The standard deviation of the repeats' speeds, as a share of their mean."""
        speeds = self.speeds
        return stdev(speeds) / fmean(speeds) if len(speeds) > 1 else None

    @property
    def prefill_speeds(self) -> list[float]:
        return [run.completion.outcome.timings.prefill_tokens_per_second for run in self.runs]

    @property
    def peak_bytes(self) -> int:
        """The most that MLX's arrays took at once, the weights included."""
        return max(run.peak_bytes for run in self.runs)

    @property
    def rounds(self) -> list[Round]:
        return [each for run in self.runs for each in run.completion.rounds]

    @property
    def round_seconds(self) -> float:
        """A whole round: drafting, verifying, sampling and repair."""
        return median(each.seconds for each in self.rounds)

    @property
    def tokens_per_round(self) -> float:
        return fmean(each.accepted + 1 for each in self.rounds)

    @property
    def mean_depth(self) -> float:
        return fmean(each.depth for each in self.rounds)

    @property
    def acceptance(self) -> float | None:
        """The share of all drafts that were accepted."""
        return (self.tokens_per_round - 1) / self.mean_depth if self.mean_depth else None


def paired_ratio(values: Sequence[float], baselines: Sequence[float]) -> float:
    """The median ratio of figures that were measured side by side."""
    return median(value / baseline for value, baseline in zip(values, baselines, strict=True))


def acceptance_by_depth(rounds: Sequence[Round]) -> list[float]:
    """Each draft's chance given that those before it were accepted, as far as any was tried."""
    chances: list[float] = []
    while tried := [r for r in rounds if r.depth > len(chances) <= r.accepted]:
        chances.append(fmean(each.accepted > len(chances) for each in tried))
    return chances


def noise_band(speeds: Sequence[Sequence[float]]) -> float:
    """The share by which two variants' speeds may differ by chance, from two repeats or more.

    What slows a whole repeat slows each variant in it, so that is taken out first.
    """
    logs = [[log(speed) for speed in variant] for variant in speeds]
    repeat_means = [fmean(repeat) for repeat in zip(*logs, strict=True)]
    squares = 0.0
    for variant in logs:
        offsets = [value - mean for value, mean in zip(variant, repeat_means, strict=True)]
        squares += sum((offset - fmean(offsets)) ** 2 for offset in offsets)
    freedom = (len(logs) - 1) * (len(repeat_means) - 1)
    student = 2 + 3 / freedom  # near the 95% point of Student's t, from 3 degrees of freedom
    return student * sqrt(2 * squares / freedom / len(repeat_means))

"""Whether drafting wrote plain decoding's tokens, or parted from them only at a near tie."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mtplxd.schema.model import ModelInfo
from mtplxd.tuning.harness import Bench, fixed
from mtplxd.tuning.measurement import Measurement, Run
from mtplxd.tuning.verdict import Quality


def judge_quality(bench: Bench, drafted: Measurement, plain: Measurement) -> Quality:
    # Repeats write the same text, so each way of parting is looked into once.
    partings = {
        (tuple(mine.completion.tokens), tuple(theirs.completion.tokens)): theirs
        for mine, theirs in zip(drafted.runs, plain.runs, strict=True)
        if mine.completion.tokens != theirs.completion.tokens
    }
    if not partings:
        return "exact"
    excused = all(_is_near_tie(bench, run, tokens) for (tokens, _), run in partings.items())
    return "near tie" if excused else "failed"


def _is_near_tie(bench: Bench, plain: Run, drafted: Sequence[int]) -> bool:
    """Whether plain decoding picks the other token too, once it is nudged by a rounding error.

    Asking the engine covers every temperature, and ties at the edge of top-k or top-p.
    """
    written = plain.completion.tokens
    agrees = [mine == theirs for mine, theirs in zip(drafted, written, strict=False)]
    same = [*agrees, False].index(False)
    nudge, ends = _rounding(bench.info) / 2, bench.model.eos_tokens
    # A reply that stops here picked an end token.
    bias = dict.fromkeys(written[same : same + 1] or ends, -nudge)
    bias |= dict.fromkeys(drafted[same : same + 1] or ends, nudge)
    request = replace(
        plain.request,
        max_tokens=same + 1,
        sampling=replace(plain.request.sampling, logit_bias=bias),
        grammar=_Dictation(written[:same], bench.info.vocab_size),
    )
    return bench.run(fixed(0), request).tokens == list(drafted[: same + 1])


def _rounding(info: ModelInfo) -> float:
    """A few units in the last place of a large logit; for float32, with room for long sums."""
    if info.backend == "cpu-native" or info.quantization == "float32":
        return 1e-3
    # A quantized model's activations are nearly always bfloat16.
    return 1 / 16 if info.quantization == "float16" else 1 / 2


class _Dictation:
    """A grammar that forces a reply's first tokens, so that the nudge cannot change them."""

    def __init__(self, tokens: Sequence[int], vocab_size: int) -> None:
        self._tokens = list(tokens)
        self._vocab_size = vocab_size

    def masks(self, drafts: Sequence[int]) -> NDArray[np.bool_]:
        mask = np.full((1, self._vocab_size), not self._tokens)
        mask[0, self._tokens[:1]] = True
        return mask

    def advance(self, token: int) -> None:
        del self._tokens[:1]

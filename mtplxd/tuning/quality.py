"""Whether drafting gave plain decoding's tokens, or diverged from them only at a near tie."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mtplxd.engine.kv.prefix_cache import shared_length
from mtplxd.schema.model import ModelInfo
from mtplxd.tuning.harness import Bench, Run, fixed

Quality = Literal["exact", "near tie", "failed"]


def judge_quality(bench: Bench, drafted: Sequence[Run], plain: Sequence[Run]) -> Quality:
    # Repeats give the same text, so each divergence is looked into once.
    divergences = {
        (tuple(mine.completion.tokens), tuple(theirs.completion.tokens)): theirs
        for mine, theirs in zip(drafted, plain, strict=True)
        if mine.completion.tokens != theirs.completion.tokens
    }
    if not divergences:
        return "exact"
    excused = all(_is_near_tie(bench, run, tokens) for (tokens, _), run in divergences.items())
    return "near tie" if excused else "failed"


def _is_near_tie(bench: Bench, plain: Run, drafted: Sequence[int]) -> bool:
    """Whether plain decoding picks the other token too, once it is nudged by a rounding error.

    Asking the engine covers every temperature, and ties at the edge of top-k or top-p.
    """
    expected = plain.completion.tokens
    same = shared_length(np.array(drafted), np.array(expected))
    nudge, ends = _rounding(bench.info) / 2, bench.model.eos_tokens
    # A reply that stops here picked an end token.
    bias = dict.fromkeys(expected[same : same + 1] or ends, -nudge)
    bias |= dict.fromkeys(drafted[same : same + 1] or ends, nudge)
    request = replace(
        plain.request,
        max_tokens=same + 1,
        sampling=replace(plain.request.sampling, logit_bias=bias),
        grammar=_ForcedPrefix(expected[:same], bench.info.vocab_size),
    )
    return bench.run(fixed(0), request).completion.tokens == list(drafted[: same + 1])


def _rounding(info: ModelInfo) -> float:
    """A few units in the last place of a large logit; for float32, with a margin for long sums."""
    if info.backend == "cpu-native" or info.quantization == "float32":
        return 1e-3
    # A quantized model's activations are nearly always bfloat16.
    return 1 / 16 if info.quantization == "float16" else 1 / 2


class _ForcedPrefix:
    """A grammar that forces a reply's first tokens, so that the nudge cannot change them."""

    binds = True

    def __init__(self, tokens: Sequence[int], vocab_size: int) -> None:
        self._tokens = list(tokens)
        self._vocab_size = vocab_size

    def masks(self, drafts: Sequence[int]) -> NDArray[np.bool_]:
        mask = np.full((1, self._vocab_size), not self._tokens)
        mask[0, self._tokens[:1]] = True
        return mask

    def advance(self, token: int) -> None:
        del self._tokens[:1]

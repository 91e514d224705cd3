"""One request's text as it grows, and the rules that end it."""

from collections.abc import Iterable, Sequence
from typing import Literal

import mlx.core as mx

from mtplxd.engine.logprobs import LogProbs
from mtplxd.engine.messages import Request, Token
from mtplxd.engine.sampling import Sampler


class Picks:
    """The trunk's lazy choice for each row of a pass."""

    def __init__(self, ids: mx.array, logprobs: LogProbs | None) -> None:
        self.ids = ids
        self._logprobs = logprobs

    def arrays(self) -> list[mx.array]:
        return self._logprobs.arrays if self._logprobs else [self.ids]

    def tokens(self) -> list[Token]:
        return self._logprobs.tokens() if self._logprobs else list(map(Token, to_ints(self.ids)))


class Reply:
    def __init__(self, request: Request, max_tokens: int, eos_tokens: frozenset[int]) -> None:
        self.request = request
        self.text = list(request.prompt)  # the prompt, then the reply with its end token
        self.sampler = Sampler(request.sampling, request.prompt)
        self.remaining = max_tokens
        self.finish_reason: Literal["stop", "length"] | None = None
        self._eos_tokens = frozenset() if request.ignore_eos else eos_tokens

    def pick(self, logits: mx.array, pending: mx.array | None = None) -> Picks:
        """Choose from each row, lazily. `pending` is as in `Sampler.pick`."""
        allowed = logits
        if grammar := self.request.grammar:
            # The grammar must see the drafts, so this costs a second host sync. Rows past a
            # forbidden draft have no mask, and could never be accepted.
            drafts = [] if pending is None else to_ints(pending)
            masks = grammar.masks(drafts)
            rows = len(masks)
            logits = logits[:rows]
            pending = pending[: rows - 1] if pending is not None and rows > 1 else None
            allowed = mx.where(mx.array(masks), logits, -mx.inf)  # type: ignore[arg-type]
        ids = self.sampler.pick(allowed, pending)
        top = self.request.top_logprobs
        return Picks(ids, None if top is None else LogProbs(logits, ids, top))

    def commit(self, tokens: Iterable[Token]) -> list[Token]:
        """Append tokens until the reply ends, and return those to send."""
        grammar, stop_rule = self.request.grammar, self.request.stop_rule
        sent = []
        for token in tokens:
            self.text.append(token.id)
            if token.id in self._eos_tokens:
                self.finish_reason = "stop"
                break
            sent.append(token)
            self.remaining -= 1
            self.sampler.commit(token.id)
            if grammar:
                grammar.advance(token.id)
            if stop_rule and stop_rule.hit(token.id):
                self.finish_reason = "stop"
                break
            if not self.remaining:
                self.finish_reason = "length"
                break
        return sent


def to_ints(array: mx.array) -> list[int]:
    ids: Sequence[int] = array.tolist()  # type: ignore[assignment]
    return list(ids)

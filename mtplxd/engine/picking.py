"""The trunk's own choice after each row of a pass, under each sequence's grammar and sampler."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mtplxd.engine.logprobs import LogProbs
from mtplxd.engine.messages import Grammar, Token
from mtplxd.engine.sampling import Sampler
from mtplxd.errors import RequestError
from mtplxd.models.protocols import LoadedModel
from mtplxd.models.rows import join, split, take, to_ints


class Rows(NamedTuple):
    """One sequence's rows to pick from."""

    sampler: Sampler
    rows: range
    pending: int  # how many of their tokens, from the last back, are not committed yet


class Picks:
    """Lazy until `read`."""

    def __init__(
        self, model: LoadedModel, tokens: mx.array, hidden: mx.array, wanted: Sequence[Rows]
    ) -> None:
        self._counts = [len(each.rows) for each in wanted]
        self._usable = list(self._counts)
        self._errors: dict[int, Exception] = {}
        self._logprobs: dict[int, LogProbs] = {}
        if not wanted:
            return
        rows = [row for each in wanted for row in each.rows]
        logits = allowed = model.trunk.logits(take(hidden, rows))
        if any(each.sampler.grammar for each in wanted):
            mx.async_eval(logits)  # The trunk runs while the masks are computed.
        if any(each.sampler.grammar or each.sampler.penalties for each in wanted):
            parts = enumerate(zip(wanted, split(logits, self._counts), strict=True))
            allowed = join(
                [self._adjust(index, each, part, tokens) for index, (each, part) in parts]
            )
        draws = [
            sampler.draw(position)
            for sampler, own, pending in wanted
            for position in range(pending + 1 - len(own), pending + 1)
        ]
        self.ids, _ = model.backend.operations.sample(allowed, draws)

        first = 0
        for index, (sampler, own, _) in enumerate(wanted):
            if sampler.top_logprobs is not None:
                place = range(first, first + len(own))
                picked = take(logits, place), take(self.ids, place)
                self._logprobs[index] = LogProbs(model, *picked, sampler.top_logprobs)
            first += len(own)

    def arrays(self) -> list[mx.array]:
        logprobs = [array for each in self._logprobs.values() for array in each.arrays]
        return [self.ids, *logprobs] if self._counts else []

    def read(self) -> list[tuple[list[Token], Exception | None]]:
        """Each sequence's picks, or what went wrong with its own part."""
        ids, first, found = to_ints(self.ids) if self._counts else [], 0, []
        for index, count in enumerate(self._counts):
            logprobs = self._logprobs.get(index)
            picks = logprobs.tokens() if logprobs else list(map(Token, ids[first : first + count]))
            found.append((picks[: self._usable[index]], self._errors.get(index)))
            first += count
        return found

    def _adjust(self, index: int, wanted: Rows, logits: mx.array, tokens: mx.array) -> mx.array:
        sampler, rows, count = wanted
        pending = slice(rows.stop - count, rows.stop)
        try:
            if sampler.grammar:
                # The grammar must see the drafts, so this costs a second host sync.
                logits = self._mask(index, sampler.grammar, to_ints(tokens)[pending], logits)
            if sampler.penalties:
                logits = sampler.penalties.apply(logits, tokens[pending] if count else None)
        except Exception as error:
            self._errors[index] = error
        return logits

    def _mask(self, index: int, grammar: Grammar, drafts: list[int], logits: mx.array) -> mx.array:
        """Rows past a forbidden draft have no mask, and could never be accepted."""
        masks = grammar.masks(drafts)
        self._usable[index] = rows = [*(mask.any() for mask in masks), False].index(False)
        if not rows:
            raise RequestError("the schema allows no token at this point; simplify it")
        masked = mx.where(mx.array(masks[:rows]), logits[:rows], -mx.inf)  # type: ignore[arg-type]
        return masked if rows == len(logits) else mx.concatenate([masked, logits[rows:]])

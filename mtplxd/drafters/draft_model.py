"""A draft model: a smaller model of any kind, which reads only the text.

With another vocabulary, it reads a translation of the text and drafts pieces of its own. The runner
samples those among the target's logits, and the target's tokenizer turns their bytes into drafts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn

from mtplxd.checkpoints.checkpoint import Checkpoint
from mtplxd.drafters.family import Family, LoadedTarget
from mtplxd.drafters.output import DraftOutput, draft_output, spread
from mtplxd.drafters.translation import Translation
from mtplxd.errors import ModelError
from mtplxd.models import mlx_lm_loader
from mtplxd.models.language_model import build_model
from mtplxd.models.parts import find_parts, module_at
from mtplxd.models.protocols import (
    Cache,
    Drafter,
    DrafterState,
    DraftPasses,
    ForwardBatch,
    LanguageModel,
    Span,
)
from mtplxd.models.rows import last_rows, take, to_ints
from mtplxd.schema.model import MAX_ROUND_TOKENS, DepthRange

# With another vocabulary, a small model's attention soon costs more than its weights, and gains
# little from far back. So past the first number of pieces, it starts again from the last ones.
_MOST_PIECES, _KEPT_PIECES = 4096, 2048
# English and code take about 1.1 pieces a token. A script that the draft model spells out takes
# over 2, each with a pass of its own, and a short reply would end before the controller noticed.
_RECENT_TOKENS, _SPELLED_OUT_PIECES = 8, 16


def open_checked(
    stored: Checkpoint, target: Checkpoint, model: nn.Module, *, trust_remote_code: bool
) -> nn.Module:
    """The draft model, with its weights still on disk. Raises ModelError if it cannot serve."""
    small = mlx_lm_loader.open_model(stored, trust_remote_code=trust_remote_code)
    ours, theirs = _parameters(small), _parameters(model)
    if ours >= theirs:
        raise ModelError(
            f"it is a model of {ours:,} parameters, and a draft model must be smaller than the "
            f"{theirs:,} of {target.name}"
        )
    files = [each.folder / "tokenizer.json" for each in (stored, target)]
    small._tokenizer = None  # The underscore keeps it out of the parameters.
    if not (all(map(Path.is_file, files)) and len(set(map(Path.read_bytes, files))) == 1):
        small._tokenizer = mlx_lm_loader.open_tokenizer(stored, trust_remote_code=trust_remote_code)
    return small


def _parameters(model: nn.Module) -> int:
    return sum(
        each.weight.size * 32 // each.bits if "scales" in each else each.weight.size
        for each in model.modules()
        if "weight" in each
    )


def _same_vocabulary(*tokenizers: Any) -> bool:
    """Either model may have a few special tokens more, which the other never drafts or is given."""
    special = {n for each in tokenizers for n in each.get_added_vocab().values()}
    ours, theirs = (
        {n: text for text, n in each.get_vocab().items() if n not in special} for each in tokenizers
    )
    return ours == theirs


def _attach(model: nn.Module, target: LoadedTarget) -> tuple[Drafter, int]:
    parts, backend = find_parts(model), target.backend
    matrix = module_at(model, parts.projection) if parts.projection else None
    language_model = build_model(model, parts, backend, target.settings.kv_bits)
    output = DraftOutput(language_model.logits, language_model.logits)
    # A cheaper copy of the output matrix would miss the scale that other models may put after it.
    if parts.has_plain_logits:
        own = replace(target, model=model, parts=parts, stored_output=matrix)
        output = draft_output(own, None)
    own_size, target_size = parts.vocab_size, target.parts.vocab_size
    if model._tokenizer is None or _same_vocabulary(model._tokenizer, target.tokenizer):
        return DraftModel(language_model, output, own_size, target_size), output.nbytes
    translation = Translation(target.tokenizer, target_size, model._tokenizer, own_size)
    of_pieces = DraftModel(language_model, output, own_size, own_size)
    return RetokenizingDrafter(of_pieces, translation, target_size), output.nbytes


@dataclass(frozen=True)
class DraftModel(Drafter):
    """A draft model as a `Drafter`."""

    language_model: LanguageModel
    output: DraftOutput
    own_size: int  # Models of one family pad their vocabulary to different sizes.
    target_size: int

    def new_state(self) -> "DraftModelState":
        return DraftModelState(self, self.language_model.new_cache(), [])

    def cache_bytes(self, tokens: int) -> int:
        return self.language_model.cache_bytes(tokens)

    def least_bytes(self, tokens: int) -> int:
        return self.language_model.cache_bytes(0)

    def draft(
        self,
        states: Sequence["DraftModelState"],
        last_tokens: Sequence[int],
        target_caches: Sequence[Any],
    ) -> DraftPasses:
        return self.passes(states, [[last] for last in last_tokens])

    def passes(self, states: Sequence["DraftModelState"], new: list[list[int]]) -> DraftPasses:
        """Guess what follows each state's text and its `new` tokens."""
        output = self.output.for_share(max(state.rare_share for state in states))
        inputs = [state.uncomputed() + own for state, own in zip(states, new, strict=True)]
        tokens = mx.array([token for each in inputs for token in each], mx.int32)
        counts = list(map(len, inputs))
        while True:
            spans = [Span(state.cache, n, True) for state, n in zip(states, counts, strict=True)]
            hidden = take(self.forward(tokens, spans), last_rows(counts))
            going, tokens = yield self._fitted(output(hidden)), None
            states, counts = [states[place] for place in going], [1] * len(going)

    def forward(self, tokens: mx.array, spans: Sequence[Span]) -> mx.array:
        if self.own_size < self.target_size:
            tokens = mx.minimum(tokens, self.own_size - 1)
        return self.language_model.forward(ForwardBatch.appending(spans, tokens))

    def _fitted(self, logits: mx.array) -> mx.array:
        if (missing := self.target_size - self.own_size) > 0:
            return mx.pad(logits, [(0, 0), (0, missing)], constant_values=-mx.inf)
        return logits[:, : self.target_size] if missing else logits


@dataclass
class DraftModelState(DrafterState):
    """A draft model's cache. It lags until a draft is wanted, so a first token never waits."""

    model: DraftModel
    cache: Cache
    token_ids: list[int]  # all that the target has committed, in the draft model's vocabulary
    rare_share: float = 0.0
    can_catch_up = True

    @property
    def backlog(self) -> int:
        return len(self.token_ids) - self.cache.offset

    def uncomputed(self) -> list[int]:
        return self.token_ids[self.cache.offset :]

    def observe(self, token_ids: Sequence[int], hidden: mx.array) -> None:
        has_drafted = self.backlog < 0
        self._extend(token_ids)
        if has_drafted:  # The accepted drafts stay in the cache.
            self.cache.rollback(max(0, -self.backlog))

    def catch_up(self, tokens: int) -> None:
        self.cache.reserve(len(self.token_ids))
        chunk = mx.array(self.uncomputed()[:tokens], mx.int32)
        self.model.forward(chunk, [Span(self.cache, tokens)])

    def release(self) -> None:
        self.cache = self.model.language_model.new_cache()

    def copy(self, length: int | None = None) -> Self:
        token_ids, cache = self.token_ids[:length], self.cache
        if len(token_ids) >= cache.offset or cache.is_trimmable:
            cache = cache.copy(min(len(token_ids), cache.offset))
        else:
            cache = self.model.language_model.new_cache()
        return replace(self, cache=cache, token_ids=token_ids)

    def restore_rest(self, token_ids: Sequence[int], rest: list[mx.array] | None) -> None:
        self._extend(token_ids)

    def _extend(self, token_ids: Sequence[int]) -> None:
        self.token_ids += token_ids
        self.rare_share = self.model.output.rare_share(self.rare_share, token_ids)


class RetokenizingDrafter(Drafter):
    """A draft model with another vocabulary, as a `Drafter`."""

    def __init__(self, model: DraftModel, translation: Translation, target_size: int) -> None:
        self.model, self.translation, self._target_size = model, translation, target_size
        self.retokenize = translation.to_tokens
        # Pieces that are never drafted all go to one more column, which is cut off.
        self._columns = mx.array([c % (target_size + 1) for c in translation.columns], mx.int32)

    def new_state(self) -> "RetokenizingState":
        cache = self.model.language_model.new_cache()
        return RetokenizingState(self.model, cache, [], translation=self.translation)

    def cache_bytes(self, tokens: int) -> int:
        """A token of another script may be several pieces."""
        return self.model.cache_bytes(min(4 * tokens, _MOST_PIECES + 4 * MAX_ROUND_TOKENS))

    def least_bytes(self, tokens: int) -> int:
        return self.model.least_bytes(tokens)

    def draft(
        self,
        states: Sequence["RetokenizingState"],
        last_tokens: Sequence[int],
        target_caches: Sequence[Any],
    ) -> DraftPasses:
        for state, token in zip(states, last_tokens, strict=True):
            state.speculated = self.translation.to_pieces([token])
        passes = self.model.passes(states, [state.speculated for state in states])
        logits, _ = next(passes)
        while True:
            logits = spread(logits, self._columns, self._target_size + 1)[:, :-1]
            going, columns = yield logits, None
            states = [states[place] for place in going]
            pieces = [self.translation.piece_at(column) for column in to_ints(columns)]
            for state, piece in zip(states, pieces, strict=True):
                state.speculated.append(piece)
            logits, _ = passes.send((going, mx.array(pieces, mx.int32)))


@dataclass(kw_only=True)
class RetokenizingState(DraftModelState):
    """A draft model's cache of the end of a text, whose `token_ids` are pieces."""

    translation: Translation
    text: list[int] = field(default_factory=list)  # the target's own tokens
    first: int = 0  # the index in `text` at which the pieces start
    speculated: list[int] = field(default_factory=list)  # in the cache, after the pieces
    has_target_rows = False

    @property
    def knows_script(self) -> bool:
        return len(self.translation.to_pieces(self.text[-_RECENT_TOKENS:])) < _SPELLED_OUT_PIECES

    def observe(self, token_ids: Sequence[int], hidden: mx.array) -> None:
        new = self.translation.to_pieces(token_ids)
        if self.speculated:  # The pieces that the text bears out stay in the cache.
            pairs = zip(self.speculated, new, strict=False)
            right = [*(ours == theirs for ours, theirs in pairs), False].index(False)
            self.cache.rollback(len(self.speculated) - right)
            self.speculated = []
        self.text += token_ids
        self._extend(new)
        if len(self.token_ids) > _MOST_PIECES:
            self._restart()

    def copy(self, length: int | None = None) -> Self:
        text = self.text[:length]
        pieces = len(self.translation.to_pieces(text[self.first :]))
        twin = replace(super().copy(pieces), text=text, speculated=[])
        if self.first and pieces < _KEPT_PIECES // 2:
            twin._restart()
        return twin

    def restore_rest(self, token_ids: Sequence[int], rest: list[mx.array] | None) -> None:
        self.text = list(token_ids)
        self._restart()

    def _restart(self) -> None:
        self.release()
        self.first, self.token_ids = len(self.text), []
        while self.first and len(self.token_ids) < _KEPT_PIECES:
            self.first -= 1
            self.token_ids[:0] = self.translation.to_pieces([self.text[self.first]])


FAMILY = Family(
    name="draft model",
    depths=DepthRange(minimum=1, default=3, maximum=8),
    attach=_attach,
)

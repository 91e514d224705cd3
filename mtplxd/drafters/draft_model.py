"""A draft model: a smaller model of any kind, which reads only the text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.checkpoints.checkpoint import Checkpoint
from mtplxd.drafters.family import Family, LoadedTarget
from mtplxd.drafters.output import DraftOutput, draft_output
from mtplxd.drafters.retokenizing import RetokenizingDrafter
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
from mtplxd.models.rows import last_rows, take
from mtplxd.schema.model import DepthRange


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
    sizes = parts.vocab_size, target.parts.vocab_size
    if model._tokenizer is None or _same_vocabulary(model._tokenizer, target.tokenizer):
        return DraftModel(language_model, output, *sizes), output.nbytes
    translation = Translation(target.tokenizer, sizes[1], model._tokenizer, sizes[0])
    return RetokenizingDrafter(language_model, output, translation, sizes[1]), output.nbytes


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
        output = self.output.for_share(max(state.rare_share for state in states))
        inputs = [
            [*state.uncomputed(), last] for state, last in zip(states, last_tokens, strict=True)
        ]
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
    token_ids: list[int]  # all that the target has committed
    rare_share: float = 0.0
    can_catch_up = True

    @property
    def backlog(self) -> int:
        return len(self.token_ids) - self.cache.offset

    def uncomputed(self) -> list[int]:
        return self.token_ids[self.cache.offset :]

    def observe(self, token_ids: Sequence[int], hidden: mx.array) -> None:
        has_drafted = self.backlog < 0
        self.token_ids += token_ids
        self.rare_share = self.model.output.rare_share(self.rare_share, token_ids)
        if has_drafted:  # The accepted drafts stay in the cache.
            self.cache.rollback(max(0, -self.backlog))

    def catch_up(self, tokens: int) -> None:
        self.cache.reserve(len(self.token_ids))
        self.model.forward(
            mx.array(self.uncomputed()[:tokens], mx.int32), [Span(self.cache, tokens)]
        )

    def release(self) -> None:
        self.cache = self.model.language_model.new_cache()

    def copy(self, length: int | None = None) -> "DraftModelState":
        token_ids = self.token_ids[:length]
        if len(token_ids) >= self.cache.offset:
            cache = self.cache.copy()
        else:
            cache = (
                self.cache.copy(length)
                if self.cache.is_trimmable
                else self.model.language_model.new_cache()
            )
        return DraftModelState(self.model, cache, token_ids, self.rare_share)

    def restore_rest(self, token_ids: Sequence[int], rest: list[mx.array] | None) -> None:
        self.token_ids = list(token_ids)
        self.rare_share = self.model.output.rare_share(0.0, token_ids)


FAMILY = Family(
    name="draft model",
    depths=DepthRange(minimum=1, default=3, maximum=8),
    attach=_attach,
)

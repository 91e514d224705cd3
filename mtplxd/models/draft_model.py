"""A smaller model with the trunk's vocabulary as its drafter. It needs no state of the trunk's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mtplxd.errors import ModelError
from mtplxd.models import stock
from mtplxd.models.adapters import has_adapter
from mtplxd.models.anatomy import dissect, part
from mtplxd.models.draft_output import DraftOutput, draft_output
from mtplxd.models.family import Family, Target
from mtplxd.models.protocols import Cache, Choose, Drafter, Span, Trunk
from mtplxd.models.rows import last_rows, take
from mtplxd.models.stored import StoredTrunk
from mtplxd.models.trunk import build_trunk
from mtplxd.schema.model import DepthRange


def open_checked(
    stored: StoredTrunk, trunk: StoredTrunk, model: nn.Module, *, trust_remote_code: bool
) -> nn.Module:
    """The draft model, with its weights still on disk. Raises ModelError if it cannot serve."""
    _check_vocabulary(stored, trunk, trust_remote_code)
    small = stock.open_model(stored, trust_remote_code=trust_remote_code)
    ours, theirs = _parameters(small), _parameters(model)
    if ours >= theirs:
        raise ModelError(
            f"it is a model of {ours:,} parameters, and a draft model must be smaller than the "
            f"{theirs:,} of {trunk.name}"
        )
    return small


def _parameters(model: nn.Module) -> int:
    return sum(
        each.weight.size * 32 // each.bits if "scales" in each else each.weight.size
        for each in model.modules()
        if "weight" in each
    )


def _check_vocabulary(stored: StoredTrunk, trunk: StoredTrunk, trust: bool) -> None:
    """Either may have a few special tokens more, which the other then never drafts or is given."""
    files = [each.folder / "tokenizer.json" for each in (stored, trunk)]
    if all(file.is_file() for file in files) and files[0].read_bytes() == files[1].read_bytes():
        return
    tokenizers = [stock.open_tokenizer(each, trust_remote_code=trust) for each in (stored, trunk)]
    ours, theirs = ({n: text for text, n in each.get_vocab().items()} for each in tokenizers)
    special = {n for each in tokenizers for n in each.get_added_vocab().values()}
    for token in sorted((ours.keys() | theirs.keys()) - special):
        if ours.get(token) != theirs.get(token):
            here, there = (
                repr(each[token]) if token in each else "absent" for each in (ours, theirs)
            )
            raise ModelError(
                f"its vocabulary is another one: token {token} is {here} in it, and {there} in "
                f"{trunk.name}"
            )


def _attach(model: nn.Module, target: Target) -> tuple[Drafter, int]:
    anatomy, backend = dissect(model), target.backend
    matrix = part(model, anatomy.projection) if anatomy.projection else None
    trunk = build_trunk(model, anatomy, backend, target.settings.kv_bits)
    output = DraftOutput(trunk.logits, trunk.logits)
    # A cheaper copy of the output matrix would miss the scale that other models may put after it.
    if has_adapter(model):
        own = Target(model, anatomy, matrix, backend, target.settings, trunk)
        output = draft_output(own, None)
    return DraftModel(trunk, output, anatomy.vocab_size, target.anatomy.vocab_size), output.nbytes


@dataclass(frozen=True)
class DraftModel:
    trunk: Trunk
    output: DraftOutput
    own_size: int  # Models of one family pad their vocabulary to different sizes.
    target_size: int

    def new_state(self) -> "DraftModelState":
        return DraftModelState(self, self.trunk.new_cache(), [])

    def cache_bytes(self, tokens: int) -> int:
        return self.trunk.cache_bytes(tokens)

    def least_bytes(self, tokens: int) -> int:
        return self.trunk.cache_bytes(0)

    def draft(
        self,
        states: Sequence["DraftModelState"],
        last_tokens: Sequence[int],
        caches: Sequence[Any],
        choose: Choose,
    ) -> None:
        output = self.output.for_share(max(state.rare_share for state in states))
        unread = [[*state.unread(), last] for state, last in zip(states, last_tokens, strict=True)]
        tokens = mx.array([token for each in unread for token in each], mx.int32)
        counts = list(map(len, unread))
        while True:
            spans = [Span(state.cache, n, True) for state, n in zip(states, counts, strict=True)]
            going, tokens = choose(
                self._fitted(output(take(self.read(tokens, spans), last_rows(counts))))
            )
            if not going:
                return
            states, counts = [states[place] for place in going], [1] * len(going)

    def read(self, tokens: mx.array, spans: Sequence[Span]) -> mx.array:
        if self.own_size < self.target_size:
            tokens = mx.minimum(tokens, self.own_size - 1)
        return self.trunk.forward(tokens, spans)

    def _fitted(self, logits: mx.array) -> mx.array:
        if (missing := self.target_size - self.own_size) > 0:
            return mx.pad(logits, [(0, 0), (0, missing)], constant_values=-mx.inf)
        return logits[:, : self.target_size] if missing else logits


@dataclass
class DraftModelState:
    """It reads the text only when it is to draft, so a first token waits for the trunk alone."""

    model: DraftModel
    cache: Cache
    token_ids: list[int]  # all that the trunk has read
    rare_share: float = 0.0
    can_catch_up = True

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    @property
    def backlog(self) -> int:
        return len(self.token_ids) - self.cache.offset

    def unread(self) -> list[int]:
        return self.token_ids[self.cache.offset :]

    def observe(self, token_ids: Sequence[int], hidden: mx.array) -> None:
        has_drafted = self.backlog < 0
        self.token_ids += token_ids
        self.rare_share = self.model.output.rare_share(self.rare_share, token_ids)
        if has_drafted:  # The accepted drafts stay in the cache.
            self.cache.rollback(max(0, -self.backlog))

    def catch_up(self, tokens: int) -> None:
        self.cache.reserve(len(self.token_ids))
        self.model.read(mx.array(self.unread()[:tokens], mx.int32), [Span(self.cache, tokens)])

    def release(self) -> None:
        self.cache = self.model.trunk.new_cache()

    def arrays(self) -> list[mx.array]:
        return self.cache.arrays()

    def copy(self, length: int | None = None) -> "DraftModelState":
        token_ids = self.token_ids[:length]
        if len(token_ids) >= self.cache.offset:
            cache = self.cache.copy()
        else:
            cache = self.cache.copy(length) if self.cache.can_cut else self.model.trunk.new_cache()
        return DraftModelState(self.model, cache, token_ids, self.rare_share)

    def export_rest(self) -> list[mx.array]:
        return []

    def restore_rest(self, token_ids: Sequence[int], rest: list[mx.array] | None) -> None:
        self.token_ids = list(token_ids)
        self.rare_share = self.model.output.rare_share(0.0, token_ids)


FAMILY = Family(
    name="draft model",
    depths=DepthRange(minimum=1, default=3, maximum=8),
    trunk_types=(),
    head_types=(),
    build=None,
    attach=_attach,
)

"""The one decode loop: draft, verify in one pass, accept, repair. Depth 0 is plain decoding."""

from time import perf_counter
from typing import NamedTuple

import mlx.core as mx

from mtplxd.engine.messages import Round, Token
from mtplxd.engine.planner import PLAIN, Plan, Planner
from mtplxd.engine.reply import Picks, Reply, to_ints
from mtplxd.engine.state import ModelState
from mtplxd.models.protocols import Trunk
from mtplxd.settings import Settings


class _Pass(NamedTuple):
    """A trunk pass that has been started."""

    plan: Plan
    tokens: mx.array  # the last token, then the drafts
    hidden: mx.array
    picks: Picks


class Decoder:
    def __init__(self, trunk: Trunk, state: ModelState, reply: Reply, planner: Planner) -> None:
        self._trunk = trunk
        self._state = state
        self._reply = reply
        self._planner = planner
        self._ahead: _Pass | None = None  # a plain step started during the round before
        self._ended = 0.0

    def round(self, settings: Settings, alone: bool) -> tuple[list[Token], Round]:
        """Run one round. `alone` says that no other request runs just before or after it."""
        reply, context = self._reply, len(self._reply.text)
        current, was_ahead = self._ahead, self._ahead is not None
        started = self._ended if was_ahead and alone else perf_counter()

        # Draft and verify, lazily.
        if current is None:
            plan = self._planner.plan(settings)
            current = self._verify(plan, *self._draft(plan, settings))
        plan = current.plan

        # A plain step needs nothing from the host, so the next can be queued behind this one.
        self._ahead = None
        if alone and plan is PLAIN and self._planner.next_is_plain(settings):
            self._ahead = self._verify(PLAIN, current.picks.ids, current.picks.ids)

        # The round's one host sync.
        mx.eval(current.tokens, current.picks.arrays())
        drafts, picks = to_ints(current.tokens)[1:], current.picks.tokens()

        # Accept the drafts that the trunk picked too. Only its own picks are ever committed.
        agrees = [draft == pick.id for draft, pick in zip(drafts, picks, strict=False)]
        accepted = [*agrees, False].index(False)
        sent = reply.commit(picks[: accepted + 1])

        # Repair: the caches drop the rows of the drafts that were not committed.
        if drafts:
            self._state.keep(current.tokens, current.hidden, rows=len(reply.text) - context)

        self._ended = perf_counter()
        seconds = self._ended - started
        # The first and last of a run of overlapped steps do not show what plain decoding costs.
        typical = was_ahead == (self._ahead is not None)
        self._planner.observe(plan, accepted, seconds if typical else None, context)
        return sent, Round(plan.source, plan.depth, tuple(drafts), accepted, seconds)

    def _draft(self, plan: Plan, settings: Settings) -> tuple[mx.array, mx.array | None]:
        """The tokens for the trunk to read, and those of them that are drafts."""
        tokens = mx.array([self._reply.text[-1], *plan.copied], mx.int32)
        if plan.source != "head":
            return tokens, mx.array(plan.copied, mx.int32) if plan.copied else None
        assert self._state.head
        pick = self._reply.sampler.drafter(settings.draft_top_p)
        drafts = self._state.head.draft(tokens, plan.depth, pick, self._state.cache)
        mx.async_eval(drafts)  # the head runs while the trunk's graph is built
        return mx.concatenate([tokens, drafts]), drafts

    def _verify(self, plan: Plan, tokens: mx.array, pending: mx.array | None) -> _Pass:
        """Start the trunk on `tokens`, of which `pending` are not committed yet."""
        hidden = self._trunk.forward(tokens, self._state.cache, reversible=plan.depth > 0)
        if not plan.depth:
            self._state.observe(tokens, hidden)
        picks = self._reply.pick(self._trunk.logits(hidden), pending)
        # MLX holds an evaluation's outputs until it ends. With the trunk's cache among them, a step
        # queued behind this one could not write in place, and would copy the keys and values.
        mx.async_eval(picks.arrays(), self._state.head.arrays() if self._state.head else [])
        return _Pass(plan, tokens, hidden, picks)

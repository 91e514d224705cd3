"""What each round drafts: the engine's side of the depth policy."""

from typing import Literal, NamedTuple

from mtplxd.controller import MAX_COPY_WIDTH, Policy
from mtplxd.engine.context import ContextIndex, Match
from mtplxd.engine.reply import Reply
from mtplxd.settings import Settings

# At a fixed depth, whether to copy depends on the text alone, so that runs can be repeated.
_MATCH_THAT_BEATS_A_HEAD = 8
_MATCH_THAT_BEATS_PLAIN = 4


class Plan(NamedTuple):
    source: Literal["head", "context", "none"]
    depth: int
    copied: tuple[int, ...] = ()
    match_length: int = 0


PLAIN = Plan("none", 0)


class Planner:
    def __init__(self, reply: Reply, policy: Policy, max_depth: int) -> None:
        self._reply = reply
        self._policy = policy
        self._max_depth = max_depth
        self._index = ContextIndex(reply.text)
        self._chosen: int | None = None  # the policy's choice for a round not yet started
        self._unused: Match | None = None  # a match that this round could have copied from

    def plan(self, settings: Settings) -> Plan:
        plan = self._plan(settings)
        self._chosen = None
        return plan

    def next_is_plain(self, settings: Settings) -> bool:
        """Whether a plain step should follow the one under way. If not, `plan` comes next."""
        # A grammar needs each token on the host first. And running ahead can delay a copy by one
        # step, which would make a run at a fixed depth depend on what else is running.
        if self._reply.request.grammar or (self._fixed_depth(settings) and settings.context_drafts):
            return False
        if self._reply.remaining < 2 or self._plan(settings).depth:
            return False
        self._chosen = None
        return True

    def observe(self, plan: Plan, accepted: int, seconds: float | None, context: int) -> None:
        """Tell the policy how a round went. `seconds` is None when they are not its true cost."""
        unused, self._unused = self._unused, None
        if plan.source == "context":
            self._policy.observe_copy(
                drafted=plan.depth,
                accepted=accepted,
                seconds=seconds,
                match_length=plan.match_length,
                context_tokens=context,
            )
        else:
            self._policy.observe(
                depth=plan.depth, accepted=accepted, seconds=seconds, context_tokens=context
            )
            if unused:
                written = self._reply.text[context:]
                proposed = self._reply.text[unused.source : unused.source + len(written)]
                self._policy.observe_unused_copy(
                    proposed=proposed, written=written, match_length=unused.length
                )

    def _fixed_depth(self, settings: Settings) -> int | None:
        asked = self._reply.request.draft_block_size
        return settings.draft_block_size if asked is None else asked

    def _plan(self, settings: Settings) -> Plan:
        fixed = self._fixed_depth(settings)
        room = self._reply.remaining - 1  # a round also yields the trunk's own pick
        if fixed == 0 or room == 0:
            return PLAIN
        depth = min(fixed or self._policy_depth(), self._max_depth, room)
        if settings.context_drafts and (match := self._index.match()):
            self._unused = match
            if count := self._copy_count(match, depth, fixed, min(room, MAX_COPY_WIDTH)):
                copied = tuple(self._index.continuation(match, count))
                return Plan("context", count, copied, match.length)
        return Plan("head", depth) if depth else PLAIN

    def _policy_depth(self) -> int:
        if self._chosen is None:
            self._chosen = self._policy.choose(context_tokens=len(self._reply.text))
        return self._chosen

    def _copy_count(self, match: Match, head_depth: int, fixed: int | None, room: int) -> int:
        if fixed is None:
            return self._policy.choose_copy(
                context_tokens=len(self._reply.text),
                head_depth=head_depth,
                available=room,
                match_length=match.length,
            )
        if head_depth:
            return head_depth if match.length >= _MATCH_THAT_BEATS_A_HEAD else 0
        return min(fixed, room) if match.length >= _MATCH_THAT_BEATS_PLAIN else 0

"""Decides each step, has the runner run it, and records what it gave. It holds no arrays."""

from collections.abc import Callable
from itertools import count
from math import inf
from time import perf_counter
from typing import NamedTuple

import structlog

from mtplxd.controller import DepthController
from mtplxd.engine import memory
from mtplxd.engine.admission import Admission
from mtplxd.engine.chunks import Chunker
from mtplxd.engine.context import ReplyIndex
from mtplxd.engine.disk.cache import DiskCache
from mtplxd.engine.intake import Intake
from mtplxd.engine.messages import Round
from mtplxd.engine.planner import Plan, Planner
from mtplxd.engine.runner import Runner
from mtplxd.engine.sequence import Sequence
from mtplxd.engine.step import Result, Segment, Step
from mtplxd.errors import MtplxError, out_of_memory_advice
from mtplxd.models.protocols import LoadedModel
from mtplxd.schema.events import RoundSource
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry

_MEMORY_CHECK_SECONDS = 1.0
_LAST_SAVE_SECONDS = 2.5  # of the 3.5 in which the daemon exits

log = structlog.get_logger()


class _Batch(NamedTuple):
    """The sequences of one step: those in a round, then those that read a chunk."""

    rounds: dict[Sequence, Plan]
    chunks: dict[Sequence, int]
    is_ahead: bool = False  # queued before the host had the picks of the step before it


class Scheduler:
    """Lives on the engine's thread, for as long as the model stays loaded."""

    def __init__(
        self,
        model: LoadedModel,
        plan: memory.MemoryPlan,
        controller: DepthController,
        intake: Intake,
        telemetry: Telemetry,
        replies: ReplyIndex,
    ) -> None:
        backend, self.plan = model.backend, plan
        self._eos_tokens, self._most_chunk = model.eos_tokens, backend.most_chunk
        self._controller, self._intake, self._telemetry = controller, intake, telemetry
        self._replies = replies
        self._footprint = model.footprint
        self._numbers, self._turns = count(), count()
        self._runner = Runner(model)
        self._admission = Admission(self._runner.states, plan, model, self._numbers)
        self._planner = Planner(model.info.depths.maximum, replies, has_margins=backend.native)
        self._chunker = Chunker(backend.least_chunk, backend.most_chunk)
        self._ahead: _Batch | None = None
        self._memory_checked = self._loaded = self._finished = perf_counter()

    def step(self, settings: Settings, *, run_ahead: bool = True) -> None:
        """Schedule, run, record. Without `run_ahead`, no later step is left queued."""
        batch, self._ahead = self._ahead or self._schedule(settings), None
        if batch:
            started = self._finished if batch.is_ahead else perf_counter()
            try:
                results = self._run(batch, settings, run_ahead)
            except Exception as error:
                self._recover([*batch.rounds, *batch.chunks], error)
            else:
                self._finished = perf_counter()
                self._record(batch, results, self._finished - started)
        if not self._ahead:
            self._retire(settings)

    def check_memory(self, settings: Settings) -> None:
        self._memory_checked = perf_counter()
        self._admission.check_machine(settings)
        self._telemetry.memory(memory.in_use(), self._admission.prefixes.nbytes)

    def use_disk(self, model: LoadedModel, settings: Settings) -> None:
        if settings.disk_cache_bytes and model.cache_key:
            self._admission.reuse.disk = DiskCache(model, self._runner.states, settings)

    def save(self, idle: float, interrupted: Callable[[], bool]) -> bool:
        return self._admission.reuse.save(idle, interrupted)

    def close(self, settings: Settings) -> None:
        """Save all that there is time for, with what the running sequences have read."""
        if self._admission.reuse.disk is None:
            return
        deadline = perf_counter() + _LAST_SAVE_SECONDS
        try:
            if batch := self._ahead:
                self._ahead = None
                self._record(batch, self._runner.finish(), perf_counter() - self._finished)
            for sequence in list(self._admission.running):
                self._admission.retire(sequence, settings)
        except Exception:
            log.exception("the running requests' states could not be cached")
        if not self.save(inf, lambda: perf_counter() > deadline):
            log.warning("there was no time to write all of the prefix cache to the disk")

    def demand(self) -> tuple[int, int]:
        return self._admission.demand()

    def cut_longest(self) -> bool:
        """End the longest reply where it stands, as there is no memory for it to go on."""
        sequences = (*self._admission.running, *self._admission.waiting)
        begun = [each for each in sequences if each.written and not each.has_ended]
        if longest := max(begun, key=lambda each: len(each.token_ids), default=None):
            longest.finish_reason = "length"
            log.warning("cut a reply short, as memory is full", request_id=longest.request.id)
        return longest is not None

    def _schedule(self, settings: Settings) -> _Batch | None:
        self._admit(settings)
        running = self._whose_turn()
        decoding = [sequence for sequence in running if sequence.is_decoding]
        self._catch_up(decoding, settings)
        decoding = [sequence for sequence in decoding if not sequence.error]
        chunks = {}
        if reading := [sequence for sequence in running if not sequence.is_decoding]:
            plain = self._controller.allocator.plain_seconds(len(decoding)) if decoding else None
            chunks = self._chunker.plan(reading, plain, self._room(reading))
        timed = not (chunks or self._admission.restoring)
        plans = self._planner.plan(decoding, settings, timed=timed) if decoding else []
        return _Batch(dict(zip(decoding, plans, strict=True)), chunks) if plans or chunks else None

    def _run(self, batch: _Batch, settings: Settings, run_ahead: bool) -> list[Result]:
        if not batch.is_ahead:
            segments = [_round(*each) for each in batch.rounds.items()]
            segments += [_chunk(*each) for each in batch.chunks.items()]
            self._runner.start(Step(segments, settings.draft_top_p))
        # Plain steps need nothing from the host, so the next can be queued behind this one.
        if ahead := self._plan_ahead(batch, settings) if run_ahead else None:
            self._runner.start(Step([Segment(each.number, None) for each in ahead.rounds]))
        results, self._ahead = self._runner.finish(), ahead
        return results

    def _record(self, batch: _Batch, results: list[Result], seconds: float) -> None:
        rounds = [
            (*each, result) for each, result in zip(batch.rounds.items(), results, strict=False)
        ]
        read, verified = sum(batch.chunks.values()), sum(result.verified for result in results)
        rows = len(rounds) + verified + read
        row_seconds = seconds / rows
        self._telemetry.step(len(results), rows, verified, read)
        if read:
            self._chunker.observe(rows, seconds)
        if rounds:
            # The first and last of a run of overlapped steps do not show what plain decoding costs.
            timed = not (read or self._admission.restoring) and batch.is_ahead == bool(self._ahead)
            try:
                self._planner.learn_cost(rounds, seconds, timed=timed)
            except Exception:
                log.exception("a step's cost could not be learned")
        for sequence, result in zip([*batch.rounds, *batch.chunks], results, strict=True):
            try:
                if result.error:
                    raise result.error
                if sequence in batch.chunks:
                    self._record_chunk(sequence, batch.chunks[sequence], result, row_seconds)
                elif not sequence.error:
                    self._record_round(sequence, batch, result, row_seconds)
                sequence.backlog = self._runner.states.backlog(sequence.number)
            except Exception as error:
                sequence.error = sequence.error or _failure(sequence, error)
        if read >= self._most_chunk // 2:
            memory.release_pool()  # each chunk's buffers have sizes that no later one can reuse

    def _record_round(
        self, sequence: Sequence, batch: _Batch, result: Result, row_seconds: float
    ) -> None:
        """Accept the drafts that the trunk picked too. Only its own picks are ever written."""
        length, plan, depth = len(sequence.token_ids), batch.rounds[sequence], result.verified
        if sequence.finish_reason:  # This step ran ahead of its end.
            sequence.num_computed_tokens += 1
            return self._runner.keep(sequence.number, 1, ())
        sent = sequence.append(result.picks[: min(result.agreed, depth) + 1])
        written = sequence.token_ids[length:]
        sequence.num_computed_tokens += len(written)
        self._runner.keep(sequence.number, len(written), written)
        self._planner.learn(sequence, plan, result, written)

        source: RoundSource = "none" if not depth else "context" if plan.copied else "head"
        accepted, seconds = len(written) - 1, (depth + 1) * row_seconds
        sequence.usage.count_round(source, depth, accepted)
        self._telemetry.round(
            sequence.request.id, source, depth, accepted, seconds, len(batch.rounds), plan.why
        )
        if decision := sequence.policy.take_decision():
            self._telemetry.decision(decision.depth, decision.reason)
        round = Round(source, depth, tuple(result.drafts[:depth]), accepted, seconds)
        return sequence.ticket.listener.on_tokens(sent, round)

    def _record_chunk(
        self, sequence: Sequence, rows: int, result: Result, row_seconds: float
    ) -> None:
        request, length, is_first = sequence.request, len(sequence.token_ids), not sequence.written
        sequence.prefill_seconds += rows * row_seconds
        sequence.num_computed_tokens += rows
        if request.on_prompt and result.scores:
            # A sequence that was preempted reads some rows again.
            first = sequence.num_computed_tokens - rows
            request.on_prompt(result.scores[max(0, sequence.num_scored_tokens - first) :])
            sequence.num_scored_tokens = max(sequence.num_scored_tokens, first + rows)
        sent = sequence.append(result.picks) if result.picks else []
        self._runner.keep(sequence.number, rows, sequence.token_ids[length:])
        if not result.picks:
            self._admission.reuse.checkpoint(sequence)
            return self._telemetry.prefilled(request.id, sequence.num_computed_tokens)
        if is_first:
            self._telemetry.first_token(request.id, sequence.timings)
        return sequence.ticket.listener.on_tokens(sent, None)

    def _admit(self, settings: Settings) -> None:
        admission = self._admission
        for ticket in self._intake.take():
            ticket.submitted = max(ticket.submitted, self._loaded)  # timings leave out loading
            number = next(self._numbers)
            new = Sequence(number, ticket, self._eos_tokens, self._controller)
            admission.waiting.append(new)
        self._retire(settings)
        admission.grow(settings)
        for sequence, hit in admission.admit(settings) if admission.waiting else ():
            try:
                admission.start(sequence, hit, settings)
            except Exception as error:
                sequence.error = _failure(sequence, error)
                admission.restoring.pop(sequence, None)
            if not sequence.error and sequence not in admission.restoring:
                self._begin(sequence)
        if admission.restoring and (restored := admission.restore()):
            self._begin(restored)

    def _begin(self, sequence: Sequence) -> None:
        """Its state is ready."""
        try:
            if not sequence.has_started:
                sequence.has_started, cached = True, sequence.num_computed_tokens
                sequence.usage.prompt_tokens_details.cached_tokens = cached
                self._runner.open(sequence.number, sequence.request)
                self._telemetry.request_started(sequence.request.id, cached)
            sequence.backlog = self._runner.states.backlog(sequence.number)
        except Exception as error:
            sequence.error = _failure(sequence, error)

    def _whose_turn(self) -> list[Sequence]:
        """All running sequences, unless some must have passes of their own."""
        running, restoring = self._admission.running, self._admission.restoring
        running = [each for each in running if not each.has_ended and each not in restoring]
        groups = [[sequence] for sequence in running if sequence.is_isolated]
        if not groups:
            return running
        if shared := [sequence for sequence in running if not sequence.is_isolated]:
            groups.append(shared)
        return groups[next(self._turns) % len(groups)]

    def _catch_up(self, decoding: list[Sequence], settings: Settings) -> None:
        """A draft model reads prompts only after their first token, a chunk between two steps."""
        budget = self._room([each for each in decoding if each.backlog])
        for sequence in decoding:
            if budget and self._planner.should_catch_up(sequence, settings, len(decoding)):
                tokens, started = min(budget, sequence.backlog), perf_counter()
                try:
                    self._runner.states.catch_up(sequence.number, tokens)
                except Exception as error:
                    sequence.error = _failure(sequence, error)
                self._planner.caught_up(tokens, perf_counter() - started)
                sequence.backlog, budget = sequence.backlog - tokens, budget - tokens

    def _room(self, sequences: list[Sequence]) -> int:
        """The longest chunk that memory allows. It shrinks as the context grows."""
        context = max((each.num_computed_tokens for each in sequences), default=0)
        return self._footprint.most_rows(self.plan.pass_bytes, context, self._most_chunk)

    def _plan_ahead(self, batch: _Batch, settings: Settings) -> _Batch | None:
        """The next step, if it is plain for the same sequences as this plain one."""
        admission, planner, decoding = self._admission, self._planner, list(batch.rounds)
        if batch.chunks or any(plan.has_drafts for plan in batch.rounds.values()):
            return None
        if self._intake.has_new or admission.has_news(settings) or decoding != admission.running:
            return None
        if perf_counter() - self._memory_checked > _MEMORY_CHECK_SECONDS:
            self.check_memory(settings)
        for sequence in decoding:
            if sequence.has_ended or admission.is_cramped(sequence):
                return None
            if not planner.may_run_ahead(sequence, settings):
                return None
            if planner.should_catch_up(sequence, settings, len(decoding)):
                return None
        plans = planner.plan(decoding, settings, timed=True)
        if any(plan.has_drafts for plan in plans):
            return None
        return _Batch(dict(zip(decoding, plans, strict=True)), {}, is_ahead=True)

    def _recover(self, sequences: list[Sequence], error: Exception) -> None:
        """A shared pass cannot tell whose fault it was. Each starts again, in passes of its own."""
        self._runner.abandon()
        if out_of_memory_advice(error):  # Other programs may have taken what the plan counted on.
            self._admission.prefixes.resize(0)
            memory.release_pool()
        if len(sequences) == 1:
            sequences[0].error = _failure(sequences[0], error)
            return
        log.warning("a shared pass failed; its requests go on apart", cause=_cause(error))
        for sequence in sequences:
            sequence.is_isolated = True
            self._admission.preempt(sequence)

    def _retire(self, settings: Settings) -> None:
        admission = self._admission
        ended = [each for each in (*admission.running, *admission.waiting) if each.has_ended]
        for sequence in ended:
            self._runner.close(sequence.number)
            try:
                admission.retire(sequence, settings)
            except Exception:  # The reply is whole, and only the prefix cache goes without.
                log.exception("a state could not be cached", request_id=sequence.request.id)
            if settings.context_drafts:
                self._replies.add(sequence.token_ids, len(sequence.prompt))
        if ended or perf_counter() - self._memory_checked > _MEMORY_CHECK_SECONDS:
            self.check_memory(settings)
        for sequence in ended:
            self._intake.end(sequence.ticket, sequence.error or sequence.outcome())


def _round(sequence: Sequence, plan: Plan) -> Segment:
    return Segment(sequence.number, sequence.token_ids[-1:], plan.copied, plan.depth, plan.cutoff)


def _chunk(sequence: Sequence, rows: int) -> Segment:
    start, tokens = sequence.num_computed_tokens, sequence.token_ids
    scores = sequence.request.on_prompt and not sequence.written
    return Segment(
        sequence.number,
        tokens[start : start + rows],
        picks=rows == sequence.unread,
        scored=tokens[start + 1 : start + rows + 1] if scores else (),
    )


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _failure(sequence: Sequence, error: Exception) -> MtplxError:
    """One request's failure, without the traceback that would keep its caches alive."""
    if isinstance(error, MtplxError):
        return error.with_traceback(None)
    if advice := out_of_memory_advice(error):
        log.error("a request ran out of memory", request_id=sequence.request.id, cause=str(error))
        return MtplxError(advice)
    log.error("a request failed", request_id=sequence.request.id, exc_info=error)
    return MtplxError(f"the engine failed on this request: {_cause(error)}")

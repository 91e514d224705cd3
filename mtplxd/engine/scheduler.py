"""The scheduler: chooses each step's batch, has the runner run it, and records the outputs."""

from collections.abc import Callable, Iterable
from itertools import count
from math import inf
from time import perf_counter
from typing import NamedTuple

import structlog

from mtplxd.controller.controller import DepthController
from mtplxd.drafters.ngram import ReplyIndex
from mtplxd.engine.batch import RunnerOutput, ScheduledBatch, ScheduledRequest
from mtplxd.engine.chunks import Chunker, step_seconds
from mtplxd.engine.input_queue import InputQueue
from mtplxd.engine.kv import memory
from mtplxd.engine.kv.disk.cache import DiskCache
from mtplxd.engine.planner import DraftChoice, Planner
from mtplxd.engine.queues import RequestQueues
from mtplxd.engine.request import PromptImage, RequestHandle, Round
from mtplxd.engine.runner.images import ImageEncoder, Key
from mtplxd.engine.runner.runner import Runner
from mtplxd.engine.sequence import SequenceState
from mtplxd.errors import describe, out_of_memory_advice
from mtplxd.models.protocols import LoadedModel
from mtplxd.schema.events import RoundSource
from mtplxd.settings.model import Settings

_MEMORY_CHECK_SECONDS = 1.0
_PIXELS_SECONDS = 0.02  # between looks at new requests, while another thread decodes an image
_LAST_SAVE_SECONDS = 2.5  # of the 3.5 in which the daemon exits

log = structlog.get_logger()


class _Step(NamedTuple):
    """The sequences of one step: those that decode, then those that prefill a chunk."""

    rounds: dict[SequenceState, DraftChoice]
    chunks: dict[SequenceState, int]
    overlapped: bool = False  # queued before the host had the tokens of the step before


class Scheduler:
    """The half of the engine that decides all that depends on a clock, on memory or on a client.

    A scheduler holds no arrays. It lives on the engine's thread while the model stays loaded.
    """

    def __init__(
        self,
        model: LoadedModel,
        plan: memory.MemoryPlan,
        controller: DepthController,
        input_queue: InputQueue,
        replies: ReplyIndex,
        runner: Runner | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        """A simulation brings its own runner and clock."""
        self._clock = clock or perf_counter
        backend, self.plan, self._model = model.backend, plan, model
        self._controller, self._replies = controller, replies
        self._input_queue, self._telemetry = input_queue, input_queue.telemetry
        self._numbers, self._rotation = count(), count()
        self._runner = runner or Runner(model)
        self._images, self._is_encoding = self._runner.images, False
        self.queues = RequestQueues(self._runner.caches, plan, model, self._numbers, self._images)
        self._kv, self.demand = self.queues.kv, self.queues.demand
        self._planner = Planner(controller, replies, has_margins=backend.native)
        telemetry = self._telemetry  # The controller outlives the model, so must not hold `self`.
        controller.on_decision = lambda made: telemetry.decision(made.depth, made.reason)
        self._chunker = Chunker(backend.least_chunk, backend.most_chunk)
        self._overlapped: _Step | None = None
        self._memory_checked = self._loaded = self._finished = self._clock()

    def add(self, handles: Iterable[RequestHandle]) -> None:
        for handle in handles:
            handle.submitted = max(handle.submitted, self._loaded)  # timings leave out loading
            number, eos_tokens = next(self._numbers), self._model.eos_tokens
            self.queues.waiting.append(
                SequenceState(number, handle, eos_tokens, self._controller, self._runner.caches)
            )

    def step(self, settings: Settings, *, overlap: bool = True) -> None:
        """Schedule, run, record. Without `overlap`, no later step is left in flight."""
        step, self._overlapped = self._overlapped or self._schedule(settings), None
        if step:
            started = self._finished if step.overlapped else self._clock()
            try:
                outputs = self._run(step, settings, overlap)
            except Exception as error:
                self._recover([*step.rounds, *step.chunks], error)
            else:
                self._finished = self._clock()
                self._record(step, outputs, self._finished - started)
        if not self._overlapped:
            self._retire(settings)

    def _schedule(self, settings: Settings) -> _Step | None:
        self._retire(settings)
        self._start_waiting(settings)
        running = self._next_group()
        decoding = [sequence for sequence in running if sequence.is_decoding]
        self._catch_up(decoding, settings)
        decoding = [sequence for sequence in decoding if not sequence.error]
        chunks, self._is_encoding = {}, False
        if prefilling := [sequence for sequence in running if not sequence.is_decoding]:
            plain = self._planner.plain_seconds(decoding) if decoding else None
            if self._images:
                prefilling = self._encode(self._images, prefilling, plain)
            chunks = self._chunker.schedule(prefilling, plain, self._longest_chunk(prefilling))
        timed = not (chunks or self.queues.restoring or self._is_encoding)
        choices = self._planner.plan(decoding, settings, timed=timed) if decoding else []
        rounds = dict(zip(decoding, choices, strict=True))
        return _Step(rounds, chunks) if rounds or chunks else None

    def _run(self, step: _Step, settings: Settings, overlap: bool) -> list[RunnerOutput]:
        if not step.overlapped:
            requests = [_round(*each) for each in step.rounds.items()]
            requests += [_chunk(*each) for each in step.chunks.items()]
            self._runner.start(ScheduledBatch(requests, settings.draft_top_p))
        # Plain steps need nothing from the host, so the next can be queued behind this one.
        if following := self._schedule_overlapped(step, settings) if overlap else None:
            requests = [ScheduledRequest(s.number, len(s.token_ids), ()) for s in following.rounds]
            self._runner.start(ScheduledBatch(requests, overlapped=True))
        outputs, self._overlapped = self._runner.finish(), following
        return outputs

    def _record(self, step: _Step, outputs: list[RunnerOutput], seconds: float) -> None:
        rounds = [(*each, out) for each, out in zip(step.rounds.items(), outputs, strict=False)]
        prefilled, verified = sum(step.chunks.values()), sum(out.num_verified for out in outputs)
        rows = len(rounds) + verified + prefilled
        row_seconds = seconds / rows
        self._telemetry.step(len(outputs), rows, verified, prefilled)
        if prefilled:
            self._chunker.observe(rows, seconds)
        if rounds:
            timed = not (prefilled or self.queues.restoring or self._is_encoding)
            try:
                self._planner.learn_cost(rounds, seconds, timed=timed)
            except Exception:
                log.exception("a step's cost could not be learned")
        for sequence, output in zip([*step.rounds, *step.chunks], outputs, strict=True):
            try:
                if output.error:
                    raise output.error
                if sequence in step.chunks:
                    self._record_chunk(sequence, step.chunks[sequence], output, row_seconds)
                elif not sequence.error:
                    self._record_round(sequence, step, output, row_seconds)
            except Exception as error:
                sequence.fail(error)
        if prefilled >= self._model.backend.most_chunk // 2:
            memory.release_pool()  # each chunk's buffers have sizes that no later one can reuse

    def _record_round(
        self, sequence: SequenceState, step: _Step, output: RunnerOutput, row_seconds: float
    ) -> None:
        """Append the accepted drafts and the target's next token."""
        length, choice, depth = len(sequence.token_ids), step.rounds[sequence], output.num_verified
        if sequence.finish_reason:  # This step overlapped the one in which the reply ended.
            sequence.num_computed_tokens += 1
            return self._runner.commit(sequence.number, 1, ())
        sent = sequence.append(output.sampled[: min(output.num_accepted, depth) + 1])
        new_ids = sequence.token_ids[length:]
        sequence.num_computed_tokens += len(new_ids)
        self._runner.commit(sequence.number, len(new_ids), new_ids)
        self._planner.learn(sequence, choice, output, new_ids)

        source: RoundSource = "none" if not depth else "context" if choice.ngram_drafts else "head"
        accepted, seconds = len(new_ids) - 1, (depth + 1) * row_seconds
        sequence.usage.count_round(source, depth, accepted)
        self._telemetry.round(
            sequence.request.id, source, depth, accepted, seconds, len(step.rounds), choice.why
        )
        round = Round(source, depth, tuple(output.drafts[:depth]), accepted, seconds)
        return sequence.handle.listener.on_tokens(sent, round)

    def _record_chunk(
        self, sequence: SequenceState, rows: int, output: RunnerOutput, row_seconds: float
    ) -> None:
        request, length = sequence.request, len(sequence.token_ids)
        is_first = not sequence.num_output_tokens
        sequence.prefill_seconds += rows * row_seconds
        sequence.num_computed_tokens += rows
        if request.on_prompt and output.prompt_logprobs:
            # A sequence that was preempted computes some rows again.
            first = sequence.num_computed_tokens - rows
            request.on_prompt(output.prompt_logprobs[max(0, sequence.num_scored_tokens - first) :])
            sequence.num_scored_tokens = max(sequence.num_scored_tokens, first + rows)
        sent = sequence.append(output.sampled) if output.sampled else []
        self._runner.commit(sequence.number, rows, sequence.token_ids[length:])
        if not output.sampled:
            self._kv.take_snapshot(sequence)
            return self._telemetry.prefilled(request.id, sequence.num_computed_tokens)
        if is_first:
            self._telemetry.first_token(request.id, sequence.timings)
        return sequence.handle.listener.on_tokens(sent, None)

    def _start_waiting(self, settings: Settings) -> None:
        queues = self.queues
        queues.grow(settings)
        for sequence, hit in queues.startable(settings) if queues.waiting else ():
            try:
                queues.start(sequence, hit, settings)
            except Exception as error:
                sequence.fail(error)
                queues.restoring.pop(sequence, None)
            if not sequence.error and sequence not in queues.restoring:
                self._open(sequence)
        if queues.restoring and (restored := queues.restore()):
            self._open(restored)

    def _open(self, sequence: SequenceState) -> None:
        """Introduce a sequence to the runner, the first time that its cache is ready."""
        if sequence.has_started:
            return
        sequence.has_started, cached = True, sequence.num_computed_tokens
        sequence.usage.prompt_tokens_details.cached_tokens = cached
        try:
            self._runner.open(sequence.number, sequence.request)
            self._telemetry.request_started(sequence.request.id, cached)
        except Exception as error:
            sequence.fail(error)

    def _next_group(self) -> list[SequenceState]:
        """All running sequences, unless some are isolated: then the groups alternate."""
        running, restoring = self.queues.running, self.queues.restoring
        running = [each for each in running if not each.has_ended and each not in restoring]
        groups = [[sequence] for sequence in running if sequence.is_isolated]
        if not groups:
            return running
        if shared := [sequence for sequence in running if not sequence.is_isolated]:
            groups.append(shared)
        return groups[next(self._rotation) % len(groups)]

    def _catch_up(self, decoding: list[SequenceState], settings: Settings) -> None:
        """Prefill a chunk of a draft model's backlog. That waits until the first token is out."""
        behind = self._planner.behind(decoding, settings)
        budget = self._longest_chunk(behind) if behind else 0
        for sequence in behind:
            if budget:
                tokens, started = min(budget, sequence.backlog), self._clock()
                try:
                    self._runner.caches.catch_up(sequence.number, tokens)
                except Exception as error:
                    sequence.fail(error)
                self._planner.caught_up(decoding, tokens, self._clock() - started)
                budget -= tokens

    def _encode(
        self, images: ImageEncoder, prefilling: list[SequenceState], plain: float | None
    ) -> list[SequenceState]:
        """Encode images for as long as a chunk would take. Returns the sequences that go on."""

        def unencoded(sequence: SequenceState) -> dict[Key, PromptImage]:
            return {key: each for key, each in sequence.images_left.items() if key not in images}

        if waiting := [each for each in prefilling if unencoded(each)]:
            begun = [each for each in waiting if images.key in unencoded(each)]
            sequence = min(begun or waiting, key=lambda s: (s.request.priority, -s.passed_over))
            self._is_encoding, started = True, self._clock()
            is_idle = plain is None and not any(each.next_chunk()[0] for each in prefilling)
            try:
                if not begun:
                    images.begin(*next(iter(unencoded(sequence).items())))
                deadline = started + step_seconds(plain) / (1 if is_idle else 2)
                while images.advance(_PIXELS_SECONDS * is_idle) and self._clock() < deadline:
                    pass
            except Exception as error:
                sequence.fail(error)
            sequence.prefill_seconds += self._clock() - started
        for sequence in prefilling:
            sequence.unencoded = next(iter(unencoded(sequence).values()), None)
        return [sequence for sequence in prefilling if not sequence.error]

    def _longest_chunk(self, sequences: list[SequenceState]) -> int:
        """The most rows that memory allows in a pass. They get fewer as the context grows."""
        context = max((each.num_computed_tokens for each in sequences), default=0)
        most = self._model.backend.most_chunk
        return self._model.footprint.most_rows(self.plan.pass_bytes, context, most)

    def _schedule_overlapped(self, step: _Step, settings: Settings) -> _Step | None:
        """The next step, if this one and the next are both plain for the same sequences."""
        queues, planner, decoding = self.queues, self._planner, list(step.rounds)
        if step.chunks or any(choice.has_drafts for choice in step.rounds.values()):
            return None
        if self._input_queue.has_pending or queues.may_change(settings):
            return None
        if decoding != queues.running:
            return None
        if self._clock() - self._memory_checked > _MEMORY_CHECK_SECONDS:
            self.check_memory(settings)
        for sequence in decoding:
            if sequence.has_ended or sequence.needs_more_memory:
                return None
            if not planner.may_overlap(sequence, settings):
                return None
        if planner.behind(decoding, settings):
            return None
        choices = planner.plan(decoding, settings, timed=True)
        if any(choice.has_drafts for choice in choices):
            return None
        return _Step(dict(zip(decoding, choices, strict=True)), {}, overlapped=True)

    def _recover(self, sequences: list[SequenceState], error: Exception) -> None:
        """After a failed pass, isolate its sequences, since any of them may be at fault."""
        self._runner.abandon()
        if out_of_memory_advice(error):  # Other programs may have taken what the plan counted on.
            self._kv.prefixes.resize(0)
            memory.release_pool()
        self._kv.remove_entries_in_use()
        if len(sequences) == 1:
            return sequences[0].fail(error)
        log.warning("a shared pass failed; its requests go on apart", cause=describe(error))
        for sequence in sequences:
            sequence.isolate()
            self.queues.preempt(sequence)
        return None

    def _retire(self, settings: Settings) -> None:
        queues = self.queues
        ended = [each for each in (*queues.running, *queues.waiting) if each.has_ended]
        for sequence in ended:
            self._runner.close(sequence.number)
            try:
                queues.retire(sequence, settings)
            except Exception:  # The reply is whole, and only the prefix cache goes without.
                log.exception("a sequence could not be cached", request_id=sequence.request.id)
            if settings.context_drafts:
                self._replies.add(sequence.token_ids, len(sequence.prompt), sequence.request.client)
        if self._clock() - self._memory_checked > _MEMORY_CHECK_SECONDS:
            self.check_memory(settings)
        elif ended:
            self._telemetry.memory(memory.in_use(), self._kv.prefixes.nbytes)
        for sequence in ended:
            self._input_queue.end(sequence.handle, sequence.error or sequence.outcome())

    def check_memory(self, settings: Settings) -> None:
        self._memory_checked = self._clock()
        self.queues.check_machine(settings)
        self._telemetry.memory(memory.in_use(), self._kv.prefixes.nbytes)

    def end_longest_reply(self) -> bool:
        """End the longest reply for lack of memory. Returns False if no reply has begun."""
        sequences = (*self.queues.running, *self.queues.waiting)
        begun = [each for each in sequences if each.num_output_tokens and not each.has_ended]
        if longest := max(begun, key=lambda each: len(each.token_ids), default=None):
            longest.finish_reason = "length"
            log.warning("cut a reply short, as memory is full", request_id=longest.request.id)
        return longest is not None

    def open_disk_cache(self, settings: Settings) -> None:
        if settings.disk_cache_bytes and self._model.cache_key:
            self._kv.disk = DiskCache(self._model, self._runner.caches, settings)
            self._kv.disk.scan(settings)

    def save(self, idle_seconds: float, interrupted: Callable[[], bool]) -> bool:
        """Write what is due to the disk cache. Returns whether all of it was written."""
        disk = self._kv.disk
        return not disk or disk.saver.save(self._kv.prefixes.entries, idle_seconds, interrupted)

    def close(self, settings: Settings) -> None:
        """Save all that there is time for, the running sequences' caches included."""
        if self._kv.disk is None:
            return
        deadline = perf_counter() + _LAST_SAVE_SECONDS
        try:
            if step := self._overlapped:
                self._overlapped = None
                self._record(step, self._runner.finish(), self._clock() - self._finished)
            for sequence in list(self.queues.running):
                self.queues.retire(sequence, settings)
        except Exception:
            log.exception("the running requests could not be cached")
        if not self.save(inf, lambda: perf_counter() > deadline):
            log.warning("there was no time to write all of the prefix cache to the disk")


def _round(sequence: SequenceState, choice: DraftChoice) -> ScheduledRequest:
    position, last = sequence.num_computed_tokens, sequence.token_ids[-1:]
    return ScheduledRequest(
        sequence.number, position, last, choice.ngram_drafts, choice.depth, choice.cutoff
    )


def _chunk(sequence: SequenceState, rows: int) -> ScheduledRequest:
    start, tokens = sequence.num_computed_tokens, sequence.token_ids
    is_scored = sequence.request.on_prompt and not sequence.num_output_tokens
    return ScheduledRequest(
        sequence.number,
        start,
        tokens[start : start + rows],
        samples=rows == sequence.num_uncomputed_tokens,
        scored_ids=tokens[start + 1 : start + rows + 1] if is_scored else (),
    )

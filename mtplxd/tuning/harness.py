"""The measuring harness: variants of the live settings, run on the engine's own scheduler.

    with open_bench(settings, repeats=3, max_tokens=200) as bench:
        plain, deep = bench.measure([fixed(0), fixed(3)], CODE)
    paired_ratio(deep.speeds, plain.speeds)

The prefix cache is off, no reply is remembered, each has a fixed seed, and nothing is stored.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean, median, stdev

import mlx.core as mx
import numpy as np

from mtplxd.chat.processor import ChatProcessor
from mtplxd.controller import DepthController
from mtplxd.controller.startup import new_controller
from mtplxd.controller.store import Store
from mtplxd.controller.value import accepted_share
from mtplxd.drafters.ngram import ReplyIndex
from mtplxd.engine.engine import Engine
from mtplxd.engine.input_queue import InputQueue
from mtplxd.engine.kv import memory
from mtplxd.engine.kv.prefix_cache import shared_length
from mtplxd.engine.pool.lifecycle import prepare
from mtplxd.engine.request import BlockingCollector, Completion, Request, RequestHandle, Round
from mtplxd.engine.scheduler import Scheduler
from mtplxd.errors import MtplxError, UsageError
from mtplxd.host.hardware import detect
from mtplxd.host.power import KeepAwake
from mtplxd.loader.engines import create_engine
from mtplxd.loader.loading import load_model
from mtplxd.models.protocols import LoadedModel
from mtplxd.schema.model import ModelInfo
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry
from mtplxd.tuning.prompts import Prompt, as_messages, background
from mtplxd.tuning.timing import interleaved

Load = Callable[[Settings], LoadedModel]


@dataclass(frozen=True, eq=False)
class Variant:
    """A named set of changes to the live settings, with the drafter or as if there were none."""

    name: str
    changes: Mapping[str, object] = field(default_factory=dict)
    has_drafter: bool = True


def depth_label(depth: int) -> str:
    return f"D{depth}" if depth else "AR"


def fixed(depth: int) -> Variant:
    """A fixed depth, with no n-gram drafts."""
    return Variant(depth_label(depth), {"draft_block_size": depth, "context_drafts": False})


POLICY = Variant("auto", {"context_drafts": False})
NO_DRAFTER = Variant("no drafter", fixed(0).changes, has_drafter=False)


@dataclass(frozen=True)
class Run:
    """One timed reply."""

    request: Request
    completion: Completion
    peak_bytes: int  # of MLX's arrays, the weights included

    @property
    def decoded(self) -> int:
        """The tokens from rounds. The first token comes from prefill, and an end token counts."""
        return len(self.completion.tokens) - (self.completion.outcome.finish_reason != "stop")

    @property
    def seconds(self) -> float:
        rate = self.completion.outcome.timings.decode_tokens_per_second
        return self.decoded / rate if rate else 0.0


@dataclass(frozen=True)
class Measurement:
    """One variant's timed replies, and the figures that follow from them."""

    name: str
    runs: list[Run]
    prompts: int  # the number of runs in each repeat

    @property
    def repeats(self) -> list[list[Run]]:
        return [self.runs[i : i + self.prompts] for i in range(0, len(self.runs), self.prompts)]

    @property
    def speeds(self) -> list[float]:
        """Tokens decoded each second, in each repeat."""
        return [
            sum(run.decoded for run in repeat) / sum(run.seconds for run in repeat)
            for repeat in self.repeats
        ]

    @property
    def speed(self) -> float:
        return median(self.speeds)

    @property
    def spread(self) -> float | None:
        """The standard deviation of the repeats' speeds, as a share of their mean."""
        speeds = self.speeds
        return stdev(speeds) / fmean(speeds) if len(speeds) > 1 else None

    @property
    def prefill_speeds(self) -> list[float]:
        return [run.completion.outcome.timings.prefill_tokens_per_second for run in self.runs]

    @property
    def rounds(self) -> list[Round]:
        return [each for run in self.runs for each in run.completion.rounds]

    @property
    def tokens_per_round(self) -> float:
        return fmean(each.accepted + 1 for each in self.rounds)

    @property
    def mean_depth(self) -> float:
        return fmean(each.depth for each in self.rounds)

    @property
    def acceptance(self) -> float | None:
        """The share of all drafts that were accepted."""
        return accepted_share(self.tokens_per_round, self.mean_depth) if self.mean_depth else None


class Bench:
    """A loaded model, and a scheduler for each variant, all on the caller's thread."""

    def __init__(self, settings: Settings, load: Load, repeats: int, max_tokens: int) -> None:
        self.repeats, self._max_tokens = repeats, max_tokens
        self._settings = settings.model_copy(
            update={"draft_block_size": None, "prefix_cache_bytes": 0, "disk_cache_bytes": 0}
        )
        self.model = model = load(self._settings)
        self.info = model.info
        self.memory_plan = prepare(model, memory.usable(model.backend.capacity()))
        self._chat = ChatProcessor(model, settings.chat_template)
        self._input_queue = InputQueue(Telemetry())
        self._schedulers: dict[str, Scheduler] = {}

    def require_drafter(self) -> None:
        if not self.info.depths.maximum:
            raise MtplxError(
                f"{self.info.id} was loaded without a drafter, so it has no depths to compare. "
                f"`mtplxd inspect {self.info.id}` says how to get one."
            )

    def measure(
        self,
        variants: Sequence[Variant],
        prompts: Sequence[Prompt],
        title: str = "",
        *,
        padded_to: int = 0,
        ignore_eos: bool = False,
    ) -> list[Measurement]:
        """After one untimed reply each, interleave the variants on each prompt, `repeats` times."""
        requests = [
            replace(self.request(prompt, self._max_tokens, seed, padded_to), ignore_eos=ignore_eos)
            for seed, prompt in enumerate(prompts)
        ]
        runs = interleaved(self.run, variants, [requests[-1], *requests * self.repeats], title)
        found = [Measurement(each.name, runs[each][1:], len(prompts)) for each in variants]
        if not all(sum(run.decoded for run in runs) for each in found for runs in each.repeats):
            raise MtplxError("The replies ended too soon to be timed. Use prompts that draw more.")
        return found

    def run(self, variant: Variant, request: Request) -> Run:
        return self.run_together(variant, [request])[0]

    def run_together(self, variant: Variant, requests: Sequence[Request]) -> list[Run]:
        settings, queue = self._settings.with_changes(variant.changes), self._input_queue
        if variant.name not in self._schedulers:
            # Each variant has a controller of its own, so that none learns from another.
            controller = _new_controller(self.info, settings)
            model = self.model if variant.has_drafter else replace(self.model, drafter=None)
            self._schedulers[variant.name] = Scheduler(
                model, self.memory_plan, controller, queue, ReplyIndex(0)
            )
        scheduler, collectors = self._schedulers[variant.name], []
        for request in requests:
            collectors.append(BlockingCollector())
            queue.add(
                RequestHandle(request, collectors[-1], self.memory_plan.most_tokens), len(requests)
            )
        mx.reset_peak_memory()
        scheduler.add(queue.take(queue.pending()))
        while queue.busy:
            scheduler.step(settings)
        replies = zip(requests, collectors, strict=True)
        return [Run(request, each.result(), memory.peak()) for request, each in replies]

    def request(
        self, prompt: Prompt, max_tokens: int, seed: int = 0, padded_to: int = 0
    ) -> Request:
        """The request that the daemon would make, padded with background text to some length."""
        request = self._prepare(prompt, max_tokens, seed)
        tokens = list(request.prompt)
        if (length := max(padded_to, len(tokens))) >= self.info.context_length:
            raise UsageError(
                f"A prompt of {length} tokens leaves no space for a reply in this model's context "
                f"of {self.info.context_length}."
            )
        if (missing := padded_to - len(tokens)) > 0:
            # The user's message starts where another prompt's tokens first differ.
            start = shared_length(np.array(tokens), np.array(self._prepare("?", 1, seed).prompt))
            text = background(8 * missing) + ".\n\n"
            filler = self.model.tokenizer.encode(text, add_special_tokens=False)
            tokens[start:start] = filler[-missing:]
            return replace(request, prompt=tokens, boundaries=())
        return request

    def _prepare(self, content: Prompt, max_tokens: int, seed: int) -> Request:
        fields = {"max_tokens": max_tokens, "seed": seed}
        body = (
            CompletionRequest.parse({**fields, "prompt": content})
            if isinstance(content, str) and not self.model.tokenizer.has_chat_template
            else ChatRequest.parse({**fields, "messages": as_messages(content)})
        )
        return self._chat.prepare(body, self._settings, "measurement").request


def measuring_engine(
    settings: Settings, telemetry: Telemetry | None = None, load: Load = load_model
) -> Engine:
    """An engine that stores nothing, and remembers no reply."""
    return create_engine(
        settings, telemetry, load=load, make_controller=_new_controller, remembered_tokens=0
    )


def _new_controller(info: ModelInfo, settings: Settings) -> DepthController:
    hardware = detect(info.backend)
    profile = Store(info, hardware).profile() if settings.draft_block_size is None else None
    return new_controller(info, settings, hardware, profile)


@contextmanager
def open_bench(
    settings: Settings, repeats: int = 3, max_tokens: int = 200, load: Load = load_model
) -> Iterator[Bench]:
    awake = KeepAwake()
    awake.hold()
    try:
        yield Bench(settings, load, repeats, max_tokens)
    finally:
        awake.release()
        memory.return_to_system()

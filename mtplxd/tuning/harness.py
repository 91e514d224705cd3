"""The one way to measure: named variants take turns on the scheduler and runner that serve.

    with open_bench(settings) as bench:
        found = bench.measure([fixed(0), fixed(3), POLICY], CODE, repeats=3, max_tokens=200)
    found["D3"].speed / found["AR"].speed

The prefix cache is off, no reply is remembered, each has a fixed seed, and nothing is stored.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product

import mlx.core as mx

from mtplxd.chat import Chat
from mtplxd.controller import DepthController
from mtplxd.controller.startup import new_controller
from mtplxd.controller.store import Store
from mtplxd.drafters.ngram import ReplyIndex
from mtplxd.engine.collector import BlockingCollector, Completion
from mtplxd.engine.engine import Engine
from mtplxd.engine.input_queue import InputQueue
from mtplxd.engine.kv import memory
from mtplxd.engine.pool.lifecycle import prepare
from mtplxd.engine.request import Request, RequestHandle
from mtplxd.engine.scheduler import Scheduler
from mtplxd.errors import MtplxError, UsageError
from mtplxd.host.awake import KeepAwake
from mtplxd.host.hardware import detect
from mtplxd.loader.engines import create_engine
from mtplxd.loader.loading import load_model
from mtplxd.models.protocols import LoadedModel
from mtplxd.schema.model import ModelInfo
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.settings import Settings
from mtplxd.telemetry import Telemetry
from mtplxd.tuning.measurement import Measurement, Run
from mtplxd.tuning.prompts import Prompt, as_messages, background
from mtplxd.tuning.verdict import depth_label

Load = Callable[[Settings], LoadedModel]
# Gets what is about to run, the number of replies done, and the number in all.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Variant:
    """Live settings to change. Without `head`, at depth 0, the model runs as if it had none."""

    name: str
    changes: Mapping[str, object] = field(default_factory=dict)
    head: bool = True


def fixed(depth: int) -> Variant:
    """A fixed depth, drafted by the head alone."""
    return Variant(depth_label(depth), {"draft_block_size": depth, "context_drafts": False})


POLICY = Variant("auto", {"context_drafts": False})
HEADLESS = Variant("no head", fixed(0).changes, head=False)


class Bench:
    """A loaded model, and a scheduler for each variant, all on the caller's thread."""

    def __init__(self, settings: Settings, load: Load) -> None:
        self._settings = settings.model_copy(
            update={"draft_block_size": None, "prefix_cache_bytes": 0, "disk_cache_bytes": 0}
        )
        self.model = model = load(self._settings)
        self.info = model.info
        self._plan = prepare(model, memory.usable(model.backend.capacity()))
        self._chat = Chat(model.tokenizer, model.info, model.eos_tokens, model.generation_config)
        self._input_queue = InputQueue(Telemetry())
        self._schedulers: dict[str, Scheduler] = {}

    def require_head(self) -> None:
        if not self.info.depths.maximum:
            raise MtplxError(
                f"{self.info.id} was loaded without a draft head, so it has no depths to compare. "
                f"`mtplxd inspect {self.info.id}` says how to get one."
            )

    def measure(
        self,
        variants: Sequence[Variant],
        prompts: Sequence[Prompt],
        *,
        repeats: int,
        max_tokens: int,
        ignore_eos: bool = False,
        progress: Progress | None = None,
    ) -> dict[str, Measurement]:
        """After one untimed reply each, the variants take turns on each prompt, `repeats` times."""
        requests = [
            replace(self.request(prompt, max_tokens, seed), ignore_eos=ignore_eos)
            for seed, prompt in enumerate(prompts)
        ]
        turns: list[tuple[Variant, Request, int | None]] = [
            (variant, requests[-1], None) for variant in variants
        ]
        for turn, (repeat, request) in enumerate(product(range(repeats), requests)):
            # Whoever goes first finds a cooler chip, so that rotates.
            first = turn % len(variants)
            turns += [(each, request, repeat) for each in (*variants[first:], *variants[:first])]
        found = {variant.name: Measurement([[] for _ in range(repeats)]) for variant in variants}
        for done, (variant, request, counts_for) in enumerate(turns):
            if progress:
                progress(variant.name, done, len(turns))
            mx.reset_peak_memory()
            completion = self.run(variant, request)
            if counts_for is not None:
                run = Run(request, completion, mx.get_peak_memory())
                found[variant.name].repeats[counts_for].append(run)
        if not all(each.decoded for each in found.values()):
            raise MtplxError("The replies ended too soon to be timed. Use prompts that draw more.")
        return found

    def run(self, variant: Variant, request: Request) -> Completion:
        return self.run_together(variant, [request])[0]

    def run_together(self, variant: Variant, requests: Sequence[Request]) -> list[Completion]:
        settings, queue = self._settings.with_changes(variant.changes), self._input_queue
        if variant.name not in self._schedulers:
            # Each variant has a controller of its own, so that none learns from another.
            controller = _new_controller(self.info, settings)
            model = self.model if variant.head else replace(self.model, drafter=None)
            self._schedulers[variant.name] = Scheduler(
                model, self._plan, controller, queue, ReplyIndex(0)
            )
        scheduler, collectors = self._schedulers[variant.name], []
        for request in requests:
            collectors.append(BlockingCollector())
            queue.add(RequestHandle(request, collectors[-1], self._plan.most_tokens), len(requests))
        scheduler.add(queue.take(queue.pending()))
        while queue.busy:
            scheduler.step(settings)
        return [collector.wait() for collector in collectors]

    def request(self, prompt: Prompt, max_tokens: int, seed: int = 0) -> Request:
        """The request that the daemon would make of a prompt, with the same sampling."""
        request = self._prepare(prompt.content, max_tokens, seed)
        tokens = list(request.prompt)
        if max(prompt.context_tokens, len(tokens)) >= self.info.context_length:
            raise UsageError(
                f"A prompt of {max(prompt.context_tokens, len(tokens))} tokens leaves no room for "
                f"a reply in this model's context of {self.info.context_length}."
            )
        if (missing := prompt.context_tokens - len(tokens)) > 0:
            # The user's turn starts where another prompt's tokens first differ.
            pairs = zip(tokens, self._prepare("?", 1, seed).prompt, strict=False)
            start = [*(mine == other for mine, other in pairs), False].index(False)
            text = background(8 * missing) + ".\n\n"
            filler = self.model.tokenizer.encode(text, add_special_tokens=False)
            tokens[start:start] = filler[-missing:]
        return replace(request, prompt=tokens, boundaries=())

    def _prepare(self, content: str | list[object], max_tokens: int, seed: int) -> Request:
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
def open_bench(settings: Settings, load: Load = load_model) -> Iterator[Bench]:
    awake = KeepAwake()
    awake.hold()
    try:
        yield Bench(settings, load)
    finally:
        awake.release()
        memory.return_to_system()

"""`mtplxd bench` on a real model: speed by depth, by length of prompt and by clients."""

import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from pydantic import BaseModel

from mtplxd.api.private import private_daemon
from mtplxd.cli.flags import settings_from
from mtplxd.cli.tune import DaemonWatch, within_maximum
from mtplxd.client import MTPLXClient
from mtplxd.errors import UsageError
from mtplxd.host.terminal import note
from mtplxd.schema.model import ModelInfo
from mtplxd.schema.usage import Timings, Usage
from mtplxd.settings import Settings
from mtplxd.tuning import benchmarks
from mtplxd.tuning.harness import measuring_engine, open_bench
from mtplxd.tuning.prompts import CODE, KINDS, PROSE, as_messages


def depth_grid(args: Namespace) -> None:
    built_in = {kind: prompts[: args.prompts_per_kind] for kind, prompts in KINDS.items()}
    kinds, grids = {"your prompts": args.prompts} if args.prompts else built_in, []
    with _watched(args) as settings, open_bench(settings, args.repeats, args.max_tokens) as bench:
        bench.require_drafter()
        maximum = bench.info.depths.maximum
        depths = within_maximum(args.depths or range(maximum + 1), maximum)
        for context, kind in product(_that_fit(args.contexts, bench.info, args.max_tokens), kinds):
            grids.append(benchmarks.depth_grid(bench, kind, kinds[kind], context, depths))
            if not args.json:
                print(benchmarks.grid_table(grids[-1]), end="\n\n", flush=True)
    if args.json:
        print(_json(bench.info, grids))


def prefill(args: Namespace) -> None:
    with _watched(args) as settings, open_bench(settings, args.repeats, args.max_tokens) as bench:
        lengths = _that_fit(args.lengths, bench.info, args.max_tokens)
        rows = [benchmarks.prefill_row(bench, length) for length in lengths]
    print(_json(bench.info, rows) if args.json else benchmarks.prefill_table(rows))


def concurrency(args: Namespace) -> None:
    prompts = args.prompts or [prompt for pair in zip(CODE, PROSE, strict=True) for prompt in pair]

    def complete(number: int) -> tuple[Usage, Timings]:
        content, client = prompts[number % len(prompts)], MTPLXClient(socket)
        fields = {"max_tokens": args.max_tokens, "seed": number, "ignore_eos": True}
        reply = (
            client.completion(content, **fields)
            if isinstance(content, str) and not engine.tokenizer.has_chat_template
            else client.chat_completion(as_messages(content), **fields)
        )
        return Usage.model_validate(reply["usage"]), Timings.model_validate(reply["timings"])

    with _watched(args) as settings:
        # Prompts are sent more than once, and must not be found in the prefix cache.
        settings = settings.with_changes({"prefix_cache_bytes": 0, "idle_unload_seconds": "off"})
        with private_daemon(settings, measuring_engine) as (socket, engine):
            rows = benchmarks.concurrency_rows(complete, args.clients, args.repeats)
    print(_json(engine.info, rows) if args.json else benchmarks.concurrency_table(rows))


@contextmanager
def _watched(args: Namespace) -> Iterator[Settings]:
    """The settings to measure with. Warns afterwards if a daemon used the machine meanwhile."""
    settings = settings_from(args)
    daemon = DaemonWatch(settings)
    yield settings
    if daemon.competed():
        note("The daemon competed for the machine, so these figures are too low.")


def _that_fit(lengths: Sequence[int], info: ModelInfo, max_tokens: int) -> list[int]:
    kept = [length for length in lengths if length + max_tokens <= info.context_length]
    reason = f"with the reply, it is more than this model's context of {info.context_length} tokens"
    if not kept:
        raise UsageError(f"A prompt of {lengths[0]} tokens is too long: {reason}.")
    for length in lengths[len(kept) :]:
        note(f"Skipping length {length}: {reason}.")
    return kept


def _json(info: ModelInfo, results: Sequence[BaseModel]) -> str:
    rows = [each.model_dump() for each in results]
    return json.dumps({"model": info.model_dump(), "results": rows}, indent=2)

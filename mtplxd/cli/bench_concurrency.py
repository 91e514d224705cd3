"""`mtplxd bench concurrency`: a daemon of its own, and clients that keep it busy."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mtplxd.cli.measuring import DaemonWatch, add_measuring_flags, numbers, print_json
from mtplxd.cli.options import settings_from
from mtplxd.paths import absolute
from mtplxd.schema.usage import Timings, Usage
from mtplxd.tuning.display import note, percent, progress_bar, table
from mtplxd.tuning.prompts import CODE, PROSE, as_messages, read_prompts

if TYPE_CHECKING:
    from mtplxd.tuning.concurrency import ConcurrencyRow

_MOST_CLIENTS = 64


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(benchmark=run)
    parser.add_argument(
        "--clients",
        type=numbers(1, _MOST_CLIENTS),
        default=[1, 2, 4, 8],
        metavar="LIST",
        help="How many send requests at once (default: 1,2,4,8).",
    )
    parser.add_argument("--prompts", type=absolute, metavar="FILE", help="Your own, as for tune.")
    more = "draft_block_size", "context_drafts", "max_running_requests"
    add_measuring_flags(parser, max_tokens=200, more_settings=more)


def run(args: argparse.Namespace) -> None:
    from mtplxd.api.private import private_daemon
    from mtplxd.client import MTPLXClient
    from mtplxd.tuning.concurrency import concurrency_rows
    from mtplxd.tuning.harness import measuring_engine

    settings = settings_from(args)
    built_in = [prompt for pair in zip(CODE, PROSE, strict=True) for prompt in pair]
    prompts = read_prompts(args.prompts) if args.prompts else built_in
    watch = DaemonWatch(settings)
    # Prompts come round again, and neither their states nor their replies may be at hand then.
    settings = settings.model_copy(update={"prefix_cache_bytes": 0, "idle_unload_seconds": None})
    with private_daemon(settings, measuring_engine) as (socket, engine), progress_bar("") as bar:

        def complete(number: int) -> tuple[Usage, Timings]:
            content = prompts[number % len(prompts)].content
            fields = {"max_tokens": args.max_tokens, "seed": number, "ignore_eos": True}
            with MTPLXClient(socket) as client:
                reply = (
                    client.completion(content, **fields)
                    if isinstance(content, str) and not engine.tokenizer.has_chat_template
                    else client.chat_completion(as_messages(content), **fields)
                )
            return Usage.model_validate(reply["usage"]), Timings.model_validate(reply["timings"])

        rows = concurrency_rows(complete, args.clients, repeats=args.repeats, progress=bar)
    if args.json:
        print_json(rows, model=engine.info.model_dump())
    else:
        print(_text(rows))
    if watch.competed():
        note("The daemon competed for the machine, so these figures are too low.")


def _text(results: Sequence["ConcurrencyRow"]) -> str:
    rows = [
        ["clients", "total t/s", f"vs {results[0].clients}", "t/s each", "first token", "drafted"]
    ]
    for row in results:
        total = [f"{row.total_tokens_per_second:.1f}", f"{row.against_fewest:.2f}×"]
        each = [f"{row.tokens_per_second_each:.1f}", f"{row.first_token_seconds:.2f} s"]
        rows.append([str(row.clients), *total, *each, percent(row.drafted_share)])
    return table(rows)

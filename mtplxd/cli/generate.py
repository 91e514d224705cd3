"""`mtplxd generate`: one reply from an engine in this process."""

import dataclasses
import gc
import json
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from mtplxd.cli.flags import flags_from
from mtplxd.cli.printing import ReplyPrinter
from mtplxd.errors import UsageError
from mtplxd.paths import absolute, read_standard_input

if TYPE_CHECKING:
    from mtplxd.generation import Generation


def run(args: Namespace) -> None:
    # Importing mlx-lm makes millions of objects, and full collections of them delay the reply.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    prompt = read_standard_input() if args.prompt == "-" else args.prompt
    if not prompt or not (args.raw or prompt.strip()):
        raise UsageError("The prompt is empty. Give some text, or - to read standard input.")
    if args.trace is not None:
        _write_trace(args.trace, "", mode="a")  # fails now rather than after the reply

    from mtplxd.chat.output.deltas import Content, Delta, Reasoning
    from mtplxd.generation import generate

    printer = ReplyPrinter(exact=not sys.stdout.isatty())

    def show(delta: Delta) -> None:
        if isinstance(delta, Content):
            printer.content(delta.text)
        elif isinstance(delta, Reasoning):
            printer.reasoning(delta.text)

    result = generate(
        prompt,
        images=args.image,
        max_tokens=args.max_tokens,
        seed=args.seed,
        stop=args.stop,
        raw=args.raw,
        ignore_eos=args.ignore_eos,
        on_delta=None if args.json else show,
        **flags_from(args),
    )
    if args.trace is not None:
        lines = [json.dumps(dataclasses.asdict(round)) + "\n" for round in result.rounds]
        _write_trace(args.trace, "".join(lines), mode="w")
    if args.json:
        print(json.dumps(result.model_dump()))
    else:
        printer.end_reasoning()
        print(flush=True)
        print(f"\n{_summary(result)}", file=sys.stderr)


def _write_trace(path: str, text: str, mode: str) -> None:
    # Not replaced atomically, since the trace may be a pipe or a device.
    try:
        with absolute(path).open(mode) as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write the trace to {path}: {error.strerror}.") from error


def _summary(result: "Generation") -> str:
    usage, timings = result.usage, result.timings
    ending = " (cut off at the token limit)" if result.finish_reason == "length" else ""
    lines = [
        f"prompt: {usage.prompt_tokens} tokens, {timings.prefill_tokens_per_second:.0f} t/s, "
        f"first token after {timings.time_to_first_token_seconds:.2f} s",
        f"reply:  {usage.completion_tokens} tokens{ending}, "
        f"{timings.decode_tokens_per_second:.1f} t/s on {result.backend}",
    ]
    counts = zip(usage.accepted_by_depth, usage.drafted_by_depth, strict=True)
    shares = [f"D{depth} {_share(*count)}" for depth, count in enumerate(counts, 1)]
    if usage.context_drafts.drafted:
        ngrams = usage.context_drafts
        shares.append(f"from the context {_share(ngrams.accepted, ngrams.drafted)}")
    if shares:
        lines.append(f"drafts accepted: {', '.join(shares)}")
    if result.head is None:
        lines.append("no drafter is loaded, so decoding was plain apart from any n-gram drafts")
    return "\n".join(lines)


def _share(accepted: int, drafted: int) -> str:
    return f"{accepted / drafted:.0%} ({accepted}/{drafted})"

"""`mtplxd train-head`: train a draft head for a model that has none."""

import argparse
import dataclasses
import importlib
import json
import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path

from mtplxd.cli.options import add_json_flag, add_settings_flags, settings_from

_RECIPE_FLAGS = (
    ("tokens", int, 1, "Text to gather. Default: 400000 on a CPU, 50000000 on a GPU."),
    ("write_minutes", float, 0.01, "Stop gathering text after this long. Default: 15."),
    ("steps", int, 1, "Training steps. Default: eight passes over the text."),
    ("train_minutes", float, 0.01, "Finish training within this long. Default: 20."),
    ("batch_size", int, 1, "Rows of 512 tokens in a step. Default: 2 on a CPU, up to 32 on a GPU."),
    ("seed", int, 0, "Seed of the text and the weights. Default: 0."),
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="A new folder for the head, or that of an interrupted run.",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FILE",
        help="Plain text or JSON Lines to train on. Default: text that the model writes.",
    )
    for name, kind, least, about in _RECIPE_FLAGS:
        number = _number(kind, least, 1024 if name == "batch_size" else 10**9)
        parser.add_argument(f"--{name.replace('_', '-')}", type=number, metavar="N", help=about)
    add_json_flag(parser)
    add_settings_flags(parser, only=("model", "trust_remote_code"))


def run(args: argparse.Namespace) -> int:
    _import_mlx()
    from mtplxd.training.recipe import Recipe
    from mtplxd.training.run import train_head

    flags = {name: getattr(args, name) for name, *_ in _RECIPE_FLAGS}
    recipe = Recipe(**{name: value for name, value in flags.items() if value is not None})
    out, data = args.out.expanduser(), args.data and args.data.expanduser()
    try:
        report = train_head(settings_from(args), out, recipe, data, _Progress())
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to resume.", file=sys.stderr)
        raise

    if args.json:
        print(json.dumps(dataclasses.asdict(report)))
        return 0
    print(f"Trained for {report.steps:,} steps on {report.tokens:,} tokens.")
    print(
        f"Greedy rounds accepted through each depth, on {report.held_out_tokens:,} held-out tokens:"
    )
    for depth, share in enumerate(report.acceptance, 1):
        print(f"  {depth}  {share:6.1%}")
    print("Use it with: mtplxd serve", shlex.join(["--model", report.model, "--head", report.head]))
    return 0


def _import_mlx() -> None:
    # MLX's CUDA back end aborts once it has met twice as many graphs as this cache holds.
    os.environ.setdefault("MLX_CUDA_GRAPH_CACHE_SIZE", "8000")
    # Python binds a library's symbols as it loads, which is too soon for cpu.use_fast_blas().
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    try:
        importlib.import_module("mlx.core")
    finally:
        sys.setdlopenflags(flags)


def _number(kind: type[float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return value

    return number


class _Progress:
    """One line that rewrites itself on a terminal; elsewhere, a line every ten seconds."""

    def __init__(self) -> None:
        self._stage, self._shown_at = "", 0.0
        self._started = time.monotonic()

    def __call__(self, stage: str, share: float, detail: str) -> None:
        now, terminal = time.monotonic(), sys.stderr.isatty()
        if stage == self._stage and share < 1 and now - self._shown_at < (0.2 if terminal else 10):
            return
        minutes, seconds = divmod(int(now - self._started), 60)
        line = f"{minutes:3}:{seconds:02}  {stage:<9} {share:4.0%}  {detail}".rstrip()
        end = "\n" if share == 1 or not terminal else ""
        print(f"\r{line}\x1b[K" if terminal else line, end=end, file=sys.stderr, flush=True)
        self._stage, self._shown_at = stage, now

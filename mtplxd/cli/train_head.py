"""`mtplxd train-head`: train a draft head for a model that has none."""

import dataclasses
import importlib
import json
import os
import shlex
import sys
import time
from argparse import Namespace

from mtplxd.cli.flags import settings_from
from mtplxd.paths import absolute


def run(args: Namespace) -> None:
    _import_mlx()
    from mtplxd.training.config import TrainingConfig
    from mtplxd.training.run import train_head

    names = {field.name for field in dataclasses.fields(TrainingConfig)}
    config = TrainingConfig(**{k: v for k, v in vars(args).items() if k in names and v is not None})
    out, data = absolute(args.out), None if args.data is None else absolute(args.data)
    try:
        report = train_head(settings_from(args), out, config, data, _Progress())
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to resume.", file=sys.stderr)
        raise

    if args.json:
        return print(json.dumps(dataclasses.asdict(report)))
    print(f"Trained for {report.steps:,} steps on {report.tokens:,} tokens.")
    held_out = f"{report.held_out_tokens:,} held-out tokens"
    print(f"Greedy rounds accepted through each depth, on {held_out}:")
    for depth, share in enumerate(report.acceptance, 1):
        print(f"  {depth}  {share:6.1%}")
    print("Use it with: mtplxd serve", shlex.join(["--model", report.model, "--head", report.head]))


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


class _Progress:
    """Shows progress: on a terminal as one line, and elsewhere as a line every ten seconds."""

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

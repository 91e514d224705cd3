"""`mtplxd status`: the daemon's state, and each setting in force with its source."""

import argparse
import json
from datetime import timedelta
from typing import TYPE_CHECKING

from mtplxd.cli.connection import add_connection_flags, client_from, settings_table
from mtplxd.cli.options import add_json_flag
from mtplxd.errors import printable
from mtplxd.schema.controls import DEPTH_SOURCE_NAMES

if TYPE_CHECKING:
    from mtplxd.schema.stats import ModelStats, Stats


def configure(parser: argparse.ArgumentParser) -> None:
    add_connection_flags(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    client = client_from(args)
    stats, applied = client.stats(), client.settings()
    if args.json:
        extra = {"address": client.address, "settings": applied.values()}
        print(json.dumps({**stats.model_dump(mode="json"), **extra, "sources": applied.sources}))
    else:
        uptime = timedelta(seconds=round(stats.uptime_seconds))
        print(printable(f"mtplxd {stats.version} is {stats.status} at {client.address}"))
        for label, text in {"uptime": str(uptime), **_model(stats), **_work(stats)}.items():
            print(f"  {label:9} {printable(text)}")
        for model in stats.models[1:]:
            print(f"  {'also':9} {printable(_other_model(model))}")
        print(f"\n{settings_table(applied)}")
    return 0 if stats.status in ("loading", "ready", "unloaded") else 1


def _model(stats: "Stats") -> dict[str, str]:
    model, control = stats.model, stats.draft_control
    if model is None or control is None:
        return {}
    lines = {
        "model": f"{model.id} ({model.family}, quantization {model.quantization}, "
        f"context {model.context_length})",
        "back end": model.backend,
        "head": model.head or "none, so decoding is plain apart from drafts from the context",
    }
    if model.backend == "cpu-stock":
        lines["back end"] += " (slow: see `mtplxd doctor`)"
    if stats.head_probably_mismatched:
        lines["head"] += " (almost never accepted, so probably mismatched)"
    if model.head:
        lines["depth"] = (
            f"{stats.depth} of {control.maximum}, policy {stats.policy}; "
            f"starts at {control.default}, from {DEPTH_SOURCE_NAMES[control.source]}"
        )
    return lines


def _other_model(model: "ModelStats") -> str:
    if model.status == "failed":
        return f"{model.id} did not load: {model.failure}"
    return (
        f"{model.id} is {model.status}: {model.active_requests} active, "
        f"{model.queued_requests} queued, {sum(model.totals.requests.values())} finished"
    )


def _work(stats: "Stats") -> dict[str, str]:
    speed, memory = stats.speed, stats.memory
    lines = {
        "requests": f"{stats.active_requests} active, {stats.queued_requests} queued, "
        f"{sum(stats.totals.requests.values())} finished",
        "memory": f"{memory.process_bytes / 1e6:.0f} MB resident, {memory.mlx_bytes / 1e6:.0f} MB "
        f"in MLX, {memory.prefix_cache_bytes / 1e6:.0f} MB of it the prefix cache",
    }
    if speed.decode_tokens_per_second:
        lines["speed"] = f"{speed.decode_tokens_per_second:.1f} t/s"
        if speed.speedup:
            estimate = " (estimated)" if speed.plain_is_estimate else ""
            lines["speed"] += f", {speed.speedup:.2f}× plain decoding{estimate}"
    if tried := [row for row in stats.acceptance.recent if row.acceptance is not None]:
        lines["accepted"] = ", ".join(f"D{row.depth} {row.acceptance:.0%}" for row in tried)
    return lines

"""mtplxd inspect: whether a checkpoint has a usable head, and what to do if it has none."""

import argparse
import dataclasses
import json

from mtplxd.cli.options import add_json_flag, add_settings_flags, settings_from
from mtplxd.cli.tables import size
from mtplxd.errors import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        nargs="?",
        metavar="MODEL",
        help="A hub id or a folder. By default, the model in the settings.",
    )
    add_json_flag(parser)
    add_settings_flags(parser, only=("model", "head", "quantize", "kv_bits", "trust_remote_code"))


def run(args: argparse.Namespace) -> int:
    from mtplxd.loader.inspection import CACHE_TOKENS, inspect
    from mtplxd.models.backend import default_model

    settings = settings_from(args)
    name = args.checkpoint if args.checkpoint is not None else settings.model or default_model()
    report = inspect(name, settings)
    if args.json:
        print(json.dumps(dataclasses.asdict(report) | {"depths": report.depths.model_dump()}))
    else:
        memory = f"{size(report.weight_bytes)} of weights"
        if report.cache_bytes is not None:
            memory += f", plus about {size(report.cache_bytes)} for {CACHE_TOKENS:,} tokens"
        depths = report.depths
        head = ", ".join(filter(None, [report.head_status, report.head_layout]))
        lines = {
            "Model": report.model + ("" if report.downloaded else " (not downloaded)"),
            "Family": report.family,
            "Layout": report.layout,
            "Quantization": report.quantization,
            "Context": f"{report.context_length:,} tokens",
            "Head": head if report.head in (None, report.model) else f"{report.head} ({head})",
            "Depths": f"{depths.minimum} to {depths.maximum}, default {depths.default}"
            if depths.maximum
            else "0 (plain decoding)",
            "Memory": memory,
            "Next step": report.next_step,
        }
        if report.left_to_mlx:
            lines["Slow parts"] = f"{', '.join(report.left_to_mlx)} (on MLX's stock CPU kernels)"
        for label, value in lines.items():
            print(f"{label:<14}{printable(value)}")
    return 1 if report.head_status == "unusable" else 0

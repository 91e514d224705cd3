"""`mtplxd status` shows the daemon's state. `mtplxd settings` shows, changes and saves settings."""

import json
from argparse import Namespace
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

from rich.filesize import decimal

from mtplxd.client import MTPLXClient, NotRunningError
from mtplxd.errors import UsageError
from mtplxd.host.terminal import note, say
from mtplxd.schema.controls import DEPTH_SOURCE_NAMES, AppliedSettings
from mtplxd.schema.stats import ModelStats, Stats
from mtplxd.settings import LIVE_SETTINGS, Settings, save_settings
from mtplxd.settings.loading import read_config, read_key
from mtplxd.settings.model import MODEL_SETTINGS, as_typed, parse_value, setting_name

HEALTHY = ("loading", "ready", "unloaded")
_SOURCES = {"live": "live change", "file": "config.toml"}
_VALUE_WIDTH = 28


def status(args: Namespace) -> int:
    client = MTPLXClient(args.socket, url=args.url)
    stats, applied = client.stats(), client.settings()
    if args.json:
        extra = {"address": client.address, "settings": applied.values()}
        print(json.dumps({**stats.model_dump(mode="json"), **extra, "sources": applied.sources}))
    else:
        uptime = timedelta(seconds=round(stats.uptime_seconds))
        lines = [("uptime", str(uptime)), *_model(stats).items(), *_work(stats).items()]
        lines += [("also", _other_model(model)) for model in stats.models[1:]]
        say(f"mtplxd {stats.version} is {stats.status} at {client.address}")
        say(*(f"  {label:9} {text}" for label, text in lines), "", *_settings_lines(applied, []))
    return 0 if stats.status in HEALTHY else 1


def _model(stats: Stats) -> dict[str, str]:
    model, control = stats.model, stats.draft_control
    if model is None or control is None:
        return {}
    lines = {
        "model": f"{model.id} ({model.family}, quantization {model.quantization}, "
        f"context {model.context_length})",
        "back end": model.backend,
        "passes": "one for each request (the log says why)"
        if model.path == "fallback"
        else f"shared by all requests ({model.path})",
        "head": model.head or "none, so decoding is plain apart from drafts from the context",
    }
    if model.backend == "cpu-stock":
        lines["back end"] += " (slow: see `mtplxd doctor`)"
    if model.drafter_kind:
        lines["head"] += f" ({model.drafter_kind})"
    if stats.head_probably_mismatched:
        lines["head"] += " (almost never accepted, so probably mismatched)"
    if model.head:
        lines["depth"] = (
            f"{stats.depth} of {control.maximum}, policy {stats.policy}; "
            f"starts at {control.default}, from {DEPTH_SOURCE_NAMES[control.source]}"
        )
    return lines


def _other_model(model: ModelStats) -> str:
    if model.status == "failed":
        return f"{model.id} did not load: {model.failure}"
    return (
        f"{model.id} is {model.status}: {model.active_requests} active, "
        f"{model.queued_requests} queued, {sum(model.totals.requests.values())} finished"
    )


def _work(stats: Stats) -> dict[str, str]:
    speed, memory = stats.speed, stats.memory
    lines = {
        "requests": f"{stats.active_requests} active, {stats.queued_requests} queued, "
        f"{sum(stats.totals.requests.values())} finished",
        "memory": f"{decimal(memory.process_bytes)} resident, {decimal(memory.mlx_bytes)} "
        f"in MLX, {decimal(memory.prefix_cache_bytes)} of it the prefix cache",
    }
    if speed.decode_tokens_per_second:
        lines["speed"] = f"{speed.decode_tokens_per_second:.1f} t/s"
        if speed.speedup:
            estimate = " (estimated)" if speed.plain_is_estimate else ""
            lines["speed"] += f", {speed.speedup:.2f}× plain decoding{estimate}"
    if tried := [row for row in stats.acceptance.recent if row.acceptance is not None]:
        lines["accepted"] = ", ".join(f"D{row.depth} {row.acceptance:.0%}" for row in tried)
    return lines


def _settings_lines(applied: AppliedSettings, names: list[str]) -> list[str]:
    """These settings, or all, each with its source. A long value pushes only its own row out."""
    values, rows = applied.values(), [("setting", "value", "from")]
    for name in names or Settings.model_fields:
        source = applied.sources[name]
        label = f"{name} *" if name in applied.live and not names else name
        rows.append((label, as_typed(name, values[name]), _SOURCES.get(source, source)))
    name_width, value_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{a:{name_width}}  {b:{min(value_width, _VALUE_WIDTH)}}  {c}" for a, b, c in rows]
    return lines if names else [*lines, "* changes without a restart: mtplxd settings KEY=VALUE"]


def settings(args: Namespace) -> None:
    changes = dict(map(_change, args.changes))
    if args.save and args.url:
        raise UsageError("--save writes this machine's config.toml, so it cannot go with --url.")
    client = MTPLXClient(args.socket, url=args.url)
    if args.save:
        changes = changes or _live_changes(client)
        applied = _apply_and_save(client, changes)
    else:
        applied = client.update_settings(**changes) if changes else client.settings()
    if args.json:
        print(applied.model_dump_json() if applied else "{}")
    elif applied:
        say(*_settings_lines(applied, list(changes)))


def _change(word: str) -> tuple[str, str | None]:
    key, equals, value = word.partition("=")
    key = "draft_block_size" if key.strip().lower() == "depth" else key
    name = setting_name(key)
    if not equals:
        raise UsageError(f"Write a change as {name}=VALUE, with no spaces around the =.")
    if value.strip().lower() in ("", "null"):
        return name, None
    if isinstance(path := parse_value(name, value), Path) and name == "api_key_file":
        read_key(path)  # Once saved, a file that cannot be read would stop every command.
    return name, value


def _live_changes(client: MTPLXClient) -> dict[str, str | None]:
    applied = client.settings()
    changes: dict[str, str | None] = {
        name: None if value is None and name in MODEL_SETTINGS else as_typed(name, value)
        for name, value in applied.values().items()
        if applied.sources[name] == "live"
    }
    if not changes:
        raise UsageError("There is nothing to save. Give the changes as KEY=VALUE.")
    return changes


def _apply_and_save(
    client: MTPLXClient, changes: Mapping[str, str | None]
) -> AppliedSettings | None:
    read_config()  # A file that cannot be saved to must not leave the daemon changed.
    live = {name: value for name, value in changes.items() if name in LIVE_SETTINGS}
    try:
        sources = client.settings().sources
        applied = client.update_settings(**live)
    except NotRunningError:
        sources, applied = {}, None
    note(f"Saved to {save_settings(changes)}.")
    if applied is None:
        note("No daemon is running; `mtplxd serve` will start with these.")
        return None
    for name, value in changes.items():
        if (source := sources[name]) in ("flag", "variable"):
            note(f"The daemon starts with {name} from a {source}, which wins over the file.")
        elif source == "live" and name in MODEL_SETTINGS and value == applied.values()[name]:
            continue  # `use` has applied it.
        elif name not in live or (value is None and applied.sources[name] == "file"):
            note(f"Restart the daemon for {name} to change.")
    return applied

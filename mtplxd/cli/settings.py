"""`mtplxd settings`: show or change the daemon's settings, and save them to config.toml."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from mtplxd.cli.connection import add_connection_flags, client_from, settings_table
from mtplxd.cli.options import add_json_flag
from mtplxd.cli.printing import note
from mtplxd.errors import UsageError
from mtplxd.settings import LIVE_SETTINGS, save_settings
from mtplxd.settings.fields import as_typed
from mtplxd.settings.file import read_config
from mtplxd.settings.loading import read_key
from mtplxd.settings.model import MODEL_SETTINGS, parse_value, setting_name

if TYPE_CHECKING:
    from mtplxd.client import MTPLXClient
    from mtplxd.schema.controls import AppliedSettings

Changes = Mapping[str, str | None]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "changes",
        nargs="*",
        metavar="KEY=VALUE",
        help="All are applied or none. KEY= or KEY=null undoes a live change.",
    )
    parser.add_argument(
        "--save",
        action="store_true",
        help="Also write the changes to config.toml; given none, the daemon's live changes. "
        "This takes any setting, and works with no daemon running.",
    )
    add_connection_flags(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    changes = dict(map(_change, args.changes))
    if args.save and args.url:
        raise UsageError("--save writes this machine's config.toml, so it cannot go with --url.")
    client = client_from(args)
    if args.save:
        changes = changes or _live_changes(client)
        applied = _apply_and_save(client, changes)
    else:
        applied = client.update_settings(**changes) if changes else client.settings()
    if args.json:
        print(applied.model_dump_json() if applied else json.dumps({}))
    elif applied:
        print(settings_table(applied, list(changes)))
    return 0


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


def _live_changes(client: "MTPLXClient") -> dict[str, str | None]:
    applied = client.settings()
    changes: dict[str, str | None] = {
        name: None if value is None and name in MODEL_SETTINGS else as_typed(name, value)
        for name, value in applied.values().items()
        if applied.sources[name] == "live"
    }
    if not changes:
        raise UsageError("There is nothing to save. Give the changes as KEY=VALUE.")
    return changes


def _apply_and_save(client: "MTPLXClient", changes: Changes) -> "AppliedSettings | None":
    from mtplxd.client import NotRunningError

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

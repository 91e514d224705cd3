"""What the commands that talk to a running daemon share."""

import argparse
from typing import TYPE_CHECKING

from mtplxd.errors import printable

if TYPE_CHECKING:
    from mtplxd.client import MTPLXClient
    from mtplxd.schema.controls import AppliedSettings

_SOURCES = {"live": "live change", "file": "config.toml"}


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    add_socket_flag(where)
    where.add_argument("--url", help="Use TCP instead. The key comes from MTPLX_API_KEY.")


def add_socket_flag(parser: "argparse._ActionsContainer", default: str | None = None) -> None:
    about = "The daemon's socket, if not the usual one."
    parser.add_argument("--socket", metavar="PATH", default=default, help=about)


def client_from(args: argparse.Namespace) -> "MTPLXClient":
    from mtplxd.client import MTPLXClient

    return MTPLXClient(args.socket, url=args.url)


def settings_table(applied: "AppliedSettings", names: list[str] | None = None) -> str:
    """Each value in force and where it came from. A star marks those that can change live."""
    from mtplxd.settings.fields import as_typed
    from mtplxd.settings.model import Settings

    values = applied.values()
    rows = [("setting", "value", "from")]
    for name in names or Settings.model_fields:
        source = applied.sources[name]
        label = f"{name} *" if name in applied.live and not names else name
        rows.append((label, printable(as_typed(name, values[name])), _SOURCES.get(source, source)))
    name_width, value_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{a:{name_width}}  {b:{min(value_width, 28)}}  {c}" for a, b, c in rows]
    if not names:
        lines.append("* changes without a restart: mtplxd settings KEY=VALUE")
    return "\n".join(lines)

"""The flags that commands share."""

import argparse
from collections.abc import Collection

from mtplxd.cli.parser import SWITCH
from mtplxd.settings import Settings, load_settings
from mtplxd.settings.fields import allowed_values
from mtplxd.settings.loading import flag_name

# Settings that mean nothing to a command that runs the engine in its own process.
DAEMON_SETTINGS = (
    "models",
    "socket",
    "host",
    "port",
    "api_key",
    "api_key_file",
    "allowed_origins",
    "idle_unload_seconds",
)


def add_settings_flags(
    parser: argparse.ArgumentParser,
    only: Collection[str] | None = None,
    without: Collection[str] = (),
) -> None:
    """Add a flag for each setting. Values stay text until the settings model checks them."""
    group = parser.add_argument_group(
        "settings", "Each is also an MTPLX_* variable and a key of config.toml."
    )
    for name, field in Settings.model_fields.items():
        if name in without or (only is not None and name not in only):
            continue
        flag, dest = flag_name(name), f"setting_{name}"
        if field.annotation in (bool, bool | None):
            group.add_argument(
                flag, dest=dest, nargs="?", const="on", metavar=SWITCH, help=field.description
            )
            group.add_argument(
                flag_name(f"no_{name}"),
                dest=dest,
                action="store_const",
                const="off",
                help=argparse.SUPPRESS,
            )
        else:
            aliases = ["--depth"] if name == "draft_block_size" else []
            about = f"{field.description} Takes {allowed_values(name)}."
            group.add_argument(flag, *aliases, dest=dest, metavar="VALUE", help=about)


def flags_from(args: argparse.Namespace) -> dict[str, str]:
    """The settings that were given as flags, as they were typed."""
    values = {name: getattr(args, f"setting_{name}", None) for name in Settings.model_fields}
    return {name: value for name, value in values.items() if value is not None}


def settings_from(args: argparse.Namespace) -> Settings:
    return load_settings(**flags_from(args))


def add_json_flag(parser: argparse.ArgumentParser, default: object = False) -> None:
    about = "Print only JSON on standard output."
    parser.add_argument("--json", action="store_true", default=default, help=about)

"""`mtplxd use`: change the running daemon's default model."""

import argparse
from typing import TYPE_CHECKING

from mtplxd.cli.connection import add_socket_flag
from mtplxd.cli.printing import note
from mtplxd.errors import printable
from mtplxd.settings import Settings, save_settings
from mtplxd.settings.file import read_config
from mtplxd.settings.model import MODEL_SETTINGS, parse_value

if TYPE_CHECKING:
    from pydantic import JsonValue

    from mtplxd.client import MTPLXClient
    from mtplxd.schema.controls import DefaultModel


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="A hub id, which is downloaded if need be, or a folder."
    )
    parser.add_argument("--save", action="store_true", help="Keep it, in config.toml.")
    add_socket_flag(parser)


def run(args: argparse.Namespace) -> int:
    from mtplxd.client import MTPLXClient

    name = str(parse_value("model", args.model, "MODEL"))
    if args.save:
        read_config()  # A file that cannot be saved to must not leave the daemon changed.
    client = MTPLXClient(args.socket)
    values = client.settings().values()
    listed = values["models"] if isinstance(values["models"], list) else []
    name = _fetch(name, is_listed=args.model in listed, values=values)
    stats = client.stats()
    if name != stats.about and not any(m.id == name and m.status == "ready" for m in stats.models):
        note(f"Loading {name}. Requests go to {stats.about} until it is ready.")
    change = client.use(name)
    print(printable(f"The default model is {change.model.id}."))
    if args.save:
        _save(client, change)
    return 0


def _fetch(name: str, *, is_listed: bool, values: dict[str, "JsonValue"]) -> str:
    """The daemon downloads nothing for a request, and has another working directory."""
    from mtplxd.checkpoints import hub
    from mtplxd.cli.models import pull

    if folder := hub.local_folder(name):
        if is_listed:
            return name
        name = str(folder)
    own = Settings(trust_remote_code=values["trust_remote_code"] is True)
    pull(own.model_copy(update={"head": values["head"]}).for_another_model(name))
    return name


def _save(client: "MTPLXClient", change: "DefaultModel") -> None:
    """The file's `head` and `chat_template` must be the new model's too."""
    from mtplxd.checkpoints import hub

    folder = hub.local_folder(change.model.id)
    in_force = client.settings().values() | {"model": str(folder or change.model.id)}
    saved = read_config()
    changes = {
        name: in_force[name]
        for name in MODEL_SETTINGS
        if str(in_force[name]) != str(saved.get(name))
    }
    note(f"Saved to {save_settings(changes)}.")
    for name, value in changes.items():
        if value is None:
            note(f"Removed {name} = {saved[name]}, which was meant for the model before.")
    for name, source in change.sources.items():
        if source in ("flag", "variable"):
            note(f"The daemon starts with {name} from a {source}, which wins over the file.")

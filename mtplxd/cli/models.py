"""`mtplxd models`: list, download and remove models."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mtplxd.cli.connection import add_socket_flag
from mtplxd.cli.options import add_json_flag, add_settings_flags, settings_from
from mtplxd.cli.printing import note
from mtplxd.cli.tables import print_table, size
from mtplxd.errors import MtplxError, printable
from mtplxd.settings import Settings, load_settings
from mtplxd.settings.model import parse_value

if TYPE_CHECKING:
    from mtplxd.schema.stats import ModelStats

_ID = "A hub id, which may end in @REVISION."


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)
    add_socket_flag(parser)
    parser.set_defaults(verb=_list)
    verbs = parser.add_subparsers(metavar="VERB", help="With none, it lists the models.")
    listing = verbs.add_parser("list", aliases=["ls"], help="List the models")
    add_json_flag(listing, default=argparse.SUPPRESS)
    add_socket_flag(listing, default=argparse.SUPPRESS)
    pulling = verbs.add_parser("pull", help="Download a model with its head")
    pulling.add_argument("id", metavar="ID", help=_ID)
    add_settings_flags(pulling, only=("head", "trust_remote_code"))
    pulling.set_defaults(verb=_pull)
    removing = verbs.add_parser(
        "remove", aliases=["rm"], help="Delete a downloaded model or head, after asking"
    )
    removing.add_argument("id", metavar="ID", help=f"{_ID} Without one, every revision goes.")
    removing.add_argument("-y", "--yes", action="store_true", help="Do not ask.")
    add_socket_flag(removing, default=argparse.SUPPRESS)
    removing.set_defaults(verb=_remove)


def run(args: argparse.Namespace) -> int:
    return int(args.verb(args))


def pull(settings: Settings) -> str | None:
    """Returns the head's name."""
    from mtplxd.loader import library

    head, trouble = library.pull(settings)
    if trouble:
        note(f"It will decode without a head. {trouble}")
    return head


def _list(args: argparse.Namespace) -> int:
    from mtplxd.checkpoints import hub
    from mtplxd.loader import library

    try:
        served = {model.id: model for model in _served(args)}
    except MtplxError as error:
        note(f"Cannot say what is loaded. {error}")
        served = {}
    rows = [asdict(model) for model in library.downloaded(load_settings(), served)]
    known = {row["id"] for row in rows}
    # The daemon may also have folders, and ids that are yet to be pulled.
    rows += [{"id": name, "bytes": None, "head": None} for name in served if name not in known]
    for row in rows:
        model = served.get(row["id"])
        if model and model.loads:
            row["head"], row["head_downloaded"] = model.head, bool(model.head)
        row.setdefault("head_downloaded", False)
        row["loaded"] = bool(model and model.status == "ready")
        row["default"] = bool(model and model.default)
        row["status"] = model.status if model else None
    repositories = {hub.split_revision(name)[0] for name in known}
    suggested = [each for each in library.suggestions() if each.id not in repositories]
    if args.json:
        print(json.dumps({"models": rows, "suggested": list(map(asdict, suggested))}, indent=2))
        return 0
    if rows:
        print_table([["model", "size", "head", "in the daemon"], *map(_cells, rows)])
    else:
        print("No model has been downloaded.")
    if suggested:
        print("\nThese suit this machine. Get one with `mtplxd models pull ID`.")
        print_table([[each.id, f"about {size(each.bytes)}", each.about] for each in suggested])
    return 0


def _cells(row: dict[str, Any]) -> list[str]:
    head = row["head"] or ("none" if row["bytes"] or row["loaded"] else "-")
    if row["head"] and not row["head_downloaded"]:
        head += " (not downloaded)"
    state = "loaded" if row["loaded"] else row["status"] or "-"
    nbytes = size(row["bytes"]) if row["bytes"] else "-"
    return [row["id"], nbytes, head, f"{state}, default" if row["default"] else state]


def _pull(args: argparse.Namespace) -> int:
    from mtplxd.loader import library

    name, settings = str(parse_value("model", args.id, "ID")), settings_from(args)
    if settings.source("head") == "flag":
        settings = settings.model_copy(update={"model": name})
    head = pull(library.settings_of(name, settings))
    with_head = "" if head is None else " with its head" + (f", {head}" if head != name else "")
    print(printable(f"{name} is here{with_head}. `mtplxd use {name}` switches to it."))
    return 0


def _remove(args: argparse.Namespace) -> int:
    from mtplxd.loader import library
    from mtplxd.models.backend import default_model

    name, settings = str(parse_value("model", args.id, "ID")), load_settings()
    plan, served = library.removal(name), _served(args)

    def goes(other: str | None) -> bool:
        return other is not None and library.is_removed_by(plan, other)

    for model in served:
        # An unloaded model comes back only from the same files.
        if (model.default or model.loads or model.status == "loading") and (
            goes(model.id) or goes(model.head)
        ):
            role = "" if goes(model.id) else f" as the head of {model.id}"
            way = ", or `mtplxd use` another model" if model.default else ""
            raise MtplxError(f"The daemon uses {name}{role}. Run `mtplxd stop` first{way}.")
    downloaded = library.downloaded(settings)
    for each in downloaded:
        if goes(each.head) and not goes(each.id):
            note(f"It is the head of {each.id}, which will be slower until you pull that again.")
    if goes(settings.model or default_model()) or goes(settings.head):
        note("The daemon starts with it, and would download it again.")
    if any(map(goes, {*(settings.models or ()), *(model.id for model in served)})):
        note("It is one of the daemon's `models`, so requests for it would fail.")
    freed = size(plan.expected_freed_size)
    note("It lies in the Hugging Face cache, which other programs may use too.")
    if not (args.yes or _confirmed(f"Delete {name} and free {freed}?")):
        raise MtplxError("Nothing was deleted. To delete without a question, add --yes.")
    plan.execute()
    if left := [path for path in plan.repos | plan.snapshots if path.exists()]:
        raise MtplxError(f"Could not delete all of {left[0]}. Check its permissions.")
    print(printable(f"Deleted {name}, and freed {freed}."))
    return 0


def _confirmed(question: str) -> bool:
    try:
        return input(f"{printable(question)} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def _served(args: argparse.Namespace) -> list["ModelStats"]:
    from mtplxd.client import MTPLXClient, NotRunningError

    try:
        return MTPLXClient(args.socket).stats().models
    except NotRunningError:
        return []

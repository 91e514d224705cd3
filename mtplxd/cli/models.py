"""The commands about models: `mtplxd models`, `use` and `inspect`."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from rich.filesize import decimal

from mtplxd.checkpoints import hub
from mtplxd.checkpoints.pooling import ROUTES
from mtplxd.cli.flags import settings_from
from mtplxd.client import MTPLXClient, NotRunningError
from mtplxd.errors import MtplxError, printable
from mtplxd.host.terminal import note, say, table
from mtplxd.loader import inspection, library
from mtplxd.models.backend import default_model
from mtplxd.schema.controls import DefaultModel
from mtplxd.schema.stats import ModelStats
from mtplxd.settings import Settings, load_settings, save_settings
from mtplxd.settings.loading import read_config
from mtplxd.settings.model import MODEL_SETTINGS, parse_value


def list_models(args: Namespace) -> None:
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
        return print(json.dumps({"models": rows, "suggested": [*map(asdict, suggested)]}, indent=2))
    cells = [["model", "size", "head", "in the daemon"], *map(_cells, rows)]
    print(table(cells, left=range(4)) if rows else "No model has been downloaded.")
    if suggested:
        print("\nThese suit this machine. Get one with `mtplxd models pull ID`.")
        cells = [[each.id, f"about {decimal(each.bytes)}", each.about] for each in suggested]
        print(table(cells, left=range(3)))


def _cells(row: dict[str, Any]) -> list[str]:
    head = row["head"] or ("none" if row["bytes"] or row["loaded"] else "-")
    if row["head"] and not row["head_downloaded"]:
        head += " (not downloaded)"
    state = "loaded" if row["loaded"] else row["status"] or "-"
    nbytes = decimal(row["bytes"]) if row["bytes"] else "-"
    return [row["id"], nbytes, head, f"{state}, default" if row["default"] else state]


def pull(args: Namespace) -> None:
    name, settings = str(parse_value("model", args.id, "ID")), settings_from(args)
    if settings.source("head") == "flag":
        settings = settings.model_copy(update={"model": name})
    drafter = _download(settings := library.settings_of(name, settings))
    if (task := inspection.task_of(settings)) != "generate":
        return say(f"{name} is here. Name it in requests to {ROUTES[task]}.")
    named = "" if drafter == name else f", {drafter}"
    extra = f" with its drafter{named}" if drafter else ""
    return say(f"{name} is here{extra}. `mtplxd use {name}` switches to it.")


def _download(settings: Settings) -> str | None:
    """Fetch a model and its drafter, and return the drafter's name."""
    drafter, trouble = library.pull(settings)
    if trouble:
        note(f"It will decode without a drafter. {trouble}")
    return drafter


def remove(args: Namespace) -> None:
    name, settings = str(parse_value("model", args.id, "ID")), load_settings()
    removal, served = library.removal(name), _served(args)
    is_removed = removal.covers
    for model in served:
        # An unloaded model comes back only with the same drafter.
        is_needed = model.default or model.status in ("ready", "loading")
        if is_needed if is_removed(model.id) else is_removed(model.head):
            role = "" if is_removed(model.id) else f" as the drafter of {model.id}"
            way = ", or `mtplxd use` another model" if model.default else ""
            raise MtplxError(f"The daemon uses {name}{role}. Run `mtplxd stop` first{way}.")
    for each in library.downloaded(settings):
        if is_removed(each.head) and not is_removed(each.id):
            note(f"It is the drafter of {each.id}, which will be slower until you pull that again.")
    if is_removed(settings.model or default_model()) or is_removed(settings.head):
        note("The daemon starts with it, and would download it again.")
    if any(map(is_removed, {*settings.listed_models, *(model.id for model in served)})):
        note("It is one of the daemon's `models`, so requests for it would fail.")
    freed = decimal(removal.nbytes)
    if removal.kept:
        note(f"What was not downloaded stays, such as {removal.kept[0]}.")
    note("It lies in the Hugging Face cache, which other programs may use too.")
    if not (args.yes or _confirmed(f"Delete {name} and free {freed}?")):
        raise MtplxError("Nothing was deleted. To delete without a question, add --yes.")
    removal.execute()
    say(f"Deleted {name}, and freed {freed}.")


def _confirmed(question: str) -> bool:
    try:
        return input(f"{printable(question)} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def _served(args: Namespace) -> list[ModelStats]:
    try:
        return MTPLXClient(args.socket).stats().models
    except NotRunningError:
        return []


def use(args: Namespace) -> None:
    name = str(parse_value("model", args.model, "MODEL"))
    if args.save:
        read_config()  # A file that cannot be saved to must not leave the daemon changed.
    client = MTPLXClient(args.socket)
    values, folder = client.settings().values(), hub.local_folder(name)
    # The daemon downloads nothing for a request, and has another working directory.
    if not (folder and isinstance(values["models"], list) and args.model in values["models"]):
        name = str(folder or name)
        own = Settings(trust_remote_code=values["trust_remote_code"] is True)
        _download(own.model_copy(update={"head": values["head"]}).for_another_model(name))
    stats = client.stats()
    if name != stats.about and not any(m.id == name and m.status == "ready" for m in stats.models):
        note(f"Loading {name}. Requests go to {stats.about} until it is ready.")
    change = client.use(name)
    say(f"The default model is {change.model.id}.")
    if args.save:
        _save_default(client, change)


def _save_default(client: MTPLXClient, change: DefaultModel) -> None:
    """The file's `head` and `chat_template` must be the new model's too."""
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


def inspect(args: Namespace) -> int:
    settings = settings_from(args)
    name = args.checkpoint if args.checkpoint is not None else settings.model or default_model()
    report = inspection.inspect(name, settings)
    if args.json:
        print(json.dumps(asdict(report) | {"depths": report.depths.model_dump()}))
    else:
        memory = f"{decimal(report.weight_bytes)} of weights"
        if report.cache_bytes is not None:
            memory += (
                f", plus about {decimal(report.cache_bytes)} for {inspection.CACHE_TOKENS:,} tokens"
            )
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
            "Passes": report.passes,
            "Memory": memory,
            "Next step": report.next_step,
        }
        if report.left_to_mlx:
            lines["Slow parts"] = f"{', '.join(report.left_to_mlx)} (on MLX's stock CPU kernels)"
        print(table(list(lines.items()), left=(0, 1)))
    return 1 if report.head_status == "unusable" else 0

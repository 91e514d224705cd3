"""`mtplxd doctor`: check the installation, and say how to fix what is wrong."""

import json
import os
import platform
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Literal

from mtplxd import __version__, paths
from mtplxd.cli.daemon.status import HEALTHY
from mtplxd.cli.flags import settings_from
from mtplxd.client import MTPLXClient, NotRunningError, VersionError
from mtplxd.errors import MtplxError, missing_backend_advice
from mtplxd.host.service import service_manager
from mtplxd.host.socket import is_claimed, is_listening
from mtplxd.host.terminal import say
from mtplxd.settings import Settings
from mtplxd.settings.model import MODEL_SETTINGS, as_typed, parse_value

Finding = tuple[Literal["ok", "warning", "failed"], str]


def run(args: Namespace) -> int:
    checks: list[dict[str, str]] = []

    def check(name: str, probe: Callable[[], Finding]) -> bool:
        try:
            status, detail = probe()
        except (MtplxError, OSError) as error:
            status, detail = "failed", str(error)
        checks.append({"name": name, "status": status, "detail": detail})
        if not args.json:
            say(f"{status:8}{name:10}{detail}")
        return status != "failed"

    # The other checks still have something to say when the settings are wrong.
    settings = Settings()

    def config() -> Finding:
        nonlocal settings
        settings = settings_from(args)
        return _config(settings)

    check("system", _system)
    can_run = check("backend", _backend) and check("kernels", _kernels)
    can_run &= check("config", config)
    if can_run:
        served = _as_served(settings)
        settings = served or settings
        check("model", lambda: _model(settings, is_served=served is not None))
        if settings.listed_models:
            check("models", lambda: _listed_models(settings))
    check("paths", lambda: _paths(settings))
    check("service", _service)
    check("daemon", lambda: _daemon(settings))

    passed = all(each["status"] != "failed" for each in checks)
    report = None
    if args.self_test and can_run:
        from mtplxd.tuning.selftest import self_test

        report = self_test(settings)
        passed &= report.passed
    if args.json:
        measured = report and report.model_dump(mode="json")
        print(json.dumps({"ok": passed, "checks": checks, "self_test": measured}, indent=2))
    elif args.self_test:
        print("\n" + (report.text() if report else "The self-test needs those failures fixed."))
    return 0 if passed else 1


def _system() -> Finding:
    return "ok", f"mtplxd {__version__}, Python {platform.python_version()}, {platform.platform()}"


def _backend() -> Finding:
    try:
        from mtplxd.models.backend import current_backend
    except ImportError as error:
        return "failed", missing_backend_advice(error) or f"MLX does not load: {error}"
    libraries = f"mlx {version('mlx')} and mlx-lm {version('mlx-lm')}"
    return "ok", f"{current_backend().name}, with {libraries}"


def _kernels() -> Finding:
    from mtplxd import cpu
    from mtplxd.models.backend import current_backend

    if current_backend().on_gpu:
        return "ok", "A GPU uses MLX's own kernels."
    if reason := cpu.unavailable_reason():
        return "warning", reason
    return "ok", f"Native: {cpu.describe()}"


def _config(settings: Settings) -> Finding:
    settings.check_listening()
    file = paths.config_file()
    if settings.api_key and settings.source("api_key") == "file":
        holder = settings.api_key_file or file
        if holder.exists() and holder.stat().st_mode & 0o077:
            return "warning", f"Other users can read the API key in {holder}. Give it mode 600."
    chosen = [
        f"{name}={as_typed(name, value)} ({settings.source(name)})"
        for name, value in settings.shown().items()
        if settings.source(name) != "default"
    ]
    where = str(file) if file.exists() else f"{file} (absent)"
    return "ok", f"{where}; {', '.join(chosen) or 'every setting has its default'}"


def _as_served(settings: Settings) -> Settings | None:
    """The settings with the running daemon's model, unless a flag names another."""
    if settings.source("model") == "flag":
        return None
    with suppress(MtplxError):  # The daemon's own check says why it does not answer.
        served = MTPLXClient(paths.socket_path(settings), timeout=5).settings().values()
        names = (*MODEL_SETTINGS, "quantize", "kv_bits", "trust_remote_code")
        own = {n: parse_value(n, served[n]) for n in names if settings.source(n) != "flag"}
        return settings.model_copy(update=own)
    return None


def _model(settings: Settings, *, is_served: bool) -> Finding:
    from mtplxd.checkpoints import hub
    from mtplxd.loader.inspection import inspect
    from mtplxd.loader.loading import slow_parts_notice
    from mtplxd.models.backend import default_model

    name = settings.model or default_model()
    try:
        hub.locate(name, with_code=settings.trust_remote_code, download=False)
        report = inspect(name, settings)
    except hub.NotDownloadedError:
        if is_served:
            return "ok", f"{name} is still downloading, or is a folder where the daemon started."
        return "ok", f"{name} will be downloaded at the first start."
    except MtplxError as error:
        return "warning", str(error)
    drafter = report.head if report.head_status in ("usable", "unchecked") else None
    found = f"{name}: {report.passes}, and {drafter or 'only the context'} drafts for it."
    if report.left_to_mlx:
        return "warning", f"{found} Note that {slow_parts_notice(report.left_to_mlx)}."
    return "ok" if report.shares_passes else "warning", found


def _listed_models(settings: Settings) -> Finding:
    from mtplxd.loader import inspection, library

    names, troubles = settings.listed_models, []
    for name in names:
        try:
            inspection.inspect_downloaded(library.settings_of(name, settings))
        except MtplxError as error:
            troubles.append(str(error))
    if troubles:
        return "warning", " ".join(troubles)
    return "ok", ", ".join(names)


def _paths(settings: Settings) -> Finding:
    state, socket = paths.state_dir(), paths.socket_path(settings)
    for folder in (state, socket.parent, paths.log_dir()):
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            return "failed", f"{nearest} is not a folder you can write. Fix it, or set MTPLX_HOME."
    return "ok", f"state in {state}, socket at {socket}"


def _service() -> Finding:
    manager = service_manager()
    if not manager.file.exists():
        return "ok", "Not installed. `mtplxd service install` keeps the daemon running."
    manager.installed().check()
    if not manager.is_active():
        advice = "See `mtplxd service logs`, and `service start`."
        return "warning", f"Installed but not active. {advice}"
    return "ok", f"Active, from {manager.file}"


def _daemon(settings: Settings) -> Finding:
    socket = paths.socket_path(settings)
    client = MTPLXClient(socket, timeout=5)
    try:
        stats = client.stats()
    except VersionError as error:
        return "warning", str(error)
    except NotRunningError as error:
        # Having no daemon is fine, unlike having one that holds the socket and does not answer.
        if is_listening(socket):
            return "failed", str(error)
        if is_claimed(socket):
            return "failed", f"A daemon runs, but not on {socket}. See its log, and restart it."
        return "ok", str(error)
    if stats.status not in HEALTHY:
        return "failed", f"Its status is {stats.status}. See its log, and restart it."
    return "ok", f"Version {stats.version}, {stats.status}, at {client.address}"

"""The command and variables that make a service behave like `mtplxd serve` typed here."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import SecretStr

from mtplxd import paths
from mtplxd.errors import MtplxError, UsageError
from mtplxd.settings import Settings, load_settings
from mtplxd.settings.loading import flag_name, read_variables, variable_name
from mtplxd.settings.values import HUB_ID

# A service starts with none of the shell's variables. These say where files and models are,
# how to download them, and which GPU to use.
_FOLDERS = ("MTPLX_HOME", "HF_HOME", "HF_HUB_CACHE", "CUDA_HOME", "SSL_CERT_FILE")
_XDG_FOLDERS = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR")
_OTHERS = (
    *("HF_HUB_OFFLINE", "HF_ENDPOINT", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"),
    *("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"),
)
_URL_WITH_PASSWORD = re.compile(r"^(\w+://)?[^/]*@")


@dataclass
class Launch:
    """The command and the variables that a service's file holds."""

    # Not resolved: following the interpreter's link would leave its virtual environment.
    program: str = field(default_factory=lambda: sys.executable)
    flags: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    # A key that install must write to `key_file()`, which the flags or variables then name.
    api_key: SecretStr | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def command(self) -> list[str]:
        return [self.program, "-m", "mtplxd", "serve", *self.flags]

    def check(self) -> Path:
        """Raise what would stop this launch from starting, or return its socket."""
        if Path(self.program).is_absolute() and not Path(self.program).exists():
            raise MtplxError(
                f"The service runs {self.program}, which is gone. Run `mtplxd service install`."
            )
        pairs = (flag.removeprefix("--").partition("=") for flag in self.flags)
        with _as_the_service_sees_it(self.variables):
            settings = load_settings(**{name: value for name, equals, value in pairs if equals})
            settings.check_listening()
            return paths.socket_path(settings)


@contextmanager
def _as_the_service_sees_it(variables: Mapping[str, str]) -> Iterator[None]:
    shell = dict(os.environ)
    try:
        os.environ.clear()
        os.environ.update(variables)
        if runtime := shell.get("XDG_RUNTIME_DIR"):
            os.environ.setdefault("XDG_RUNTIME_DIR", runtime)  # systemd sets it too.
        yield
    finally:
        os.environ.clear()
        os.environ.update(shell)


def key_file() -> Path:
    return paths.state_dir() / "service-api-key"


def make_launch(settings: Settings, flags: Mapping[str, str]) -> Launch:
    """The launch for these settings. Raises UsageError for what would fail at every start."""
    settings.check_listening()
    socket = paths.socket_path(settings)
    launch = Launch()
    _keep_settings(launch, settings, {**read_variables(), **flags})
    _keep_environment(launch)
    for name, value in [*launch.variables.items(), *(("A flag", word) for word in launch.command)]:
        if re.search("[\0-\x1f\x7f\ud800-\udfff]", value):
            raise UsageError(f"{name} holds a character that a service file cannot: {value!r}.")
    if settings.source("socket") == "flag":
        launch.notes.append(f"Clients need --socket or MTPLX_SOCKET to find {socket}.")
    return launch


def _keep_settings(launch: Launch, settings: Settings, typed: Mapping[str, str]) -> None:
    for name in Settings.model_fields:
        value, source = getattr(settings, name), settings.source(name)
        if name in ("model", "head") and value not in (None, "none"):
            value = _checkpoint(name, value, in_file=source == "file")
        elif name == "models":
            _check_listed(settings.listed_models)
        elif name == "api_key_file" and source != settings.source("api_key"):
            continue  # A key from a stronger source is in force.
        if source not in ("flag", "variable") or name not in typed:
            continue
        if name == "api_key":
            launch.api_key, name, value = value, "api_key_file", key_file()
            launch.notes.append(f"The API key goes into {value}, which only you can read.")
        elif name == "api_key_file" and launch.api_key:
            continue
        text = str(value) if isinstance(value, Path) else typed[name].strip()
        if source == "flag":
            launch.flags.append(f"{flag_name(name)}={text}")
        else:
            launch.variables[variable_name(name)] = text


def _checkpoint(name: str, value: str, in_file: bool) -> Path | str:
    """A folder as an absolute path, since a service starts in `/`; a hub id as it is."""
    path = Path(value)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        if not HUB_ID.fullmatch(value):
            raise UsageError(f"{name} {value} is neither a folder nor a hub id.")
        return value
    if in_file and not path.is_absolute():
        raise UsageError(
            f"{paths.config_file()}: a service cannot find {name} by a relative path. "
            f"Write it as {path.absolute()}."
        )
    return path.absolute()


def _check_listed(names: Iterable[str]) -> None:
    """Refuse relative paths in `models`: requests name them as written, so they cannot change."""
    for name in names:
        folder = _checkpoint("models", os.path.expanduser(name), in_file=False)  # noqa: PTH111
        if isinstance(folder, Path) and not name.startswith(("/", "~")):
            raise UsageError(
                f"A service cannot find {name} in models by a relative path. Write it as {folder}."
            )


def _keep_environment(launch: Launch) -> None:
    launch.variables["HOME"] = str(Path.home())
    for name in _XDG_FOLDERS:
        if folder := paths.xdg_dir(name):
            launch.variables[name] = str(folder)
    for name in (*_FOLDERS, *_OTHERS):
        if not (value := os.environ.get(name, "").strip()):
            continue
        if name in _FOLDERS:
            launch.variables[name] = str(paths.absolute(value))
        elif _URL_WITH_PASSWORD.match(value):
            launch.notes.append(f"{name} was not kept, because it holds credentials.")
        else:
            launch.variables[name] = value
    if os.environ.get("HF_TOKEN"):
        launch.notes.append("HF_TOKEN was not kept. For a gated model, run `hf auth login`.")
    known = {"MTPLX_HOME", *map(variable_name, Settings.model_fields)}
    if foreign := sorted(
        n for n in os.environ if n.startswith("MTPLX_") and n.upper() not in known
    ):
        launch.notes.append(f"Not kept, because they are not settings: {', '.join(foreign)}.")

"""What launchd and systemd have in common."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar
from xml.parsers.expat import ExpatError

import mtplxd
from mtplxd import paths
from mtplxd.errors import MtplxError
from mtplxd.host.commands import failure_of
from mtplxd.host.service.launch import Launch, key_file

_COMMAND_TIMEOUT_SECONDS = 120


class Manager(ABC):
    """The program that starts the daemon at login, and restarts it after a crash."""

    name: ClassVar[str]
    file: Path  # where the manager looks for the service's file

    @abstractmethod
    def render(self, launch: Launch) -> str: ...

    @abstractmethod
    def _parse(self, content: str) -> tuple[list[str], dict[str, str]]:
        """The command and the variables in a file that `render` wrote."""

    @abstractmethod
    def check_available(self) -> None:
        """Raise MtplxError, with the fix, if this user has no such manager to talk to."""

    @abstractmethod
    def is_active(self) -> bool: ...

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def restart(self) -> None: ...

    @abstractmethod
    def logs_command(self, lines: int, follow: bool) -> list[str]: ...

    def installed(self) -> Launch:
        """What the installed file runs, which need not match this shell's settings."""
        try:
            command, variables = self._parse(paths.read_user_text(self.file))
            return Launch(command[0], command[command.index("serve") + 1 :], variables)
        except (ValueError, LookupError, ExpatError) as error:
            raise MtplxError(f"{self.file} is damaged. Run `mtplxd service install`.") from error

    def install(self, launch: Launch) -> None:
        """Write the file. Each manager then registers it, and starts the service."""
        content = self.render(launch)
        if launch.api_key:
            paths.write_atomically(key_file(), launch.api_key.get_secret_value() + "\n")
        paths.write_atomically(self.file, content, mode=0o644)

    def uninstall(self) -> None:
        """Remove the files of a stopped service. Config, state, logs and models stay."""
        self.file.unlink(missing_ok=True)
        key_file().unlink(missing_ok=True)

    def _template(self) -> str:
        package = Path(mtplxd.__file__).parent
        # A wheel carries the templates. An editable install reads them from the checkout.
        root = package / "templates" if (package / "templates").is_dir() else package.parent
        return (root / self.name / self.file.name).read_text(encoding="utf-8")


def call(*command: str, check: bool = True) -> bool:
    """Whether a manager's command succeeded. With `check`, a failure is an MtplxError."""
    cause = failure_of(*command, seconds=_COMMAND_TIMEOUT_SECONDS)
    if cause and check:
        raise MtplxError(
            f"`{' '.join(command)}` failed: {cause.rstrip('.')}. See `mtplxd service logs`."
        )
    return cause is None

import os
import sys
from pathlib import Path

import pytest

from mtplxd import paths
from mtplxd.errors import MtplxError, UsageError
from mtplxd.settings import Settings


def places() -> list[str]:
    found = [paths.config_file(), paths.state_dir(), paths.log_dir(), paths.socket_path(Settings())]
    return [str(path) for path in found]


@pytest.fixture
def user(monkeypatch):
    for name in ("MTPLX_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", "/u")


def test_linux_follows_xdg(user, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    state = "/u/.local/state/mtplxd"
    config = "/u/.config/mtplxd/config.toml"
    assert places() == [config, state, f"{state}/logs", f"{state}/mtplxd.sock"]
    monkeypatch.setenv("XDG_CONFIG_HOME", "relative")
    monkeypatch.setenv("XDG_STATE_HOME", "/s")
    monkeypatch.setenv("XDG_RUNTIME_DIR", "/r")
    assert places() == [config, "/s/mtplxd", "/s/mtplxd/logs", "/r/mtplxd/mtplxd.sock"]


def test_a_mac_uses_the_library(user, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    base = "/u/Library/Application Support/mtplxd"
    assert places() == [
        f"{base}/config.toml",
        base,
        "/u/Library/Logs/mtplxd",
        f"{base}/mtplxd.sock",
    ]


@pytest.mark.parametrize(("platform", "limit"), [("linux", 107), ("darwin", 103)])
def test_mtplx_home_holds_everything_and_a_socket_path_must_fit(user, monkeypatch, platform, limit):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setenv("MTPLX_HOME", "~/m")
    assert places() == ["/u/m/config.toml", "/u/m", "/u/m/logs", "/u/m/mtplxd.sock"]
    longest = "/" + "é" * (limit // 2)
    assert paths.socket_path(Settings(socket=longest)) == Path(longest)
    with pytest.raises(UsageError, match=f"{limit + 1} bytes.*--socket"):
        paths.socket_path(Settings(socket=longest + "x"))


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(home, monkeypatch):
    paths.write_atomically(home / "new/file", "old")

    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(MtplxError, match="No space left"):
        paths.write_atomically(home / "new/file", "new")
    assert [path.read_text() for path in (home / "new").iterdir()] == ["old"]


def test_a_write_goes_through_a_link(home):
    (home / "link").symlink_to(home / "dotfile")
    paths.write_atomically(home / "link", b"x")
    assert (home / "link").is_symlink()
    assert (home / "dotfile").read_bytes() == b"x"

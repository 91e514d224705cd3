import shutil
import socket
from contextlib import ExitStack

import pytest

from mtplxd.errors import MtplxError, UsageError
from mtplxd.host.socket import claim_socket, is_claimed, is_listening


def test_the_socket_is_private_and_removed_afterwards(home):
    path = home / "run/d.sock"
    with claim_socket(path):
        assert is_listening(path)
        assert path.stat().st_mode & 0o777 == 0o600
        assert path.parent.stat().st_mode & 0o777 == 0o700
    assert not path.exists()
    with claim_socket(path):
        assert is_listening(path)


def test_a_live_daemon_keeps_its_socket(home):
    path = home / "d.sock"
    with claim_socket(path):
        first = path.stat().st_ino
        with pytest.raises(MtplxError, match="already running"), claim_socket(path):
            pass
        assert is_listening(path)
        assert path.stat().st_ino == first


def test_another_programs_socket_is_replaced_only_once_it_is_stale(home):
    path = home / "d.sock"
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(path))
        other.listen()
        with pytest.raises(MtplxError, match="Another program"), claim_socket(path):
            pass
    assert path.exists()
    assert not is_listening(path)
    with claim_socket(path):
        assert is_listening(path)


@pytest.mark.parametrize("deleted", [["d.sock"], ["d.sock.lock"], ["d.sock", "d.sock.lock"]])
def test_deleted_files_are_made_again(home, deleted):
    with claim_socket(home / "d.sock") as claim:
        assert not claim.renew()
        for name in deleted:
            (home / name).unlink()
        assert claim.renew() == ("d.sock" in deleted)
        assert is_listening(claim.path)
        assert is_claimed(claim.path)
    assert not is_claimed(claim.path)


def test_a_socket_that_has_become_another_daemons_is_left_alone(home):
    path = home / "run/d.sock"
    with ExitStack() as first:
        claim = first.enter_context(claim_socket(path))
        shutil.rmtree(path.parent)
        with claim_socket(path):
            with pytest.raises(MtplxError, match="already running"):
                claim.renew()
            first.close()
            assert is_listening(path)


def test_a_file_in_the_way_is_kept(home):
    (home / "notes").write_text("mine")
    with pytest.raises(UsageError, match="not a socket"), claim_socket(home / "notes"):
        pass
    with pytest.raises(UsageError, match="Cannot listen"), claim_socket(home / "notes/d.sock"):
        pass
    assert (home / "notes").read_text() == "mine"


def test_a_folder_where_others_can_swap_the_socket_is_refused(home):
    home.chmod(0o777)
    with pytest.raises(UsageError, match="Other users"), claim_socket(home / "d.sock"):
        pass
    home.chmod(0o1777)
    with claim_socket(home / "d.sock"):
        assert is_listening(home / "d.sock")

"""models, use and stop, with a hub and a cache of the test's own."""

import io
import json
import sys
import tomllib

import pytest
from huggingface_hub import constants

from mtplxd.checkpoints import hub
from mtplxd.cli import main
from mtplxd.drafters import discovery
from mtplxd.host.service import service_manager
from mtplxd.host.service.launch import make_launch
from mtplxd.host.socket import claim_socket
from mtplxd.loader import library, weight_cache
from mtplxd.loader.loading import load_model
from mtplxd.models.backend import default_model
from mtplxd.settings import Settings, load_settings
from tests.support.daemon import running_daemon
from tests.support.hub import TAGGED, local_hub
from tests.support.models import tiny_model
from tests.support.services import Machine


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return [tiny_model(tmp_path_factory.mktemp("tiny"), head=True, seed=seed) for seed in (0, 1)]


@pytest.fixture
def remote(tiny, tmp_path):
    one, two = tiny
    with local_hub(tmp_path / "cache") as remote:
        remote.repositories |= {"org/one": one.folder, "org/head": one.head, "org/two": two.folder}
        remote.tags |= {("org/one", "v2"): two.folder, ("org/head", "v2"): two.head}
        yield remote


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*words, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        status = main(words)
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def listed(capsys):
    def listed():
        capsys.readouterr()
        assert main(["models", "--json"]) == 0
        return {row.pop("id"): row for row in json.loads(capsys.readouterr().out)["models"]}

    return listed


def test_an_empty_cache_lists_what_suits_the_machine(remote, run):
    status, said = run("models")
    assert (status, "No model has been" in said, default_model() in said) == (0, True, True)
    assert remote.requests == 0


def test_a_model_is_pulled_with_its_head_listed_and_loaded(remote, run, listed, home, tiny):
    (home / "config.toml").write_text('model = "org/one"\nhead = "org/head"\n')
    assert run("models", "pull", "org/two")[0] == 0
    assert not any("head" in file for file in remote.downloads)
    assert "with its drafter, org/head" in run("models", "pull", "org/one")[1]
    remote.repositories.clear()
    with running_daemon():
        rows = listed()
        assert "loaded, default" in run("models")[1]
    assert [(name, row["head"], row["loaded"]) for name, row in rows.items()] == [
        ("org/one", "org/head", True),
        ("org/two", None, False),
    ]
    assert rows["org/one"]["bytes"] == sum(f.stat().st_size for f in tiny[0].folder.iterdir())


@pytest.mark.parametrize("pin", ["v2", TAGGED])
def test_a_pinned_model_and_head_load_offline_beside_the_latest(
    remote, run, listed, tiny, monkeypatch, pin
):
    assert run("models", "pull", f"org/one@{pin}", "--head", f"org/head@{pin}")[0] == 0
    assert run("models", "pull", "org/one")[0] == 0
    assert "no branch, tag or commit v3" in run("models", "pull", "org/one@v3")[1]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    remote.requests = 0
    pinned = load_model(Settings(model=f"org/one@{pin}", head=f"org/head@{pin}")).info
    same = load_model(Settings(model=str(tiny[1].folder), head=str(tiny[1].head))).info
    assert (pinned.fingerprint, remote.requests) == (same.fingerprint, 0)
    assert list(listed()) == ["org/one", f"org/one@{pin}"]
    assert run("models", "remove", f"org/one@{pin}", "--yes")[0] == 0
    assert list(listed()) == ["org/one"]


def test_a_served_revision_is_listed_once_under_the_daemons_name(remote, run, listed, home):
    (home / "config.toml").write_text('model = "org/one@main"')
    with running_daemon():
        rows = listed()
        assert run("models", "list", "--json") == run("models", "--json", "ls")
        assert "Loading" not in run("use", "org/one@main")[1]
    assert [(name, row["loaded"], row["bytes"] > 0) for name, row in rows.items()] == [
        ("org/one@main", True, True)
    ]


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("pull org/one", "Use `mtplxd models pull ID`."),
        ("ps", "Use `mtplxd status`."),
        ("serve org/one", "Name a model with --model"),
        ("stop org/one", "takes only flags"),
        ("models pull llama3.2:3b", "Ollama's names do not work here"),
        ("models pull https://huggingface.co/org/one/tree/main", "address: org/one."),
        ("models rm one", "by its whole id"),
    ],
)
def test_habits_from_ollama_are_told_the_way_here(remote, capsys, typed, advice):
    with pytest.raises(SystemExit, match=r"1|2"):
        sys.exit(main(typed.split()))
    assert (advice in capsys.readouterr().err, remote.requests) == (True, 0)


def test_a_pinned_model_finds_the_head_of_its_repository(remote, tiny):
    target = discovery.read_checkpoint("HuggingFaceTB/SmolLM2-360M-Instruct@v1", tiny[0].folder)
    with pytest.raises(hub.NotDownloadedError, match="SmolLM2-135M-Instruct has"):
        discovery.find_drafter(target, None, download=False)


def test_what_cannot_run_is_refused_before_its_weights(remote, run):
    status, said = run("models", "pull", "org/head")
    assert (status, "is a head" in said, remote.downloads) == (1, True, ["org/head/config.json"])


def test_remove_asks_first_and_deletes_that_model_alone(remote, run, listed, home):
    for name in ("org/one", "org/two"):
        library.pull(Settings(model=name, head="org/head" if name == "org/one" else None))
    (home / "config.toml").write_text('model = "org/one"\nhead = "org/head"\nmodels = "org/two"')
    for typed in ("", "\n", "no\n"):
        status, said = run("models", "remove", "org/two", typed=typed)
        assert (status, "Nothing was deleted" in said, len(listed())) == (1, True, 2)
    assert "requests for it would fail" in said
    assert "the drafter of org/one" in run("models", "remove", "org/head")[1]
    assert run("models", "remove", "org/two", typed="Y\n")[0] == 0
    assert {name: row["head_downloaded"] for name, row in listed().items()} == {"org/one": True}
    assert "has not been downloaded" in run("models", "remove", "org/two", "-y")[1]
    assert (run("models", "remove", str(home), "-y")[0], home.exists()) == (2, True)
    with running_daemon():
        for name in ("org/one", "org/head"):
            status, said = run("models", "remove", name, "--yes")
            assert (status, f"The daemon uses {name}" in said) == (1, True)
    assert listed()["org/one"]["head_downloaded"]


@pytest.mark.parametrize("name", ["org/one", "org/one@main"])
@pytest.mark.parametrize("place", ["folder", "link", "beside"])
def test_remove_leaves_what_the_user_put_among_the_downloads(
    remote, run, listed, home, name, place
):
    for each in ("org/one", "org/one@v2"):
        library.pull(Settings(model=each))
    snapshot = hub.locate("org/one")
    root = snapshot.parents[1]
    mine = {"folder": snapshot / "tuned", "link": home, "beside": root / "tuned"}[place] / "notes"
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    if place == "link":
        (snapshot / "notes").symlink_to(mine)
    weights = (snapshot / "model.safetensors").resolve()
    status, said = run("models", "remove", name, "--yes")
    assert (status, "stays" in said, mine.read_text(), weights.exists()) == (0, True, "mine", False)
    assert list(listed()) == ["org/one@v2"] * ("@" in name)
    assert run("models", "pull", "org/one")[0] == 0
    assert "org/one" in listed()


def test_a_models_quantized_copy_and_disk_cache_count_and_go_with_it(
    remote, run, listed, home, monkeypatch
):
    def made():
        return {*home.glob("weights/*"), *home.glob("prefixes/*.piece")}

    def serve(name):
        with running_daemon(model=name, quantize="8", disk_cache_bytes=10**8) as daemon:
            daemon.client.completion("x" * 100, max_tokens=1)

    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 0)
    serve("org/two")
    others = made()
    library.pull(Settings(model="org/one"))
    downloaded = listed()["org/one"]["bytes"]
    serve("org/one")
    own = made() - others
    assert {file.parent.name for file in own} == {"weights", "prefixes"}
    assert listed()["org/one"]["bytes"] == downloaded + sum(file.stat().st_size for file in own)
    assert run("models", "remove", "org/one", "--yes")[0] == 0
    assert made() == others


def test_use_downloads_switches_and_saves_without_the_old_models_head(
    remote, run, home, tiny, monkeypatch
):
    config = home / "config.toml"
    config.write_text('# mine\nmodel = "org/one"\nhead = "org/head"\n')
    assert "No daemon" in run("use", "org/two")[1]
    with running_daemon() as daemon:
        assert "neither a folder nor" in run("use", "org/absent", "--save")[1]
        assert (daemon.client.health().model, load_settings().model) == ("org/one", "org/one")

        status, said = run("use", "org/two", "--save")
        assert (status, "Removed head = org/head" in said) == (0, True)
        assert daemon.client.health().model == "org/two"
        assert tomllib.loads(config.read_text()) == {"model": "org/two", "format_version": 1}

        assert run("use", "org/one", "--save")[0] == 0
        assert (load_settings().model, load_settings().head) == ("org/one", "org/head")

        monkeypatch.chdir(tiny[1].folder)
        assert run("use", ".")[0] == run("settings", "--save")[0] == 0
        assert (load_settings().model, load_settings().head) == (str(tiny[1].folder), None)


def test_stop_with_no_daemon_has_nothing_to_do(run):
    status, said = run("stop")
    assert (status, said.startswith("No daemon is running")) == (0, True)


@pytest.mark.parametrize("manager", ["systemd", "launchd"])
def test_stop_leaves_a_service_to_its_manager(run, manager, tmp_path, home, monkeypatch):
    machine, socket = Machine(tmp_path, manager, monkeypatch), home / "service.sock"
    monkeypatch.setenv("MTPLX_SOCKET", str(socket))
    monkeypatch.setattr("os.kill", lambda *_: pytest.fail("it sent a signal"))
    service = service_manager()
    service.file.parent.mkdir(parents=True)
    service.file.write_text(service.render(make_launch(load_settings(), {})))
    (machine.bin / "active").touch()
    with claim_socket(socket):
        status, said = run("stop")
    assert (status, "mtplxd service stop" in said) == (1, True)


def test_a_service_takes_pinned_ids_and_no_relative_folder(run, tmp_path, monkeypatch):
    Machine(tmp_path, "systemd", monkeypatch)
    monkeypatch.chdir(tmp_path)
    dry_run = ["service", "install", "--dry-run"]
    status, said = run(*dry_run, "--model", "org/one@v2", "--models", f"org/two@v1,{tmp_path}")
    assert (status, f"--models=org/two@v1,{tmp_path}" in said) == (0, True)
    assert "relative path" in run(*dry_run, "--models", "bin")[1]

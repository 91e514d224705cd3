"""The dashboard against a real daemon on a real socket."""

import asyncio
import random
import re
import string

import pytest

from mtplx_tui import text
from mtplx_tui.live import LiveDashboard
from mtplx_tui.recording import Recorder, Recording
from mtplx_tui.replay import ReplayDashboard
from mtplxd.client import APIError, AsyncMTPLXClient
from mtplxd.errors import ModelError, MtplxError
from tests.support.daemon import HELLO, Gate, running_daemon
from tests.support.dashboard import line_with, screen_text, toast, until
from tests.support.scripted import ScriptedModel
from tests.support.shelf import Shelf

NOVEL = "".join(random.Random(0).choices(string.ascii_letters, k=150))


def dashboard(recorder=None):
    return LiveDashboard(AsyncMTPLXClient(), recorder)


def figures(line):
    return re.findall(r"(?<![D\d])\d[\d,]*%?", line)


async def test_the_figures_are_the_apis():
    model = ScriptedModel(NOVEL + NOVEL[:60], head="adversarial")
    with running_daemon(model.load, draft_block_size=3) as daemon:
        for messages in (HELLO, HELLO * 2):
            daemon.client.chat_completion(messages)
        stats, app = daemon.client.stats(), dashboard()
        async with app.run_test(size=(80, 28)):
            await until(app, "2 served")
            for row in stats.acceptance.recent[:3]:
                assert figures(line_with(app, f" D{row.depth} ", "%", "■")) == [
                    f"{stats.costs[row.depth].acceptance:.0%}",
                    f"{abs(stats.costs[row.depth].break_even):.0%}",
                    f"{row.position_acceptance:.0%}",
                    str(row.drafted),
                ]
            assert "untried" in line_with(app, " D4 ", "·")
            copies, totals, speed = stats.totals.context_drafts, stats.totals, stats.speed
            share = f"{copies.accepted / copies.drafted:.0%}"
            assert figures(line_with(app, "copy")) == [share, str(copies.drafted)]
            assert totals.cached_tokens
            assert f" {totals.cached_tokens} · " in line_with(app, "cached tokens")
            for shown in (
                f"{text.rate(speed.decode_tokens_per_second)} vs plain",
                f"{speed.speedup:.2f}× estimated",
                f"{text.rate(speed.prefill_tokens_per_second)} t/s",
                text.duration(speed.time_to_first_token_seconds),
                f"prefix cache {text.size(stats.memory.prefix_cache_bytes)}",
                "scripted",
                "cpu-native",
                "[D3]",
                "fixed",
            ):
                assert shown in screen_text(app)


async def test_keys_change_the_daemons_settings_and_show_what_was_applied():
    with running_daemon(ScriptedModel(max_depth=4).load) as daemon:
        app = dashboard()
        async with app.run_test() as pilot:
            await until(app, "● ready")
            for keys, depth, top_p, said, shown in (
                ("3", 3, 1.0, "draft_block_size = 3", "[D3]"),
                ("9", 4, 1.0, "= 4, this model's maximum", "[D4]"),
                ("0", 0, 1.0, "speculation is off", "[off]"),
                ("a", "auto", 1.0, "= auto", "auto: expected_value"),
                ("---", "auto", 0.85, "draft_top_p = 0.85", "top-p 0.85"),
                ("++++", "auto", 1.0, "draft_top_p = 1", "top-p 1 "),
            ):
                await pilot.press(*keys)
                await until(app, lambda said=said: said in toast(app))
                await until(app, shown)
                applied = daemon.client.settings()
                assert (applied.draft_block_size, applied.draft_top_p) == (depth, top_p)

            await pilot.press("ctrl+p", *"at D1")
            await until(app, lambda: screen_text(app).count("Fix the depth at") == 1)
            await pilot.press("enter")
            await until(app, "[D1]")
            assert daemon.client.settings().draft_block_size == 1


async def test_it_waits_for_a_daemon_and_outlives_it():
    app = dashboard()
    async with app.run_test() as pilot:
        for depth in (2, 5):
            await until(app, "Waiting for the daemon")
            await until(app, lambda: "`mtplxd serve`" in " ".join(screen_text(app).split()))
            assert "Acceptance" not in screen_text(app)
            await pilot.press("2")
            await until(app, lambda: "No daemon is running" in toast(app))
            with running_daemon(ScriptedModel(max_depth=depth).load):
                await until(app, lambda depth=depth: screen_text(app).count("untried") == depth + 1)


async def test_a_wrong_key_is_explained():
    with running_daemon(ScriptedModel().load, port=0, api_key="the-right-key") as daemon:
        app = LiveDashboard(AsyncMTPLXClient(url=daemon.url, api_key="a-wrong-key"))
        async with app.run_test():
            await until(app, "Cannot use this daemon")
            assert "key" in screen_text(app)


async def test_a_long_prefill_shows_its_progress_and_the_queue():
    model = ScriptedModel()
    with running_daemon(model.load, max_running_requests=1):
        model.before_pass = gate = Gate(allowed=1)
        client, app = AsyncMTPLXClient(), dashboard()
        replies = asyncio.gather(*(client.completion(letter * 9000) for letter in "ab"))
        async with app.run_test(size=(80, 28)):
            try:
                await until(app, "1 active · 1 queued")
                await until(app, lambda: len(gate.passes) == 2)
                await until(app, f" {len(gate.passes[0]):,}/9,000")
            finally:
                gate.open()
            await replies
            await until(app, "0 active · 0 queued")


async def test_a_replay_shows_what_was_seen_live(tmp_path):
    path, secret = tmp_path / "run.jsonl", "my private prompt"
    with running_daemon(ScriptedModel(NOVEL, head="adversarial").load), Recorder(path) as recorder:
        app = dashboard(recorder)
        async with app.run_test(size=(160, 48)):
            await until(app, "◉ recording  ● ready")
            await AsyncMTPLXClient().completion(secret)
            await until(app, "1 served")
            app.workers.cancel_all()
            await app.redraw()
            await asyncio.sleep(0.05)
            live = screen_text(app).splitlines()[1:-1]
    assert "×" in "".join(live[14:22])
    assert secret not in path.read_text() and NOVEL[:10] not in path.read_text()
    with Recording(path) as recording:
        app = ReplayDashboard(recording)
        async with app.run_test(size=(160, 48)) as pilot:
            await pilot.press("e")
            await until(app, lambda: screen_text(app).splitlines()[1:-1] == live)


async def test_a_full_disk_ends_the_recording_but_not_the_dashboard(tmp_path):
    class FullDisk(Recorder):
        def write(self, event):
            raise MtplxError("Cannot write: No space left on device.")

    with running_daemon(ScriptedModel().load), FullDisk(tmp_path / "run.jsonl") as recorder:
        app = dashboard(recorder)
        async with app.run_test():
            await until(app, "● ready")
            assert "No space left" in toast(app)
            assert "recording" not in screen_text(app).splitlines()[0]


async def test_several_models_are_listed_and_m_shows_each_in_turn():
    with Shelf("alpha", "beta").serving("alpha", "beta") as daemon:
        daemon.client.chat_completion(HELLO)
        app = dashboard()
        async with app.run_test(size=(120, 40)) as pilot:
            await until(app, "model 1/2")
            assert "loaded" in line_with(app, "▶", "alpha default", "1.0 GB")
            await pilot.press("m")
            await until(app, "model 2/2")
            assert "unloaded" in line_with(app, "▶", "beta")
            assert "loads at its first request" in screen_text(app)
            for _ in range(2):
                daemon.client.chat_completion(HELLO, model="beta")
            await until(app, "2 served")
            assert {r.request_id for r in app.view.rounds} == {
                request.id for request in daemon.client.stats("beta").recent_requests
            }
            await pilot.press("m")
            await until(app, "1 served")
            assert not app.view.rounds


async def test_a_model_that_did_not_load_is_not_called_idle():
    def refuse():
        raise ModelError("It is damaged.")

    shelf = Shelf("alpha", "beta")
    shelf.before_load["beta"] = refuse
    with shelf.serving("alpha", "beta") as daemon:
        with pytest.raises(APIError):
            daemon.client.chat_completion(HELLO, model="beta")
        app = dashboard()
        async with app.run_test(size=(120, 40)) as pilot:
            await until(app, "● ready")
            await pilot.press("m")
            await until(app, "! did not load")

"""What the screen says about each state of the daemon."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtplx_tui import text
from mtplx_tui.layout import PAGES, arrange
from mtplx_tui.panels.activity import RequestsPanel
from mtplx_tui.panels.depths import AcceptancePanel
from mtplx_tui.view import KEPT_ROUNDS, KEPT_SAMPLES, View
from mtplxd.schema.events import RoundRecord, RoundsEvent
from mtplxd.schema.stats import Batch, DepthDecision, ModelStats, Refusal, RunningRequest, Speed
from tests.support.dashboard import line_with, screen_text, stats_event, toast, until


def rounds_event(*rounds, seconds=0.01):
    records = [
        RoundRecord(request_id="r", source=source, depth=depth, accepted=accepted, seconds=seconds)
        for source, depth, accepted in rounds
    ]
    return RoundsEvent(time=0, rounds=records)


async def test_a_losing_depth_stands_out_without_colour(playing):
    async with playing(stats_event(acceptance=(0.8, 0.0, None))) as (app, _):
        paying, losing, untried = (line_with(app, f"D{d} ", "┃") for d in (1, 2, 3))
    assert "■┃■" in paying and " 80% ▲ pays" in paying and " 40%" in paying
    assert "□┃·" in losing and "■" not in losing and " 0% ▼ loses" in losing
    assert "·┃·" in untried and "untried" in untried and " 0%" not in untried
    # The mark and the bar are on one scale.
    start, cells = paying.index("■"), sum(map(untried.count, "·┃"))
    assert paying.index("┃") - start == round(0.4 * cells)
    assert paying.rindex("■") + 1 - start == round(0.8 * cells)


async def test_break_even_out_of_range_or_not_timed(playing):
    event = stats_event(acceptance=(1.0, 0.0))
    first, second = event.stats.costs[1:]
    first.break_even, first.pays, second.break_even, second.pays = 1.3, False, -0.1, None
    async with playing(event) as (app, _):
        assert "■»" in line_with(app, "100% ▼ loses", "130%")
        assert "┃·" in line_with(app, "0% too few", "≈-10%")


async def test_t_switches_between_the_window_and_the_totals(playing):
    event = stats_event(acceptance=(0.8,))
    event.stats.acceptance.total = stats_event(acceptance=(0.55,)).stats.acceptance.recent
    async with playing(event) as (app, pilot):
        for share, caption in (("80%", "last 200 rounds"), ("55%", "totals"), ("80%", "last 200")):
            await until(app, caption)
            assert share in line_with(app, "D1 ", "┃")
            await pilot.press("t")


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, ["Nothing decoded yet", "Started at D2,", "from the tuned profile"]),
        ({"acceptance": ()}, ["No drafter is loaded", "mtplxd inspect"]),
        ({"acceptance": (), "model": None, "status": "loading"}, ["The model is loading"]),
        ({"head_probably_mismatched": True}, ["probably mismatched"]),
        (
            {"speed": Speed(decode_tokens_per_second=9, speedup=0.9, plain_is_estimate=False)},
            ["▼ 0.90× measured"],
        ),
        (
            {"decisions": [DepthDecision(time=61, depth=0, reason="D1 → D0: 9% accepted")]},
            ["[off]", "D1 → D0: 9% accepted", "decided at 00:01:01"],
        ),
    ],
)
async def test_states_are_put_in_words(playing, fields, shown):
    async with playing(stats_event(**fields)) as (app, _):
        for words in shown:
            assert words in screen_text(app)


async def test_the_strip_has_a_column_for_each_round(playing):
    rounds = rounds_event(("head", 3, 2), ("none", 0, 0), ("context", 2, 1), ("head", 1, 0))
    async with playing(stats_event(), rounds) as (app, pilot):
        await pilot.press("tab", "tab")
        await until(app, "Rounds")
        assert [line[-6:-2] for line in screen_text(app).splitlines()[-5:-2]] == [
            "×   ",
            "■ × ",
            "■_◆×",
        ]


async def test_names_and_errors_are_only_text(playing):
    odd = "[b]a[/]\x1b[2J\n日本"
    shown = r"[b]a[/]\x1b[2J\n日本"
    event = stats_event(name=odd, decisions=[DepthDecision(time=0, depth=1, reason=odd)])
    async with playing(event, size=(160, 48)) as (app, _):
        assert screen_text(app).count(shown) == 3
        app.tell(odd)
        await until(app, lambda: toast(app) == shown)
        app.notice = (odd, odd)
        await app.redraw()
        await until(app, lambda: screen_text(app).count(shown) == 2)
        assert "\x1b" not in screen_text(app)


async def test_it_survives_any_size_on_any_page(playing):
    rounds = rounds_event(("head", 2, 1), ("none", 0, 0), ("head", 2, 2), seconds=1.0)
    speed = Speed(decode_tokens_per_second=1234.5, speedup=2)
    async with playing(stats_event(speed=speed), rounds) as (app, pilot):
        for page in PAGES:
            assert app.page == page
            for size in ((1, 1), (12, 5), (40, 12)):
                await pilot.resize_terminal(*size)
            await pilot.press("tab")
        await pilot.resize_terminal(160, 48)
        await until(app, "Decisions")
        assert "▲ pays" in screen_text(app)


async def test_help_theme_and_tabs(playing):
    async with playing(stats_event()) as (app, pilot):
        await pilot.press("?")
        await until(app, "Pause or resume")
        assert "break-even" in screen_text(app)
        await pilot.press("escape", "d")
        assert not app.current_theme.dark
        await pilot.click(offset=(screen_text(app).index("Log"), 0))
        await until(app, "No requests yet")
        await pilot.press("left")
        assert app.page == "Costs"


@given(st.integers(80, 300), st.integers(22, 100), st.integers(0, 8))
def test_the_overview_needs_no_scrolling_from_80_by_24(width, height, depth):
    rows = arrange("Overview", width, height, depth)
    assert sum(row.height for row in rows) <= height
    assert AcceptancePanel in rows[1].shares
    assert RequestsPanel in rows[-1].shares
    assert any(row.grows for row in rows)


@given(st.text("a 日é"), st.text("b 本"), st.integers(0, 30))
def test_cells_keep_their_width(left, right, width):
    assert text.length(text.spread([(left, "plain")], [(right, "good")], width)) == width


def test_history_is_bounded_and_keeps_ngram_drafts_apart():
    view = View()
    view.add(stats_event())
    for _ in range(1000):
        view.add(rounds_event(("head", 2, 1), ("context", 8, 8), seconds=0.5))
    assert (len(view.rounds), len(view.samples)) == (KEPT_ROUNDS, KEPT_SAMPLES)
    sample = view.samples[-1]
    assert (sample.tokens, sample.drafted, sample.accepted, sample.needed) == (11, 2, 1, 0.8)


async def test_a_depth_of_0_is_charted_and_its_acceptance_is_a_gap(playing):
    rounds = rounds_event(*[("none", 0, 0)] * 5, seconds=1.0)
    async with playing(stats_event(), rounds) as (app, pilot):
        await pilot.press("tab")

        def dots(columns):
            lower = "".join(line[columns] for line in screen_text(app).splitlines()[13:])
            return sum("\u2800" < character <= "\u28ff" for character in lower)

        await until(app, lambda: dots(slice(0, 40)))
        assert not dots(slice(40, 80))


async def test_the_batch_and_each_requests_depth_are_shown_with_the_reason(playing):
    event = stats_event(acceptance=(0.8,))
    event.stats.batch = Batch(requests=2, rows=5, draft_rows=3)
    event.stats.running_requests = [
        RunningRequest(id="a", phase="decode", prompt_tokens=9, depth=3, depth_reason="pays"),
        RunningRequest(id="b", phase="decode", prompt_tokens=9, depth=0, depth_reason="too dear"),
    ]
    async with playing(event) as (app, pilot):
        await pilot.press("left")
        await until(app, "batch of 2 · 5 rows · 3 draft")
        assert "D3" in line_with(app, "drafts pay")
        assert "off" in line_with(app, "drafts too dear")


async def test_eight_depths_fit_with_a_request_its_context_and_a_refusal(playing):
    event = stats_event(acceptance=(0.8,) * 8)
    event.stats.batch = Batch(requests=1, rows=1)
    event.stats.running_requests = [
        RunningRequest(id="a", phase="decode", prompt_tokens=7000, completion_tokens=373)
    ]
    event.stats.refusals = [Refusal(time=0, route="/v1/messages", status=429, reason="queue full")]
    async with playing(event) as (app, _):
        assert app.size == (80, 24)
        assert "pays" in line_with(app, "D8 ", "┃")
        assert "90%" in line_with(app, "7,000", "373")
        assert "429: queue full" in screen_text(app)


async def test_the_verdict_and_the_expected_speed_are_one_estimate(playing):
    event = stats_event(acceptance=(0.8,))
    cost = event.stats.costs[1]
    cost.acceptance, cost.pays, cost.expected_tokens_per_second = 0.27, False, 91
    async with playing(event) as (app, pilot):
        assert "27% ▼ loses" in line_with(app, "D1 ", "┃")
        await pilot.press("tab", "tab")
        await until(app, "▼ 0.91×")


async def test_a_model_that_failed_gives_its_whole_reason(playing):
    reason = "Its weights need 31 GB, and this machine has 16 GB. " * 2 + "Choose a smaller one."
    failed = ModelStats(id="m", default=True, status="failed", failure=reason)
    event = stats_event(acceptance=(), model=None, about="m", models=[failed])
    async with playing(event) as (app, _):
        assert "smaller one." in screen_text(app)

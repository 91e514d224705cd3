"""The four small boxes: decode speed, the controller, prefill and the daemon."""

import textwrap

from rich.segment import Segment
from rich.style import Style
from textual.renderables.digits import Digits

from mtplx_tui import text
from mtplx_tui.panels.base import Panel
from mtplx_tui.text import Line, Role, spread
from mtplxd.errors import printable
from mtplxd.schema.controls import DEPTH_SOURCE_NAMES
from mtplxd.schema.stats import Stats

# A speed-up this close to 1 is within the noise of its measurement.
EVEN_BAND = 0.02
ROUNDS_AVERAGED = 100
_POLICIES = {"expected_value": "auto: expected_value", "none": "auto: no policy", "fixed": "fixed"}


class DecodePanel(Panel):
    """The decode speed, and its ratio to plain decoding."""

    TITLE = "Decode"

    def lines(self, width: int, height: int) -> list[Line]:
        speed = self.view.stats.speed
        if not speed.decode_tokens_per_second:
            return [[], [("Nothing decoded yet.", "plain")], [("Try `mtplxd chat`.", "muted")]]
        role: Role = "accent" if self._decoding() else "muted"
        now = text.rate(speed.decode_tokens_per_second)
        top, middle, bottom = _large(now.replace(",", ""))
        about, basis = ("≈", "estimated") if speed.plain_is_estimate else ("", "measured")
        ratio: Line = [*speedup(speed.speedup), (f" {basis}", "muted")] if speed.speedup else []
        plain = about + text.rate(speed.plain_tokens_per_second)
        versus: Line = [(now, "strong"), (" vs plain ", "muted"), (plain, "plain")]
        per_round: Line = []
        if rounds := list(self.view.rounds)[-ROUNDS_AVERAGED:]:
            mean = 1 + sum(round.accepted for round in rounds) / len(rounds)
            per_round = [(f"{mean:.2f}", "plain"), (" tokens a round", "muted")]
        history = [sample.tokens / sample.seconds for sample in self.view.samples][-width:]
        return [
            spread([(top, role)], ratio, width),
            spread([(middle, role)], versus, width),
            spread([(bottom, role), (" t/s", "muted")], per_round, width),
            [("▁" * (width - len(history)), "faint"), (text.sparkline(history), role)],
        ]

    def caption(self) -> str:
        stale = self.view.stats.speed.decode_tokens_per_second and not self._decoding()
        shared = self.view.stats.batch.requests
        return "idle: the last rounds" if stale else f"{shared} requests in all" * (shared > 1)

    def _decoding(self) -> bool:
        return any(request.phase == "decode" for request in self.view.stats.running_requests)


class ControllerPanel(Panel):
    """The depth in use, the policy, and the controller's latest reason."""

    TITLE = "Depth"

    def lines(self, width: int, height: int) -> list[Line]:
        stats = self.view.stats
        names = [depth_name(depth) for depth in range(self.view.max_depth + 1)]
        choices = text.tabs(names, depth_name(stats.depth))
        if not self.view.max_depth:
            choices = [("no drafter" if stats.model else "", "muted")]
        elif text.length(choices) > width:
            choices = [(f"[{depth_name(stats.depth)}]", "chosen")]
        policy: Line = [(_POLICIES[stats.policy], "warn" if stats.policy == "fixed" else "strong")]
        top_p: Line = [("top-p ", "muted"), (f"{stats.draft_top_p:g}", "plain")]
        first, rest = _wrap(printable(_reason(stats)), width)
        return [choices, spread(policy, top_p, width), [(first, "plain")], [(rest, "plain")]]

    def caption(self) -> str:
        stats = self.view.stats
        if stats.policy != "expected_value" or not stats.decisions:
            return ""
        return f"decided at {text.clock(stats.decisions[-1].time)}"


class PrefillPanel(Panel):
    """The prefill speed, the prefix cache's share, and the progress of a prefill."""

    TITLE = "Prefill"

    def lines(self, width: int, height: int) -> list[Line]:
        stats = self.view.stats
        speed, totals = stats.speed, stats.totals
        prefill = speed.prefill_tokens_per_second
        cached = text.NOTHING
        if totals.prompt_tokens:
            share = text.percent(totals.cached_tokens / totals.prompt_tokens)
            cached = f"{text.count(totals.cached_tokens)} · {share}"
        return [
            _pair("speed", f"{text.rate(prefill)} t/s" if prefill else text.NOTHING, width),
            _pair("first token", text.duration(speed.time_to_first_token_seconds), width),
            _pair("cached tokens", cached, width),
            self._progress(width),
        ]

    def _progress(self, width: int) -> Line:
        stats = self.view.stats
        for request in stats.running_requests:
            if request.phase == "prefill":
                done, whole = request.prefilled_tokens, request.prompt_tokens
                label = f" {done:,}/{whole:,}"
                bar = text.meter(done / max(1, whole), max(0, width - 8 - len(label)), "accent")
                return [("prefill ", "muted"), *bar, (label, "strong")]
        usages = [each.usage for each in stats.recent_requests]
        decoding = [each for each in stats.running_requests if each.phase == "decode"]
        prompts = [(u.prompt_tokens, u.prompt_tokens_details.cached_tokens) for u in usages]
        prompts += [(each.prompt_tokens, each.cached_tokens) for each in decoding]
        last = "{:,} · {:,} cached".format(*prompts[-1]) if prompts else text.NOTHING
        return _pair("last prompt", last, width)


class DaemonPanel(Panel):
    """The model, its back end, the memory and the requests."""

    TITLE = "Daemon"

    def lines(self, width: int, height: int) -> list[Line]:
        stats = self.view.stats
        model, memory = stats.model, stats.memory
        several = len(stats.models) > 1
        label = f"model {self.view.place + 1}/{len(stats.models)}" if several else "model"
        name = model.id if model else stats.about or "loading…"
        backend = text.NOTHING
        if model:
            weights = "unquantized" if model.quantization == "none" else model.quantization
            backend = f"{model.backend} · {weights}"
        waiting: Role = "warn" if stats.queued_requests else "plain"
        requests: Line = [
            (f"{stats.active_requests} active · ", "plain"),
            (f"{stats.queued_requests} queued", waiting),
        ]
        cache = f"prefix cache {text.size(memory.prefix_cache_bytes)}"
        # A GPU's arrays are not part of the resident size.
        used = text.size(max(memory.process_bytes, memory.mlx_bytes))
        return [
            _pair(label, text.model_name(name, width - len(label) - 1), width),
            _pair("back end", backend, width),
            _pair("memory", f"{used} · {cache}", width),
            spread([("requests", "muted")], requests, width),
        ]

    def caption(self) -> str:
        stats = self.view.stats
        failed = stats.totals.requests.get("error", 0)
        served = f"{text.count(sum(stats.totals.requests.values()))} served"
        uptime = f"up {text.elapsed(stats.uptime_seconds)}"
        return f"{uptime} · {served} · {failed} failed" if failed else f"{uptime} · {served}"


def depth_name(depth: int) -> str:
    return f"D{depth}" if depth else "off"


def speedup(ratio: float) -> Line:
    """A ratio to plain decoding, with an arrow that says the same as its colour."""
    figure = f"{ratio:.2f}×"
    if abs(ratio - 1) < EVEN_BAND:
        return [(f"= {figure}", "plain")]
    return [(f"▲ {figure}", "good")] if ratio > 1 else [(f"▼ {figure}", "bad")]


def _reason(stats: Stats) -> str:
    if any(model.failure for model in stats.models if model.id == stats.about):
        return "The model did not load. The reason is below."
    if stats.model is None or stats.draft_control is None:
        is_unused = stats.status == "unloaded"
        return "It loads at its first request." if is_unused else "The model is loading."
    if stats.policy == "fixed" and not stats.depth:
        return "Speculation is off, since draft_block_size is 0."
    if stats.model.head is None:
        limit = f", up to {stats.depth} a round" if stats.policy == "fixed" else ""
        return f"Drafts come only from the context{limit}."
    if stats.policy == "fixed":
        return "Set by draft_block_size."
    if stats.decisions and stats.policy == "expected_value":
        return stats.decisions[-1].reason
    control = stats.draft_control
    return f"Started at D{control.default}, from {DEPTH_SOURCE_NAMES[control.source]}."


def _wrap(sentence: str, width: int) -> tuple[str, str]:
    """A sentence on two lines, broken after a comma if both parts fit."""
    first, comma, rest = sentence.partition(", ")
    if len(sentence) > width and comma and max(len(first) + 1, len(rest)) <= width:
        return f"{first},", rest
    lines = textwrap.wrap(sentence, max(1, width), break_on_hyphens=False)
    return "".join(lines[:1]), " ".join(lines[1:])


def _pair(label: str, value: str, width: int) -> Line:
    return [(f"{label} ", "muted"), *spread([], [(value, "plain")], width - len(label) - 1)]


def _large(number: str) -> list[str]:
    pieces = Digits(number).render(Style(bold=True))
    return "".join(piece.text for piece in pieces if isinstance(piece, Segment)).splitlines()

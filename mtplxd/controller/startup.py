"""Builds a loaded model's controller from what is known about it on this machine."""

from dataclasses import replace
from functools import partial

import structlog

from mtplxd.controller import DepthController
from mtplxd.controller.defaults import Start, hardware_class, memory_cap
from mtplxd.controller.store import Profile, Store
from mtplxd.host.hardware import Hardware, detect, free_memory
from mtplxd.schema.controls import DEPTH_SOURCE_NAMES
from mtplxd.schema.model import ModelInfo
from mtplxd.settings import Settings

log = structlog.get_logger()


def make_controller(info: ModelInfo, settings: Settings) -> DepthController:
    """The controller to serve with. It resumes from what it learned, and stores what it learns."""
    hardware = detect(info.backend)
    store = Store(info, hardware)
    profile = store.profile()
    controller = new_controller(info, settings, hardware, profile)
    controller.store = partial(store.save_learned, profile)
    if learned := store.learned(profile):
        controller.resume(learned)

    if settings.draft_block_size is None:
        size, source = controller.start_depth, controller.source
        policy = "expected_value" if controller.adaptive else "none"
        summary = f"the depth starts at {size}, from {DEPTH_SOURCE_NAMES[source]}, and "
        summary += "then adapts" if controller.adaptive else "stays there"
    else:
        size = min(settings.draft_block_size, info.depths.maximum)
        source, policy = "setting", "fixed"
        summary = f"the depth is fixed at {size}"
    if not info.depths.maximum:
        summary = "with no drafter, drafts can come only from the context"
    details: dict[str, object] = {"policy": policy, "resumed": bool(learned)}
    if source == "hardware" and (row := hardware_class(hardware)):
        details |= {"hardware": str(hardware), "evidence": row.evidence}
    log.info(f"{summary} (draft_block_size={size} source={source})", **details)
    if profile and not profile.depth and source == "tuned" and not controller.adaptive:
        log.info("tune found plain decoding fastest; set a depth or a policy to use the drafter")
    return controller


def new_controller(
    info: ModelInfo, settings: Settings, hardware: Hardware, profile: Profile | None
) -> DepthController:
    """A controller that has learned nothing yet, and stores nothing."""
    automatic = settings.long_context_mtp_depth_policy == "auto"
    row = hardware_class(hardware) if automatic else None
    if profile:
        start = Start(
            profile.depth,
            "tuned",
            profile.plain_seconds,
            profile.round_cost,
            profile.acceptance,
            frozenset(profile.ruled_out),
        )
    elif row:
        start = Start(row.depth, "hardware" if info.head else "model", round_cost=row.round_cost)
    else:
        start = Start(info.depths.default)
    start = replace(start, in_blocks=info.drafts_in_blocks)
    cap = memory_cap(info, free_memory(hardware, info.weight_bytes)) if automatic else None
    return DepthController(info.depths.maximum, settings, start, depth_cap=cap)

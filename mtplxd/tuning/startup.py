"""Builds a loaded model's controller from what is known about it on this machine."""

import structlog

from mtplxd.controller import DepthController, Start
from mtplxd.schema.model import ModelInfo
from mtplxd.settings import Settings


def make_controller(info: ModelInfo, settings: Settings) -> DepthController:
    controller = DepthController(info.depths.maximum, settings, Start(info.depths.default))
    structlog.get_logger().info(
        "draft depth", draft_block_size=controller.start_depth, source=controller.source
    )
    return controller

"""The depth controller: how many tokens to draft in each round. It needs no MLX and no clock."""

from mtplxd.controller.chooser import Decision
from mtplxd.controller.controller import DepthController, Policy
from mtplxd.controller.value import Estimate

__all__ = ["Decision", "DepthController", "Estimate", "Policy"]

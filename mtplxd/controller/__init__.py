"""Chooses how many tokens to draft in each round, with no MLX and no clock of its own."""

from mtplxd.controller.allocator import Decision
from mtplxd.controller.controller import DepthController, Estimate
from mtplxd.controller.policy import Policy

__all__ = ["Decision", "DepthController", "Estimate", "Policy"]

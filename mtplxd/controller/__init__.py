"""Chooses how many tokens to draft in each round. Pure Python, with no clock of its own."""

from mtplxd.controller.controller import DepthController, Estimate, Start
from mtplxd.controller.copying import MAX_COPY_WIDTH
from mtplxd.controller.policy import Decision, Policy

__all__ = ["MAX_COPY_WIDTH", "Decision", "DepthController", "Estimate", "Policy", "Start"]

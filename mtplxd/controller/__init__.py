"""Chooses how many tokens to draft in each round. It has no MLX, and no clock of its own."""

from mtplxd.controller.allocator import Allocator, Decision, Start
from mtplxd.controller.controller import DepthController, Estimate
from mtplxd.controller.costs import Work
from mtplxd.controller.cutoff import Cutoff, margin_for
from mtplxd.controller.lengths import ReplyLengths
from mtplxd.controller.policy import Policy
from mtplxd.controller.sharing import Bid

__all__ = [
    "Allocator",
    "Bid",
    "Cutoff",
    "Decision",
    "DepthController",
    "Estimate",
    "Policy",
    "ReplyLengths",
    "Start",
    "Work",
    "margin_for",
]

"""Requests to tokens, and tokens to text, reasoning and tool calls."""

from mtplxd.chat.deltas import Call, Content, Delta, Logprob, Reasoning, Reply, collect
from mtplxd.chat.parser import Parser
from mtplxd.chat.preparation import Chat, Prepared, TooLongError

__all__ = [
    "Call",
    "Chat",
    "Content",
    "Delta",
    "Logprob",
    "Parser",
    "Prepared",
    "Reasoning",
    "Reply",
    "TooLongError",
    "collect",
]

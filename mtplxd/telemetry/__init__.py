"""Counters, rolling windows and events, written by the engine and read by the API."""

from mtplxd.telemetry.recorder import Telemetry

__all__ = ["Telemetry"]

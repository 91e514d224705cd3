"""Clients of a running daemon: one that blocks, and one for asyncio."""

from mtplxd.client.asynchronous import AsyncMTPLXClient
from mtplxd.client.blocking import MTPLXClient
from mtplxd.client.wire import APIError, NotRunningError, VersionError

__all__ = ["APIError", "AsyncMTPLXClient", "MTPLXClient", "NotRunningError", "VersionError"]

"""Logs: readable on a terminal, JSON otherwise, and never on standard output."""

import contextlib
import logging
import os
import re
import stat
import sys
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import cast

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from mtplxd.errors import printable
from mtplxd.paths import LOG_FILE_VARIABLE

MAX_LOG_BYTES = 5_000_000
OLD_LOGS_KEPT = 2
_MAX_FIELD_LENGTH = 2000
# HTTP libraries quote a malformed header in their errors, and it may carry a key or a token.
_CREDENTIALS = re.compile(r"(?i)\b(bearer\s|authorization\s*:|x-api-key\s*:)[^\n]*")


def configure_logging(daemon: bool) -> None:
    """Send structlog's and the libraries' records to one place. Safe to call again."""
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.format_exc_info,
    ]
    if daemon:
        shared.append(structlog.processors.TimeStamper(fmt="iso"))
    log_file = os.environ.get(LOG_FILE_VARIABLE) if daemon else None
    as_json = daemon and (bool(log_file) or not sys.stderr.isatty())
    readable = _readable if daemon else _for_a_command
    # This kind of handler follows `sys.stderr`, which a progress bar replaces while it is drawn.
    to_stderr = cast(type[logging.Handler], type(logging.lastResort))
    handler = _bounded_file(Path(log_file)) if log_file else to_stderr()
    handler.set_name("mtplxd")
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared,
            processors=[
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                _scrub,
                structlog.processors.JSONRenderer(default=str) if as_json else readable,
            ],
        )
    )
    root = logging.getLogger()
    for previous in [h for h in root.handlers if h.name == handler.name]:
        root.removeHandler(previous)
        previous.close()
    root.addHandler(handler)
    # Libraries keep the root's level, so only their warnings and errors appear.
    logger = logging.getLogger("mtplxd")
    logger.setLevel(logging.INFO)
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: logger,
    )


def _bounded_file(path: Path) -> logging.Handler:
    # Standard error is launchd's file of crash output, which each restart adds to.
    with contextlib.suppress(OSError):
        captured = os.fstat(sys.stderr.fileno())
        if stat.S_ISREG(captured.st_mode) and captured.st_size > MAX_LOG_BYTES:
            os.ftruncate(sys.stderr.fileno(), 0)
            os.lseek(sys.stderr.fileno(), 0, os.SEEK_SET)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return RotatingFileHandler(
        path, maxBytes=MAX_LOG_BYTES, backupCount=OLD_LOGS_KEPT, encoding="utf-8"
    )


def _scrub(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    for key, value in event.items():
        if key.lower() in ("api_key", "authorization"):
            event[key] = "[hidden]"
        elif isinstance(value, str):
            text = _CREDENTIALS.sub(r"\1[hidden]", value)
            too_long = len(text) > _MAX_FIELD_LENGTH and key != "exception"
            event[key] = text[:_MAX_FIELD_LENGTH] + "..." if too_long else text
    return event


def _for_a_command(logger: WrappedLogger, method: str, event: EventDict) -> str:
    """A command's user gets sentences: news without its fields, and a warning with its cause."""
    if event["level"] == "info":
        event = {"level": "info", "event": event["event"]}
    for key in ("reason", "cause", "advice"):
        if key in event:
            event["event"] = f"{event['event']}: {event.pop(key)}"
    return _readable(logger, method, event)


def _readable(_: WrappedLogger, __: str, event: EventDict) -> str:
    level, traceback = event.pop("level"), event.pop("exception", "")
    parts = [event.pop("timestamp", ""), "" if level == "info" else f"{level}:"]
    parts.append(str(event.pop("event", "")))
    parts += [f"{key}={value}" for key, value in event.items()]
    lines = [" ".join(part for part in parts if part)]
    lines += [f"  {line}" for line in traceback.splitlines()]
    return "\n".join(printable(line) for line in lines)

"""Errors as HTTP responses: a status, and the error object of the caller's API."""

import logging
import re
from http import HTTPStatus
from typing import Any

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger

from mtplxd.chat.processor import TooLongError
from mtplxd.errors import (
    BusyError,
    MtplxError,
    RequestError,
    UnavailableError,
    UnrunnableError,
    UsageError,
)
from mtplxd.schema.replies import ErrorDetail, ErrorReply

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}

log = structlog.get_logger()


class HttpError(RequestError):
    """A failure as its client is told of it: a status, and an error object in either API's form."""

    overflow: tuple[int, int] | None = None  # a prompt's tokens, and the most that it may have

    def __init__(self, status: int, code: str | None, message: str, param: str | None = None):
        super().__init__(message, code=code, param=param)
        self.status = status

    def for_openai(self) -> ErrorReply:
        other = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, other)
        error = ErrorDetail(message=str(self), type=kind, param=self.param, code=self.code)
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        message = str(self)
        # Claude Code shortens the conversation when it reads these words.
        if self.overflow:
            message = "prompt is too long: {} tokens > {} maximum".format(*self.overflow)
        elif self.code == "context_length_exceeded":
            message = f"prompt is too long: {message}"
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error: dict[str, Any] = {**self.for_openai()["error"], "type": kind, "message": message}
        if self.code == "thread_not_found":  # The SDK then sends the whole conversation by itself.
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error}


def report(error: Exception) -> HttpError:
    """Log a failure, and return what its client is to be told."""
    match error:
        case HttpError():
            failure = error
        case RequestError():
            failure = HttpError(400, error.code, str(error), error.param)
        case UsageError():
            failure = HttpError(400, None, str(error))
        case BusyError():
            failure = HttpError(429, "queue_full", str(error))
        case UnrunnableError():
            failure = HttpError(404, "model_not_found", str(error), "model")
        case UnavailableError():
            failure = HttpError(503, "unavailable", str(error))
        case MtplxError():
            failure = HttpError(500, None, str(error))
        case _:
            message = "The daemon failed on this request. Its log has the cause."
            failure = HttpError(500, None, message)
    if isinstance(error, TooLongError):
        failure.overflow = (error.tokens, min(error.limit, error.tokens - 1))
    if failure.status == 500:
        log.error("request failed", exc_info=None if isinstance(error, MtplxError) else error)
    else:
        # Not the message: a chat template's complaint may quote the prompt.
        log.info("request refused", status=failure.status, code=failure.code, param=failure.param)
    return failure


def public_reason(error: Exception, failure: HttpError) -> str:
    """Why a request was refused, for all to see. Most messages may quote the request."""
    if isinstance(error, TooLongError):
        return f"{error.tokens:,} tokens, and the context holds {error.limit:,}"
    if failure.status in (429, 503):
        return str(error)
    reason = (failure.code or HTTPStatus(failure.status).phrase.lower()).replace("_", " ")
    field = re.match(r"[a-z_]{1,40}", failure.param or "")
    return f"{reason}, in `{field[0]}`" if field else reason


def _hide_malformed_request(record: logging.LogRecord) -> bool:
    """aiohttp logs the bytes that it cannot parse, and those may be a prompt or a key."""
    error = record.exc_info and record.exc_info[1]
    if is_malformed := isinstance(error, HttpProcessingError | web.RequestPayloadError):
        log.info("request refused", status=400, code="malformed_http", cause=type(error).__name__)
    return not is_malformed


server_logger.addFilter(_hide_malformed_request)

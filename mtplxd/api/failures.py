"""Every failure, as an HTTP status and the error object of the caller's dialect."""

from dataclasses import dataclass
from typing import Any

import structlog
from aiohttp import web

from mtplxd.chat import TooLongError
from mtplxd.errors import BusyError, MtplxError, RequestError, UnavailableError, UsageError
from mtplxd.schema import routes
from mtplxd.schema.replies import ErrorDetail, ErrorReply

RETRY_AFTER_SECONDS = 1
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}

log = structlog.get_logger()


class Refusal(RequestError):
    """A request turned away with a status other than 400."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message, code=code)
        self.status = status


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    overflow: tuple[int, int] | None = None  # a prompt's tokens, and the most that it may have

    def for_openai(self) -> ErrorReply:
        other = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, other)
        error = ErrorDetail(message=self.message, type=kind, param=self.param, code=self.code)
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        message = self.message
        # Claude Code shortens the conversation when it reads these words.
        if self.overflow:
            message = "prompt is too long: {} tokens > {} maximum".format(*self.overflow)
        elif self.code == "context_length_exceeded":
            message = f"prompt is too long: {message}"
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error = self.for_openai()["error"] | {"type": kind, "message": message}
        return {"type": "error", "error": error}


def report(error: Exception) -> Failure:
    """Log a failure, and say what its client is to be told."""
    message = str(error)
    match error:
        case Refusal():
            failure = Failure(error.status, message, code=error.code)
        case TooLongError():
            overflow = (error.tokens, min(error.limit, error.tokens - 1))
            failure = Failure(400, message, error.param, error.code, overflow)
        case RequestError():
            failure = Failure(400, message, error.param, error.code)
        case UsageError():
            failure = Failure(400, message)
        case BusyError():
            failure = Failure(429, message, code="queue_full")
        case UnavailableError():
            failure = Failure(503, message, code="unavailable")
        case MtplxError():
            failure = Failure(500, message)
        case _:
            failure = Failure(500, "The daemon failed on this request. Its log has the cause.")
    if failure.status == 500:
        log.error("request failed", exc_info=None if isinstance(error, MtplxError) else error)
    else:
        # Not the message: a chat template's complaint may quote the prompt.
        log.info("request refused", status=failure.status, code=failure.code, param=failure.param)
    return failure


def error_response(request: web.Request, error: Exception) -> web.Response:
    failure = report(error)
    anthropic = request.path.startswith(routes.MESSAGES)
    body = failure.for_anthropic() if anthropic else failure.for_openai()
    response = web.json_response(body, status=failure.status)
    if failure.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    elif failure.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response

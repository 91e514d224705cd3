"""Every failure, as OpenAI's error object and an HTTP status."""

import structlog
from aiohttp import web

from mtplxd.errors import BusyError, MtplxError, RequestError, UnavailableError, UsageError
from mtplxd.schema.replies import ErrorReply

RETRY_AFTER_SECONDS = 1
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

log = structlog.get_logger()


class Refusal(RequestError):
    """A request turned away with a status other than 400."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message, code=code)
        self.status = status


def report(error: Exception) -> tuple[int, ErrorReply]:
    """Log a failure, and say what its client is to be told."""
    message, param, code = str(error), None, None
    match error:
        case Refusal():
            status, code = error.status, error.code
        case RequestError():
            status, param, code = 400, error.param, error.code
        case UsageError():
            status = 400
        case BusyError():
            status, code = 429, "queue_full"
        case UnavailableError():
            status, code = 503, "unavailable"
        case MtplxError():
            status = 500
        case _:
            status, message = 500, "The daemon failed on this request. Its log has the cause."
    if status == 500:
        log.error("request failed", exc_info=None if isinstance(error, MtplxError) else error)
    else:
        # Not the message: a chat template's complaint may quote the prompt.
        log.info("request refused", status=status, code=code, param=param)
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception) -> web.Response:
    status, body = report(error)
    response = web.json_response(body, status=status)
    if status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response

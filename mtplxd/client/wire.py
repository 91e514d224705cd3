"""What both clients share: where the daemon is, how its replies read, and what can go wrong."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import mtplxd
from mtplxd.errors import MtplxError, UnavailableError, UsageError
from mtplxd.paths import socket_path
from mtplxd.schema.replies import VERSION_HEADER
from mtplxd.schema.routes import CHAT, COMPLETIONS, CONTROLS, DEFAULT_MODEL, HEALTH, MODELS
from mtplxd.settings import load_settings

# Only a completion or a load can be slow to answer: streams carry keep-alives.
ANSWER_SECONDS = 30.0
END_OF_STREAM = b"data: [DONE]"

Messages = list[dict[str, Any]]


class NotRunningError(UnavailableError):
    """No daemon answers, or it went away in the middle of a reply."""


class VersionError(MtplxError):
    """The daemon runs another version than this client."""


class APIError(MtplxError):
    """The daemon refused a request or failed it. `status` is None for a failure in mid-stream."""

    def __init__(self, error: Mapping[str, Any], status: int | None = None) -> None:
        super().__init__(error["message"])
        self.status = status
        self.type: str | None = error.get("type")
        self.param: str | None = error.get("param")
        self.code: str | None = error.get("code")
        self.exit_status = 2 if status == 400 else 1


class Endpoint:
    """A daemon's address: a URL, a socket, or else the socket that the settings name."""

    def __init__(
        self,
        socket: str | os.PathLike[str] | None,
        url: str | None,
        api_key: str | None,
        timeout: float | None,
    ) -> None:
        if socket is not None and url is not None:
            raise UsageError("Give either a socket or a URL, not both.")
        self.socket: Path | None = None
        self.url = "http://localhost"
        self.headers = {"Content-Type": "application/json"}
        self._timeout = timeout
        if url is None:
            self.socket = Path(socket).expanduser() if socket else socket_path(load_settings())
            return
        self.url = _base_url(url)
        if api_key is None and (secret := load_settings().api_key):
            api_key = secret.get_secret_value()
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise UsageError("The API key must be one line of ASCII text.")
            self.headers["Authorization"] = f"Bearer {api_key}"

    def __str__(self) -> str:
        return str(self.socket or self.url)

    def timeout(self, path: str) -> float | None:
        """The longest silence to put up with on this route."""
        is_slow = path in (CHAT, COMPLETIONS, DEFAULT_MODEL) or path.startswith(f"{CONTROLS}?")
        return self._timeout or (None if is_slow else ANSWER_SECONDS)

    def unreachable(self, cause: Exception) -> NotRunningError:
        if isinstance(cause, TimeoutError):
            return self.lost(cause)
        reason = getattr(cause, "os_error", cause)
        expected = isinstance(reason, FileNotFoundError | ConnectionRefusedError)
        return NotRunningError(
            f"No daemon is running at {self}{'' if expected else f' ({reason})'}. "
            "Start one with `mtplxd serve`, or as a service with `mtplxd service install`."
        )

    def lost(self, cause: Exception | None = None) -> NotRunningError:
        what = "did not answer in time" if isinstance(cause, TimeoutError) else "hung up"
        return NotRunningError(f"The daemon at {self} {what}. Check on it with `mtplxd status`.")

    def check_version(self, path: str, headers: Mapping[str, str] | Any) -> None:
        version = headers.get(VERSION_HEADER)
        if version is None:
            raise MtplxError(f"The server at {self} is not mtplxd. Check the address.")
        # These routes keep their shape from version to version.
        if version != mtplxd.__version__ and path not in (CHAT, COMPLETIONS, MODELS, HEALTH):
            raise VersionError(
                f"The daemon is version {version}, but this client is {mtplxd.__version__}. "
                "Restart it: `mtplxd service restart`, or `mtplxd stop` and then `mtplxd serve`."
            )


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise UsageError(f"{url!r} is not a daemon's URL. Write it like http://127.0.0.1:8000.")


def is_refusal(path: str, status: int) -> bool:
    # An unhealthy daemon's 503 is the answer to the question.
    return status != 200 and (path, status) != (HEALTH, 503)


def refusal(status: int, body: bytes) -> APIError:
    try:
        return APIError(json.loads(body)["error"], status)
    except (ValueError, KeyError, TypeError):
        return APIError({"message": f"The daemon answered with HTTP status {status}."}, status)


def about(path: str, model: str | None) -> str:
    return path if model is None else f"{path}?{urlencode({'model': model})}"


def encode(body: Mapping[str, Any] | None) -> bytes | None:
    return None if body is None else json.dumps(body).encode()


def streamed(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"stream_options": {"include_usage": True}, **fields, "stream": True}


def whole(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    if fields.get("stream"):
        raise UsageError("To stream, call stream_chat_completion() or stream_completion().")
    return fields


def event_data(line: bytes) -> Any:
    """What one line of a server-sent stream carries; None for a keep-alive or a blank."""
    if not line.startswith(b"data:") or not line.endswith(b"\n"):
        return None
    data = json.loads(line.removeprefix(b"data:"))
    if "error" in data:
        raise APIError(data["error"])
    return data

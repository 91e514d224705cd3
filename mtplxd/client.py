"""The SDK: a blocking client and an asyncio client of a running daemon."""

import json
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from typing import Any, Self, cast
from urllib.parse import urlencode, urlsplit

import httpx2

import mtplxd
from mtplxd.errors import MtplxError, UnavailableError, UsageError
from mtplxd.paths import absolute, socket_path
from mtplxd.schema import routes
from mtplxd.schema.controls import AppliedSettings, DefaultModel, ModelControls
from mtplxd.schema.events import EVENT, Event
from mtplxd.schema.images import image_part as image_part
from mtplxd.schema.replies import VERSION_HEADER, ChatChunk, ChatCompletion, Completion, ModelList
from mtplxd.schema.routes import CHAT, COMPLETIONS, CONTROLS, DEFAULT_MODEL, HEALTH, MODELS
from mtplxd.schema.stats import Health, Stats
from mtplxd.settings import load_settings
from mtplxd.settings.model import is_loopback

Messages = list[dict[str, Any]]
_Body = Mapping[str, Any] | None
# Only a completion or a load can be slow to answer: streams carry keep-alives.
_ANSWER_SECONDS = 30.0


class NotRunningError(UnavailableError):
    """No daemon answers, or the daemon went away in the middle of a reply."""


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


class _Client:
    """What both clients share: the daemon's address, its requests, and what can go wrong."""

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        url: str | None = None,
        api_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        if socket is not None and url is not None:
            raise UsageError("Give either a socket or a URL, not both.")
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"}
        if url is None:
            self.address = str(absolute(socket) if socket else socket_path(load_settings()))
            # A socket has no TLS, and loading the system's certificates is slow.
            self._transport: dict[str, Any] = {"uds": self.address, "verify": False}
            self._url = "http://localhost"
            return
        self._transport = {}
        self.address = self._url = _base_url(url)
        if api_key is None and (secret := (settings := load_settings()).api_key):
            # The key in config.toml is that of this machine's daemon, and no other gets it.
            host = urlsplit(url).hostname or ""
            if settings.source("api_key") != "file" or is_loopback(host) or host == settings.host:
                api_key = secret.get_secret_value()
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise UsageError("The API key must be one line of ASCII text.")
            self._headers["Authorization"] = f"Bearer {api_key.rstrip()}"

    def _request(self, method: str, path: str, body: _Body) -> httpx2.Request:
        is_slow = path in (CHAT, COMPLETIONS, DEFAULT_MODEL) or path.startswith(f"{CONTROLS}?")
        timeout = httpx2.Timeout(self._timeout or (None if is_slow else _ANSWER_SECONDS))
        return httpx2.Request(
            method,
            self._url + path,
            headers=self._headers,
            content=None if body is None else json.dumps(body),
            extensions={"timeout": timeout.as_dict()},
        )

    def _check(self, path: str, response: httpx2.Response) -> None:
        """Raise unless this is a fitting daemon's answer. A refusal's body must have been read."""
        version, status = response.headers.get(VERSION_HEADER), response.status_code
        if version is None:
            raise MtplxError(f"The server at {self.address} is not mtplxd. Check the address.")
        # These routes keep their shape from version to version.
        if version != mtplxd.__version__ and path not in (CHAT, COMPLETIONS, MODELS, HEALTH):
            raise VersionError(
                f"The daemon is version {version}, but this client is {mtplxd.__version__}. "
                "Restart it: `mtplxd service restart`, or `mtplxd stop` and then `mtplxd serve`."
            )
        # An unhealthy daemon's 503 is the answer to the question.
        if status != 200 and (path, status) != (HEALTH, 503):
            try:
                raise APIError(response.json()["error"], status)
            except (ValueError, KeyError, TypeError):
                message = f"The daemon answered with HTTP status {status}."
                raise APIError({"message": message}, status) from None

    def _not_running(self, error: Exception | None = None) -> NotRunningError:
        cause = error and _root_cause(error)
        is_silent = isinstance(error, httpx2.TimeoutException) or isinstance(cause, BlockingIOError)
        if isinstance(error, httpx2.ConnectError) and not is_silent:
            is_usual = isinstance(cause, FileNotFoundError | ConnectionRefusedError)
            return NotRunningError(
                f"No daemon is running at {self.address}{'' if is_usual else f' ({cause})'}. "
                "Start one with `mtplxd serve`, or as a service with `mtplxd service install`."
            )
        what = "did not answer in time" if is_silent else "hung up"
        return NotRunningError(
            f"The daemon at {self.address} {what}. Check on it with `mtplxd status`."
        )


class MTPLXClient(_Client):
    """The blocking client of a daemon, on its socket or at `url`. Each call has a connection.

    `timeout` is the longest silence to wait through; by default a completion has no limit.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """No connection outlives its call, so there is nothing to close."""

    def chat_completion(self, messages: Messages, **fields: Any) -> ChatCompletion:
        """A whole reply. `fields` are the request's, such as max_tokens or draft_block_size."""
        return cast(ChatCompletion, self._json("POST", CHAT, _whole(fields, messages=messages)))

    def stream_chat_completion(
        self, messages: Messages, **fields: Any
    ) -> Generator[ChatChunk, None, None]:
        """Chunks of a reply; the last has the usage. Closing the generator cancels the reply."""
        return self._stream("POST", CHAT, _streamed(fields, messages=messages))

    def completion(self, prompt: str | list[int], **fields: Any) -> Completion:
        return cast(Completion, self._json("POST", COMPLETIONS, _whole(fields, prompt=prompt)))

    def stream_completion(
        self, prompt: str | list[int], **fields: Any
    ) -> Generator[Completion, None, None]:
        return self._stream("POST", COMPLETIONS, _streamed(fields, prompt=prompt))

    def models(self) -> ModelList:
        return cast(ModelList, self._json("GET", MODELS))

    def model_controls(self, model: str | None = None) -> ModelControls:
        return ModelControls.model_validate(self._json("GET", _about(CONTROLS, model)))

    def use(self, model: str) -> DefaultModel:
        """Load a downloaded model and make it the default. Only on the socket."""
        return DefaultModel.model_validate(self._json("POST", DEFAULT_MODEL, {"model": model}))

    def settings(self) -> AppliedSettings:
        return AppliedSettings.model_validate(self._json("GET", routes.SETTINGS))

    def update_settings(self, **changes: Any) -> AppliedSettings:
        """Apply all of the changes or none. None undoes an earlier live change."""
        return AppliedSettings.model_validate(self._json("PATCH", routes.SETTINGS, changes))

    def health(self) -> Health:
        return Health.model_validate(self._json("GET", HEALTH))

    def stats(self, model: str | None = None) -> Stats:
        return Stats.model_validate(self._json("GET", _about(routes.STATS, model)))

    def events(self, model: str | None = None) -> Generator[Event, None, None]:
        """Events as they happen, until the daemon stops."""
        with closing(self._stream("GET", _about(routes.EVENTS, model))) as stream:
            yield from map(EVENT.validate_python, stream)

    def _json(self, method: str, path: str, body: _Body = None) -> Any:
        with self._response(method, path, body) as response:
            return json.loads(response.read())

    def _stream(self, method: str, path: str, body: _Body = None) -> Generator[Any, None, None]:
        with self._response(method, path, body) as response:
            for event in httpx2.EventSource(response, max_event_size=None):
                if event.data == "[DONE]":
                    return
                yield _event_data(event)
        raise self._not_running()

    @contextmanager
    def _response(self, method: str, path: str, body: _Body) -> Iterator[httpx2.Response]:
        try:
            with httpx2.Client(transport=httpx2.HTTPTransport(**self._transport)) as http:
                response = _send_when_accepted(http, self._request(method, path, body))
                if not response.is_success:
                    response.read()
                self._check(path, response)
                yield response
        except httpx2.TransportError as error:
            raise self._not_running(error) from error


class AsyncMTPLXClient(_Client):
    """The asyncio client, with MTPLXClient's methods. Cancelling a call cancels its reply."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """No connection outlives its call, so there is nothing to close."""

    async def chat_completion(self, messages: Messages, **fields: Any) -> ChatCompletion:
        body = _whole(fields, messages=messages)
        return cast(ChatCompletion, await self._json("POST", CHAT, body))

    def stream_chat_completion(
        self, messages: Messages, **fields: Any
    ) -> AsyncGenerator[ChatChunk, None]:
        return self._stream("POST", CHAT, _streamed(fields, messages=messages))

    async def completion(self, prompt: str | list[int], **fields: Any) -> Completion:
        body = _whole(fields, prompt=prompt)
        return cast(Completion, await self._json("POST", COMPLETIONS, body))

    def stream_completion(
        self, prompt: str | list[int], **fields: Any
    ) -> AsyncGenerator[Completion, None]:
        return self._stream("POST", COMPLETIONS, _streamed(fields, prompt=prompt))

    async def models(self) -> ModelList:
        return cast(ModelList, await self._json("GET", MODELS))

    async def model_controls(self, model: str | None = None) -> ModelControls:
        return ModelControls.model_validate(await self._json("GET", _about(CONTROLS, model)))

    async def use(self, model: str) -> DefaultModel:
        reply = await self._json("POST", DEFAULT_MODEL, {"model": model})
        return DefaultModel.model_validate(reply)

    async def settings(self) -> AppliedSettings:
        return AppliedSettings.model_validate(await self._json("GET", routes.SETTINGS))

    async def update_settings(self, **changes: Any) -> AppliedSettings:
        return AppliedSettings.model_validate(await self._json("PATCH", routes.SETTINGS, changes))

    async def health(self) -> Health:
        return Health.model_validate(await self._json("GET", HEALTH))

    async def stats(self, model: str | None = None) -> Stats:
        return Stats.model_validate(await self._json("GET", _about(routes.STATS, model)))

    async def events(self, model: str | None = None) -> AsyncGenerator[Event, None]:
        async with aclosing(self._stream("GET", _about(routes.EVENTS, model))) as stream:
            async for data in stream:
                yield EVENT.validate_python(data)

    async def _json(self, method: str, path: str, body: _Body = None) -> Any:
        async with self._response(method, path, body) as response:
            return json.loads(await response.aread())

    async def _stream(
        self, method: str, path: str, body: _Body = None
    ) -> AsyncGenerator[Any, None]:
        async with self._response(method, path, body) as response:
            async for event in httpx2.EventSource(response, max_event_size=None):
                if event.data == "[DONE]":
                    return
                yield _event_data(event)
        raise self._not_running()

    @asynccontextmanager
    async def _response(
        self, method: str, path: str, body: _Body
    ) -> AsyncIterator[httpx2.Response]:
        try:
            transport = httpx2.AsyncHTTPTransport(**self._transport)
            async with httpx2.AsyncClient(transport=transport) as http:
                response = await http.send(self._request(method, path, body), stream=True)
                if not response.is_success:
                    await response.aread()
                self._check(path, response)
                yield response
        except httpx2.TransportError as error:
            raise self._not_running(error) from error


def _send_when_accepted(http: httpx2.Client, request: httpx2.Request) -> httpx2.Response:
    """With a timeout set, connecting to a Unix socket whose backlog is full fails at once."""
    deadline = time.monotonic() + (request.extensions["timeout"]["connect"] or 0)
    while True:
        try:
            return http.send(request, stream=True)
        except httpx2.ConnectError as error:
            if not isinstance(_root_cause(error), BlockingIOError) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _root_cause(error: BaseException) -> BaseException:
    """The system's own error, which httpx wraps several times."""
    inner = error.__cause__ or error.__context__
    return error if inner is None or getattr(error, "errno", None) else _root_cause(inner)


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and httpx2.URL(url).host and parts.port != 0:
            return url.rstrip("/").removesuffix("/v1")
    except (ValueError, httpx2.InvalidURL):
        pass
    raise UsageError(f"{url!r} is not a daemon's URL. Write it like http://127.0.0.1:8000.")


def _about(path: str, model: str | None) -> str:
    return path if model is None else f"{path}?{urlencode({'model': model})}"


def _streamed(fields: Mapping[str, Any], **prompt: object) -> _Body:
    return {"stream_options": {"include_usage": True}, **prompt, **fields, "stream": True}


def _whole(fields: Mapping[str, Any], **prompt: object) -> _Body:
    if fields.get("stream"):
        raise UsageError("To stream, call stream_chat_completion() or stream_completion().")
    return {**prompt, **fields}


def _event_data(event: httpx2.ServerSentEvent) -> Any:
    data = json.loads(event.data)
    if "error" in data:
        raise APIError(data["error"])
    return data

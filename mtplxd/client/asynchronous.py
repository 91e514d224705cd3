"""The asyncio client: MTPLXClient's methods, awaited."""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any, Self, cast

import aiohttp

from mtplxd.client import wire
from mtplxd.schema import routes
from mtplxd.schema.controls import AppliedSettings, DefaultModel, ModelControls
from mtplxd.schema.events import EVENT, Event
from mtplxd.schema.replies import ChatChunk, ChatCompletion, Completion, ModelList
from mtplxd.schema.stats import Health, Stats

# aiohttp refuses a line much longer than its buffer, and one chunk can hold many logprobs.
READ_BUFFER_BYTES = 2**22


class AsyncMTPLXClient:
    """See MTPLXClient. Cancelling a call cancels its reply in the daemon."""

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        url: str | None = None,
        api_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self._endpoint = wire.Endpoint(socket, url, api_key, timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """No connection outlives its call, so there is nothing to close."""

    @property
    def address(self) -> str:
        return str(self._endpoint)

    async def chat_completion(self, messages: wire.Messages, **fields: Any) -> ChatCompletion:
        body = wire.whole({"messages": messages, **fields})
        return cast(ChatCompletion, await self._json("POST", routes.CHAT, body))

    def stream_chat_completion(
        self, messages: wire.Messages, **fields: Any
    ) -> AsyncGenerator[ChatChunk, None]:
        return self._stream("POST", routes.CHAT, wire.streamed({"messages": messages, **fields}))

    async def completion(self, prompt: str | list[int], **fields: Any) -> Completion:
        body = wire.whole({"prompt": prompt, **fields})
        return cast(Completion, await self._json("POST", routes.COMPLETIONS, body))

    def stream_completion(
        self, prompt: str | list[int], **fields: Any
    ) -> AsyncGenerator[Completion, None]:
        return self._stream("POST", routes.COMPLETIONS, wire.streamed({"prompt": prompt, **fields}))

    async def models(self) -> ModelList:
        return cast(ModelList, await self._json("GET", routes.MODELS))

    async def model_controls(self, model: str | None = None) -> ModelControls:
        return ModelControls.model_validate(
            await self._json("GET", wire.about(routes.CONTROLS, model))
        )

    async def use(self, model: str) -> DefaultModel:
        reply = await self._json("POST", routes.DEFAULT_MODEL, {"model": model})
        return DefaultModel.model_validate(reply)

    async def settings(self) -> AppliedSettings:
        return AppliedSettings.model_validate(await self._json("GET", routes.SETTINGS))

    async def update_settings(self, **changes: Any) -> AppliedSettings:
        return AppliedSettings.model_validate(await self._json("PATCH", routes.SETTINGS, changes))

    async def health(self) -> Health:
        return Health.model_validate(await self._json("GET", routes.HEALTH))

    async def stats(self, model: str | None = None) -> Stats:
        return Stats.model_validate(await self._json("GET", wire.about(routes.STATS, model)))

    async def events(self, model: str | None = None) -> AsyncGenerator[Event, None]:
        async with aclosing(self._stream("GET", wire.about(routes.EVENTS, model))) as stream:
            async for data in stream:
                yield EVENT.validate_python(data)

    async def _json(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
        async with self._request(method, path, body) as response:
            return await response.json()

    async def _stream(
        self, method: str, path: str, body: Mapping[str, Any] | None = None
    ) -> AsyncGenerator[Any, None]:
        async with self._request(method, path, body) as response:
            async for line in response.content:
                if line.startswith(wire.END_OF_STREAM):
                    return
                if (data := wire.event_data(line)) is not None:
                    yield data
        raise self._endpoint.lost()

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Mapping[str, Any] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        endpoint = self._endpoint
        silence = endpoint.timeout(path)
        session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(endpoint.socket)) if endpoint.socket else None,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=silence, sock_read=silence),
            headers=endpoint.headers,
            read_bufsize=READ_BUFFER_BYTES,
        )
        try:
            async with (
                session,
                session.request(method, endpoint.url + path, data=wire.encode(body)) as response,
            ):
                endpoint.check_version(path, response.headers)
                if wire.is_refusal(path, response.status):
                    raise wire.refusal(response.status, await response.read())
                yield response
        except aiohttp.ClientConnectorError as error:
            raise endpoint.unreachable(error) from error
        except (aiohttp.ClientError, OSError) as error:
            raise endpoint.lost(error) from error

"""The Responses API's recent responses, for `previous_response_id` and for item references."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from aiohttp import web
from cachetools import LRUCache
from pydantic import TypeAdapter

from mtplxd.api.http.errors import HttpError
from mtplxd.errors import RequestError
from mtplxd.schema.responses import Item, Response, ResponsesRequest

STORE_BYTES = 64 * 2**20

_ITEMS = TypeAdapter(list[Item])
_GONE = (
    "The daemon keeps only its latest responses, in memory, and none that had store: false. "
    "Send the whole conversation in input."
)


class _Entry(NamedTuple):
    """A response and its whole history, so that it needs no other. As JSON, their size is known."""

    history: bytes
    response: bytes

    def output(self) -> list[Item]:
        return _ITEMS.validate_python(json.loads(self.response)["output"])


class ResponseStore:
    """The responses in memory, up to `STORE_BYTES`. Any thread may use it."""

    def __init__(self) -> None:
        self._entries = LRUCache[str, _Entry](STORE_BYTES, lambda entry: sum(map(len, entry)))
        self._lock = threading.Lock()

    def resolve(self, body: ResponsesRequest) -> list[Item]:
        """The request's whole input, with the stored items that it refers to."""
        items = []
        if (previous := body.previous_response_id) is not None:
            if not (entry := self._find(previous)):
                raise RequestError(
                    f"previous_response_id: there is no response {previous[:80]!r}. {_GONE}",
                    param="previous_response_id",
                    code="previous_response_not_found",
                )
            items = _ITEMS.validate_json(entry.history) + entry.output()
        for index, item in enumerate(body.input):
            items.append(self._item(item.id, index) if item.type == "item_reference" else item)
        return items

    def keeper(self, body: ResponsesRequest) -> Callable[[Response], None] | None:
        """A function that stores the request's response. Making it takes a while."""
        if not body.store:
            return None
        history = _ITEMS.dump_json(body.input, exclude_defaults=True)

        def keep(response: Response) -> None:
            entry = _Entry(history, json.dumps(response).encode())
            with self._lock, suppress(ValueError):  # The entry is larger than the whole store.
                self._entries[response["id"]] = entry

        return keep

    def response(self, response_id: str, *, remove: bool = False) -> bytes:
        if not (entry := self._find(response_id, remove=remove)):
            raise HttpError(404, "not_found", f"There is no response {response_id[:80]!r}. {_GONE}")
        return entry.response

    def _find(self, response_id: str, *, remove: bool = False) -> _Entry | None:
        with self._lock:
            return (self._entries.pop if remove else self._entries.get)(response_id, None)

    def _item(self, item_id: str, index: int) -> Item:
        entry = self._find("resp_" + item_id.partition("_")[2].partition("_")[0])
        for item in entry.output() if entry else ():
            if item.id == item_id:
                return item
        param = f"input[{index}].id"
        message = f"{param}: there is no item {item_id[:80]!r}. {_GONE}"
        raise RequestError(message, param=param, code="item_not_found")


STORE = web.AppKey("store", ResponseStore)

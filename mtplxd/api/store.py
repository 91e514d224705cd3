"""Recent responses, in memory, for `previous_response_id` and for items sent by reference."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from aiohttp import web
from pydantic import TypeAdapter

from mtplxd.api.failures import Refusal
from mtplxd.errors import RequestError
from mtplxd.schema.responses import Item, Response, ResponsesRequest

STORE_BYTES = 64 * 2**20

_ITEMS = TypeAdapter(list[Item])
_GONE = (
    "The daemon keeps only its latest responses, in memory, and none that had store: false. "
    "Send the whole conversation in input."
)


@dataclass(frozen=True)
class _Entry:
    """JSON, whose size is known. Each entry has its whole history, so none needs another."""

    history: bytes
    response: bytes

    @property
    def size(self) -> int:
        return len(self.history) + len(self.response)


class ResponseStore:
    """Evicts the least recently used. Any thread may call it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def resolve(self, body: ResponsesRequest) -> list[Item]:
        """The request's whole input."""
        items = []
        if (previous := body.previous_response_id) is not None:
            if not (entry := self._find(previous)):
                raise RequestError(
                    f"previous_response_id: there is no response {previous[:80]!r}. {_GONE}",
                    param="previous_response_id",
                    code="previous_response_not_found",
                )
            items = _ITEMS.validate_json(entry.history) + _output(entry)
        for index, item in enumerate(body.input):
            items.append(self._item(item.id, index) if item.type == "item_reference" else item)
        return items

    @staticmethod
    def pack(history: Sequence[Item]) -> bytes:
        """This takes a while for a long history, so keep it off the event loop."""
        return _ITEMS.dump_json(list(history), exclude_defaults=True)

    def keep(self, history: bytes, response: Response) -> None:
        entry = _Entry(history, json.dumps(response).encode())
        with self._lock:
            self._entries[response["id"]] = entry
            self._size += entry.size
            while self._size > STORE_BYTES:
                self._size -= self._entries.popitem(last=False)[1].size

    def response(self, response_id: str, *, remove: bool = False) -> bytes:
        if not (entry := self._find(response_id, remove=remove)):
            raise Refusal(404, "not_found", f"There is no response {response_id[:80]!r}. {_GONE}")
        return entry.response

    def _find(self, response_id: str, *, remove: bool = False) -> _Entry | None:
        with self._lock:
            entry = self._entries.get(response_id)
            if entry and remove:
                self._size -= self._entries.pop(response_id).size
            elif entry:
                self._entries.move_to_end(response_id)
            return entry

    def _item(self, item_id: str, index: int) -> Item:
        entry = self._find("resp_" + item_id.partition("_")[2].partition("_")[0])
        for item in _output(entry) if entry else ():
            if item.id == item_id:
                return item
        param = f"input[{index}].id"
        message = f"{param}: there is no item {item_id[:80]!r}. {_GONE}"
        raise RequestError(message, param=param, code="item_not_found")


def _output(entry: _Entry) -> list[Item]:
    return _ITEMS.validate_python(json.loads(entry.response)["output"])


STORE = web.AppKey("store", ResponseStore)

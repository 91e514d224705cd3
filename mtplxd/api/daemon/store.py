"""The store of recent responses, for `previous_response_id` and item references."""

import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from aiohttp import web

from mtplxd.api import limits
from mtplxd.api.http.errors import HttpError
from mtplxd.errors import RequestError
from mtplxd.schema.responses import Item, Response, ResponsesRequest

# What Python takes for each, apart from the text.
_SHELF_BYTES, _ENTRY_BYTES, _PIECE_BYTES, _REFERENCE_BYTES = 1000, 400, 200, 8
_FAIR_SHARE = 1 / 4
_GONE = (
    "The daemon keeps only its latest responses, in memory, for the key and cache_salt that made "
    "them, and none that had store: false. Send the whole conversation in input."
)


class _Entry(NamedTuple):
    """A response and its whole history, so that it needs no other. Each piece is JSON."""

    pieces: tuple[bytes, ...]  # the items of the input, then each field of the response
    num_items: int

    def response(self) -> bytes:
        return b"{%b}" % b", ".join(self.pieces[self.num_items :])

    def output(self) -> list[Item]:
        return list(map(Item.model_validate, json.loads(self.response())["output"]))


class _Shelf:
    """One client's responses. A piece that several of them hold is in memory once."""

    def __init__(self) -> None:
        self.entries = OrderedDict[str, _Entry]()  # the most recently used is last
        self.nbytes = _SHELF_BYTES
        self._pieces: dict[bytes, bytes] = {}
        self._uses = Counter[bytes]()

    def add(self, response_id: str, pieces: Sequence[bytes], num_items: int) -> None:
        for piece in pieces:
            self.nbytes += 0 if piece in self._pieces else len(piece) + _PIECE_BYTES
            self._uses[self._pieces.setdefault(piece, piece)] += 1
        self.entries[response_id] = _Entry(tuple(self._pieces[p] for p in pieces), num_items)
        self.nbytes += _ENTRY_BYTES + _REFERENCE_BYTES * len(pieces)

    def remove(self, response_id: str) -> None:
        pieces = self.entries.pop(response_id).pieces
        self.nbytes -= _ENTRY_BYTES + _REFERENCE_BYTES * len(pieces)
        for piece in pieces:
            self._uses[piece] -= 1
            if not self._uses[piece]:
                del self._uses[piece], self._pieces[piece]
                self.nbytes -= len(piece) + _PIECE_BYTES


class ResponseStore:
    """Each client's recent responses. Any thread may read, and only the event loop writes."""

    def __init__(self) -> None:
        self._shelves: dict[str, _Shelf] = {}  # the latest to store is last
        self._lock = threading.Lock()

    def resolve(self, client: str, body: ResponsesRequest) -> list[Item]:
        """The request's whole input, with the stored items that it refers to."""
        items = []
        if (previous := body.previous_response_id) is not None:
            if not (entry := self._find(client, previous)):
                raise RequestError.at(
                    "previous_response_id",
                    f"there is no response {previous[:80]!r}. {_GONE}",
                    "previous_response_not_found",
                )
            items = [*map(Item.model_validate_json, entry.pieces[: entry.num_items])]
            items += entry.output()
        for index, item in enumerate(body.input):
            is_stored = item.type == "item_reference"
            items.append(self._item(client, item.id, index) if is_stored else item)
        return items

    def keep(self, client: str, history: Sequence[bytes], response: Response) -> None:
        """When the store is full, a client that holds much gives way, or else the longest idle."""
        pieces = [json.dumps({name: value})[1:-1].encode() for name, value in response.items()]
        with self._lock:
            shelves = self._shelves
            shelves[client] = shelf = shelves.pop(client, None) or _Shelf()
            shelf.add(response["id"], [*history, *pieces], len(history))
            excess = sum(each.nbytes for each in shelves.values()) - limits.STORE_BYTES
            while excess > 0:
                giver = max(shelves, key=lambda each: shelves[each].nbytes)
                if shelves[giver].nbytes < limits.STORE_BYTES * _FAIR_SHARE:
                    giver = next(iter(shelves))
                excess -= self._remove(giver, next(iter(shelves[giver].entries)))

    def response(self, client: str, response_id: str, *, remove: bool = False) -> bytes:
        if not (entry := self._find(client, response_id)):
            raise HttpError(404, "not_found", f"There is no response {response_id[:80]!r}. {_GONE}")
        if remove:
            with self._lock:
                self._remove(client, response_id)
        return entry.response()

    def _find(self, client: str, response_id: str) -> _Entry | None:
        with self._lock:
            if (shelf := self._shelves.get(client)) and response_id in shelf.entries:
                shelf.entries.move_to_end(response_id)
                return shelf.entries[response_id]
        return None

    def _remove(self, client: str, response_id: str) -> int:
        """Returns the bytes that this frees."""
        before = (shelf := self._shelves[client]).nbytes
        shelf.remove(response_id)
        if not shelf.entries:
            del self._shelves[client]
            return before
        return before - shelf.nbytes

    def _item(self, client: str, item_id: str, index: int) -> Item:
        entry = self._find(client, "resp_" + item_id.partition("_")[2].partition("_")[0])
        for item in entry.output() if entry else ():
            if item.id == item_id:
                return item
        problem = f"there is no item {item_id[:80]!r}. {_GONE}"
        raise RequestError.at(f"input[{index}].id", problem, "item_not_found")


STORE = web.AppKey("store", ResponseStore)

"""What the daemon is doing while a reply has yet to begin."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mtplxd.client import MTPLXClient
from mtplxd.errors import MtplxError
from mtplxd.schema.replies import ChatChunk
from mtplxd.schema.stats import Stats

_POLL_SECONDS = 0.4


class Progress:
    def __init__(self, client: MTPLXClient, model: str | None) -> None:
        self._request_id: str | None = None
        self.status = ""
        self._client, self._model = client, model
        self._done = threading.Event()

    @contextmanager
    def watched(self) -> Iterator[None]:
        threading.Thread(target=self._poll, daemon=True).start()
        try:
            yield
        finally:
            self.stop()

    def following(self, chunks: Iterator[ChatChunk]) -> Iterator[ChatChunk]:
        """The first chunk comes before the prompt is read, and names the request."""
        for chunk in chunks:
            self._request_id = chunk["id"]
            yield chunk

    def stop(self) -> None:
        self._done.set()

    def _poll(self) -> None:
        while not self._done.wait(_POLL_SECONDS):
            with suppress(MtplxError):  # The reply itself will tell of it.
                stats = self._client.stats(self._model)
                self.status = _describe(stats, self._model, self._request_id)


def _describe(stats: Stats, model: str | None, request_id: str | None) -> str:
    named = [each for each in stats.models if each.id == model]
    for each in named or [each for each in stats.models if each.default]:
        if each.status == "waiting":
            return f"Waiting for other models to make room for {each.id}"
        if each.status in ("loading", "unloaded"):
            return f"Loading {each.id}"
    request = next((each for each in stats.running_requests if each.id == request_id), None)
    if request and request.phase == "prefill":
        read, total = request.prefilled_tokens, request.prompt_tokens
        return f"Reading the conversation: {read:,} of {total:,} tokens ({read / total:.0%})"
    is_queued = request and request.phase == "queued" and stats.active_requests
    return "Waiting behind other requests" if is_queued else "Waiting for the reply"

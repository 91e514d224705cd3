"""One reply from an engine in this process, for scripts and for `mtplxd generate`."""

import os
from collections.abc import Callable, Sequence

import structlog
from pydantic import BaseModel, Field

from mtplxd.chat.output.deltas import Delta, collect
from mtplxd.chat.processor import ChatProcessor
from mtplxd.engine.request import Round
from mtplxd.errors import UsageError
from mtplxd.host.logs import configure_logging
from mtplxd.loader.engines import create_engine
from mtplxd.schema.images import image_part
from mtplxd.schema.model import Backend
from mtplxd.schema.requests import ChatRequest, CompletionRequest
from mtplxd.schema.usage import Timings, Usage
from mtplxd.settings import load_settings


class Generation(BaseModel):
    """A finished reply, with its counts and timings."""

    text: str
    reasoning: str
    token_ids: list[int]
    finish_reason: str
    model: str
    head: str | None
    backend: Backend
    usage: Usage
    timings: Timings
    rounds: list[Round] = Field(exclude=True, repr=False)


def generate(
    prompt: str,
    *,
    images: Sequence[str | os.PathLike[str] | bytes] = (),
    max_tokens: int | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
    raw: bool = False,
    ignore_eos: bool = False,
    on_delta: Callable[[Delta], None] | None = None,
    **settings: object,
) -> Generation:
    """Load a model, generate one reply, and free the model. Raises the errors in `mtplxd.errors`.

    `images` are files, by their paths or their bytes, which go before the prompt.
    `raw` skips the chat template. `on_delta` gets each piece of the reply as it arrives. Any
    other keyword is a setting, such as `model`, `temperature` or `draft_block_size`; the rest
    come from the variables, the config file and the tuned profile, as they do for the daemon.
    """
    if not structlog.is_configured():
        configure_logging(daemon=False)  # or the log would go to standard output
    # One request has no use for the prefix cache.
    in_force = load_settings(**{**settings, "prefix_cache_bytes": 0})
    fields = {
        "max_tokens": max_tokens,
        "seed": seed,
        "stop": stop if isinstance(stop, str) else list(stop),
        "ignore_eos": ignore_eos,
    }
    if raw and images:
        raise UsageError("Images need the chat template. Leave out the images, or `raw`.")
    content = [*map(image_part, images), {"type": "text", "text": prompt}]
    body = (
        CompletionRequest.parse({**fields, "prompt": prompt})
        if raw
        else ChatRequest.parse({**fields, "messages": [{"role": "user", "content": content}]})
    )
    deltas: list[Delta] = []

    def take(new: list[Delta]) -> None:
        deltas.extend(new)
        if on_delta:
            for delta in new:
                on_delta(delta)

    with create_engine(in_force) as engine:
        chat = ChatProcessor(engine.lifecycle, in_force.chat_template)
        prepared = chat.prepare(body, in_force, "generate")
        request, parser = prepared.request, prepared.parser
        tokens, rounds, outcome = engine.run(request, lambda new, _: take(parser.feed(new)))
    take(parser.finish(outcome))
    reply = collect(deltas)
    return Generation(
        text=reply.content,
        reasoning=reply.reasoning,
        token_ids=tokens,
        finish_reason=outcome.finish_reason,
        model=engine.info.id,
        head=engine.info.head,
        backend=engine.info.backend,
        usage=outcome.usage,
        timings=outcome.timings,
        rounds=rounds,
    )

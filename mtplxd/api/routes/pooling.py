"""The routes that embed texts and rerank documents."""

import asyncio
import json
from base64 import b64encode
from collections.abc import Mapping
from functools import partial

import structlog
from aiohttp import web

from mtplxd.api import limits
from mtplxd.api.daemon.models import ServedModel
from mtplxd.api.daemon.state import DAEMON, REQUEST_ID, Daemon
from mtplxd.api.http import bodies
from mtplxd.api.routes.generation import receive
from mtplxd.api.routes.openapi import Route
from mtplxd.engine.request import BlockingCollector, Request
from mtplxd.errors import RequestError
from mtplxd.models.protocols import Pooled
from mtplxd.pooling.processor import PoolingProcessor
from mtplxd.schema import routes
from mtplxd.schema.model import Capability
from mtplxd.schema.pooling import (
    Embedding,
    EmbeddingList,
    EmbeddingRequest,
    Ranking,
    RerankRequest,
    RerankResult,
)

Body = EmbeddingRequest | RerankRequest

_EXAMPLES = {
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}

log = structlog.get_logger()


async def pool(kind: type[Body], task: Capability, request: web.Request) -> web.StreamResponse:
    """Tokenize the inputs, submit them as one request, and send what the model makes of them."""
    daemon, request_id, result = request.app[DAEMON], request[REQUEST_ID], BlockingCollector()
    async with receive(request) as (raw, model):
        await _require(daemon, model, task)
        engine, seconds = model.engine, len(raw) * limits.PREPARE_SECONDS_A_BYTE
        async with daemon.loaded(model), daemon.worker(raw, seconds) as worker:
            processor: PoolingProcessor = engine.lifecycle.pooling_processor
            body = await worker.run(bodies.parse_request, kind, raw)
            inputs = await worker.run(processor.inputs, body, engine.info.context_length)
            daemon.refuse_if_stopping()
            handle = engine.submit(Request.for_pooling(request_id, inputs), result)
            daemon.collectors.add(result)
        try:
            outcome = (await asyncio.wrap_future(result)).outcome
        finally:
            handle.cancel()
            daemon.collectors.remove(result)
        tokens = outcome.usage.prompt_tokens
        log.info("request finished", model=model.id, inputs=len(inputs), prompt_tokens=tokens)
        shared = {"model": model.id, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        assert outcome.pooled is not None
        if isinstance(body, RerankRequest):
            results = _results(processor.ranking(outcome.pooled), body)
            text = await asyncio.to_thread(
                json.dumps, {"id": request_id, **shared, "results": results}
            )
        else:
            vectors = processor.vectors(outcome.pooled, body.dimensions)
            text = await asyncio.to_thread(_embedding_list, vectors, body, shared)
        return await bodies.send_json(request, text)


async def _require(daemon: Daemon, model: ServedModel, task: Capability) -> None:
    """Refuse another kind of model before it is loaded."""
    if task in await model.capabilities():
        return
    await model.context_length()  # It raises the reason, if the model cannot run at all.
    fitting = [m.id for m in await daemon.models.allowed() if task in await m.capabilities()]
    advice = " or ".join(fitting) or f"one, such as {_EXAMPLES[task]} after `mtplxd models pull`"
    raise RequestError.at("model", f"{model.id} is no {task} model. Name {advice}.", "wrong_model")


def _embedding_list(vectors: Pooled, body: EmbeddingRequest, shared: Mapping[str, object]) -> str:
    def entry(index: int, vector: Pooled) -> str:
        is_packed = body.encoding_format == "base64"
        value = b64encode(vector.astype("<f4").tobytes()).decode() if is_packed else vector.tolist()
        return json.dumps(Embedding(object="embedding", index=index, embedding=value))

    # One at a time, since all at once would hold the GIL for seconds.
    data = ", ".join(entry(*each) for each in enumerate(vectors))
    return json.dumps({"object": "list", **shared})[:-1] + f', "data": [{data}]}}'


def _results(ranking: list[tuple[int, float]], body: RerankRequest) -> list[RerankResult]:
    results = [RerankResult(index=i, relevance_score=s) for i, s in ranking[: body.top_n or None]]
    for result in results if body.return_documents else ():
        result["document"] = {"text": body.documents[result["index"]]}
    return results


# fmt: off
ROUTES = [
    Route("POST", routes.EMBEDDINGS, partial(pool, EmbeddingRequest, "embedding"),
          "Turn texts into vectors.", body=EmbeddingRequest, reply=EmbeddingList),
    Route("POST", routes.RERANK, partial(pool, RerankRequest, "rerank"),
          "Order documents by their relevance to a query.", body=RerankRequest, reply=Ranking),
]
# fmt: on

"""Each family gives the pixels, the rows and the text that transformers gives."""

import mlx.core as mx
import numpy as np
import pytest

from mtplxd.chat.processor import ChatProcessor
from mtplxd.loader.loading import load_model
from mtplxd.schema.requests import ChatRequest
from tests.support.daemon import running_daemon
from tests.support.images import CASES, FOLDER, conversations, flags, settings


@pytest.mark.parametrize("case", CASES)
def test_the_api_gives_the_reference_text(case, kernels):
    with running_daemon(**flags(case)) as daemon:
        assert "vision" in daemon.client.models()["data"][0]["capabilities"]
        # The last has no image, so nothing of the first two may reach it.
        for expected in conversations(case):
            for depth in (0, 3):
                reply = daemon.client.chat_completion(
                    expected["messages"],
                    max_tokens=12,
                    temperature=0,
                    logprobs=True,
                    draft_block_size=depth,
                )
                (choice,) = reply["choices"]
                assert reply["usage"]["prompt_tokens"] == expected["prompt_tokens"]
                assert choice["message"]["content"] == expected["greedy_text"]
                found = [token["logprob"] for token in choice["logprobs"]["content"]]
                assert found == pytest.approx(expected["logprobs"], abs=2e-3)


@pytest.mark.parametrize("case", CASES)
def test_the_prompt_and_the_rows_are_the_references(case, kernels):
    model = load_model(settings(case))
    chat, prepared = ChatProcessor(model), []
    for expected in conversations(case):
        body = ChatRequest.parse({"messages": expected["messages"]})
        prepared.append(request := chat.prepare(body, settings(case), "test").request)
        assert request.prompt == expected["input_ids"]
        runs = [[run.start, run.stop] for image in request.images for run in image.runs]
        assert runs == expected["image_spans"]
    *_, rows = model.vision.encode(prepared[0].images[0].pixels())
    if "gemma" in case:  # mlx-lm scales them back.
        rows = rows * rows.shape[1] ** 0.5
    stored = mx.load(str(FOLDER / case.removesuffix("_converted") / "expected.safetensors"))
    np.testing.assert_allclose(np.array(rows), np.array(stored["image_rows"]), atol=1e-3)

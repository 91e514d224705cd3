"""Images in the engine: the same bits whatever else happens, and their time and memory."""

import random
import threading
from dataclasses import replace
from functools import partial
from itertools import count

import mlx.core as mx
import pytest

from mtplxd import cpu
from mtplxd.chat.processor import ChatProcessor
from mtplxd.engine import chunks
from mtplxd.engine.request import BlockingCollector, PromptImage, Request, SamplingParams
from mtplxd.errors import ModelError, RequestError
from mtplxd.loader import loading
from mtplxd.schema.requests import ChatRequest
from mtplxd.vision.families import open_tower
from mtplxd.vision.files import ImageFile
from tests.engine.test_draft_model import pair
from tests.support.daemon import wait_until
from tests.support.engines import Oracle, engine_for, together
from tests.support.images import FAMILIES, asking, copy_of, noise, settings
from tests.support.models import PUBLISHED, edit_json, golden_copy, rewrite, tiny_model
from tests.support.vocabularies import foreign_pair

A, B, TALL = noise(1), noise(2), noise(3, (30, 70))
ANSWER = [{"role": "assistant", "content": "Dots."}]
CONVERSATIONS = [
    asking(A, "What is this?"),
    asking(B, "What is this?"),  # the same tokens
    asking(A, "And in French?"),
    [*asking(A, "What is this?"), *ANSWER, *asking("And", TALL, B, "these?")],
    [*asking(A, "What is this?"), *ANSWER, *asking("And", TALL, A, "these?")],
    asking("What is this?"),
]
NUMBERS = count()
TEXT = Request("text", [5, 6, 7], 4, ignore_eos=True)


def request_for(engine, messages, **fields):
    body = {"messages": messages, "max_tokens": 8, "temperature": 1, "seed": 1, "logprobs": True}
    body = ChatRequest.parse(body | {"ignore_eos": True, "draft_block_size": 0} | fields)
    chat = ChatProcessor(engine.lifecycle)
    return chat.prepare(body, engine.settings, str(next(NUMBERS))).request


def run(engine, request):
    """The tokens with their log probabilities, and the usage."""
    sent = []
    return sent, engine.run(request, lambda new, _: sent.extend(new)).outcome.usage


def assert_same(found, expected):
    assert [token.id for token in found] == [token.id for token in expected]
    exact = pytest.approx([token.logprob for token in expected], abs=0 if cpu.active() else 1e-3)
    assert [token.logprob for token in found] == exact


class WatchedTower:
    """Counts the images and the pieces that are encoded."""

    def __init__(self):
        self.images = self.pieces = 0
        self.after_piece = lambda: None

    def install(self, model):
        self.tower = model.vision
        return replace(model, vision=self)

    def __getattr__(self, name):
        return getattr(self.tower, name)

    def encode(self, pixels):
        self.images += 1
        for rows in self.tower.encode(pixels):
            self.pieces += 1
            self.after_piece()
            yield rows


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("changes", [{}, {"quantize": "8", "kv_bits": 8}], ids=["float", "8 bits"])
def test_the_bits_are_the_same_at_any_depth_load_chunking_and_cache_state(
    case, changes, monkeypatch
):
    if changes and not cpu.active():
        pytest.skip("MLX's own kernels round a row differently in another pass")
    chosen, oracle, chance = settings(case, **changes), Oracle(), random.Random(case)
    with engine_for(chosen, prefix_cache_bytes=0) as engine:
        requests = [request_for(engine, messages) for messages in CONVERSATIONS]
        expected = [run(engine, request)[0] for request in requests]
    assert requests[0].prompt == requests[1].prompt
    assert len({tuple(tokens) for tokens in expected}) == len(expected)
    oracle.kind = "adversarial"
    oracle.texts = [
        [*r.prompt, *(t.id for t in e)] for r, e in zip(requests, expected, strict=True)
    ]
    monkeypatch.setattr(chunks.Chunker, "_budget", lambda *_: chance.choice([3, 7, 20, 64, 200]))
    cached = accepted = 0
    with engine_for(chosen, oracle.install) as engine:
        for _ in range(6):
            engine.update(
                chosen.with_changes({"prefix_cache_bytes": chance.choice([0, *[10**8] * 3])})
            )
            indices = chance.choices(range(len(requests)), k=chance.randint(1, 4))
            sent = [[] for _ in indices]
            collectors = [BlockingCollector(lambda new, _, s=s: s.extend(new)) for s in sent]
            for index, collector in zip(indices, collectors, strict=True):
                depth = chance.choice([0, 1, 3, None])
                own = replace(requests[index], id=str(next(NUMBERS)), draft_block_size=depth)
                engine.submit(own, collector)
            for index, collector, found in zip(indices, collectors, sent, strict=True):
                usage = collector.result().outcome.usage
                assert_same(found, expected[index])
                cached += usage.prompt_tokens_details.cached_tokens
                accepted += usage.accepted_draft_tokens
    assert cached and accepted


@pytest.mark.parametrize("case", FAMILIES)
def test_no_cache_takes_one_picture_for_another(case):
    watched = WatchedTower()
    with engine_for(settings(case), disk_cache_bytes=10**8) as engine:
        long = request_for(engine, asking(A, "What is this? " * 9))
        expected, _ = run(engine, long)
    with engine_for(settings(case), watched.install, disk_cache_bytes=10**8) as engine:
        twin = request_for(engine, asking(B, "What is this? " * 9))
        other, usage = run(engine, twin)
        assert usage.prompt_tokens_details.cached_tokens <= twin.images[0].start
        assert (twin.prompt, other != expected, watched.images) == (long.prompt, True, 1)
        found, usage = run(engine, long)
        assert usage.prompt_tokens_details.cached_tokens >= long.images[0].stop
        assert watched.images == 1
        assert_same(found, expected)
        _, usage = run(engine, request_for(engine, asking(B, "Another question.")))
        assert usage.prompt_tokens_details.cached_tokens >= twin.images[0].stop - 1


def test_an_image_is_encoded_once_for_each_client_wherever_it_stands():
    watched = WatchedTower()
    with engine_for(settings("idefics3"), watched.install) as engine:
        engine.run(TEXT)
        assert not watched.tower._stored and "pil" not in vars(engine.lifecycle.image_processor)
        requests = [request_for(engine, asking(text, A, "and", A)) for text in "abc"]
        for collector in together(engine, requests[:2]):
            collector.result()
        engine.run(requests[2])
        assert watched.images == 1
        engine.run(replace(requests[2], client="another"))
        assert watched.images == 2


def test_other_replies_go_on_between_pieces_and_a_cancel_stops_the_encoding(monkeypatch):
    monkeypatch.setattr(chunks, "_STEP_SECONDS", 0)
    watched, at_tokens, decoded = WatchedTower(), [], threading.Event()
    with engine_for(settings("idefics3"), watched.install) as engine:
        request = request_for(engine, asking(A))
        (image,) = request.images
        slow = replace(image, pixels=lambda: (decoded.wait(30), image.pixels())[1])
        handle = engine.submit(replace(request, images=[slow]), waiting := BlockingCollector())
        assert len(engine.run(TEXT).tokens) == 4  # while its file is being decoded
        watched.after_piece = lambda: watched.pieces == 10 and handle.cancel()

        def note(*_):
            decoded.set()
            at_tokens.append(watched.pieces)

        endless = replace(TEXT, max_tokens=20_000, draft_block_size=0)
        engine.submit(endless, BlockingCollector(note))
        assert waiting.result().outcome.finish_reason == "cancelled"
        so_far = len(at_tokens)
        wait_until(lambda: len(at_tokens) > so_far + 3)
        assert set(at_tokens) == set(range(11))


def test_images_are_in_the_memory_plan():
    with engine_for(settings("idefics3")) as engine:
        request, scheduler = request_for(engine, asking(A)), engine.lifecycle.scheduler
        expected, _ = run(engine, request)
        text = scheduler.plan.sequence_bytes(len(request.prompt) + 8)
        needed = text + scheduler._images.bytes_for(request.images)
    with engine_for(settings("idefics3"), limits={"cache_bytes": needed - 1}) as engine:
        with pytest.raises(RequestError, match="lacks the memory for this prompt with its images"):
            engine.run(request)
        assert len(engine.run(TEXT).tokens) == 4
    watched = WatchedTower()
    with engine_for(settings("idefics3"), watched.install, {"cache_bytes": needed}) as engine:
        others = [request_for(engine, asking(noise(seed))) for seed in (4, 5)]
        collectors = together(engine, [request, *others])
        first, *_ = (each.result().tokens for each in collectors)
        assert first == [token.id for token in expected]
        assert watched.tower._layers
        engine.run(replace(TEXT, prompt=[5] * (engine.info.context_length - 4)))
        assert not watched.tower._layers  # The longest text needed its memory.
        assert_same(run(engine, request)[0], expected)


def test_a_faulty_tower_fails_only_requests_with_images(tmp_path):
    folder = copy_of("idefics3", tmp_path)
    rewrite(
        folder / "model.safetensors", lambda all: {k: all[k] for k in all if "1.mlp.fc2" not in k}
    )
    with engine_for(settings("idefics3", model=str(folder))) as engine:
        with pytest.raises(ModelError, match=r"lacks the tensor encoder\.layers\.1\.mlp\.fc2"):
            engine.run(request_for(engine, asking(A)))
        assert len(engine.run(TEXT).tokens) == 4
        (folder / "model.safetensors").touch()
        with pytest.raises(ModelError, match="have changed since it loaded"):
            engine.run(request_for(engine, asking(A)))


def with_tower(case, folder, monkeypatch):
    """Give any target of width 64 this case's tower, with each output twice."""
    last = ("merger.linear_fc2.", "embedding_projection.", "modality_projection.")
    folder = copy_of(case, folder)
    rewrite(
        folder / "model.safetensors",
        lambda all: {
            k: mx.concatenate([v] * (1 + any(n in k for n in last))) for k, v in all.items()
        },
    )
    stored = loading.find_checkpoint(settings(case, model=str(folder)))
    monkeypatch.setattr(loading, "why_no_vision", lambda _: None)
    monkeypatch.setattr(loading, "open_tower", lambda _, *a, **k: open_tower(stored, *a, **k))


DRAFTERS = {
    **{
        case: partial(golden_copy, case, dtype=mx.float32)
        for case in (*PUBLISHED, "gemma4_dense", "qwen3_5_hf")
    },
    "trained head": lambda folder: tiny_model(folder, head=True).settings(),
    "draft model": pair,
    "another vocabulary": foreign_pair,
}


@pytest.mark.parametrize("kind", DRAFTERS)
def test_every_kind_of_drafter_drafts_after_an_image_and_after_a_restart(
    kind, tmp_path, monkeypatch
):
    chosen = DRAFTERS[kind](tmp_path / "target").model_copy(update={"context_drafts": False})
    with_tower(
        next((f for f in ("qwen3_5", "gemma4") if f in kind), "idefics3"), tmp_path, monkeypatch
    )
    with engine_for(chosen, disk_cache_bytes=10**8) as engine:
        processor, picture = engine.lifecycle.image_processor, ImageFile.open("", A).decode()
        layout = processor.layout(*picture.size, 20)
        pixels, runs = partial(processor.preprocess, picture, layout), [range(3, 3 + layout.tokens)]
        image = PromptImage(b"A", runs, pixels, processor.is_splittable, layout.columns)
        prompt, sampling = (
            [4, 5, 6, *[9] * layout.tokens, *range(10, 80)],
            SamplingParams(1, seed=1),
        )
        request = Request("test", prompt, 8, sampling, 2, True, 0, images=[image])
        drafted, usage = run(engine, request)
        assert usage.drafted_by_depth[0] > 0
        assert_same(drafted, run(engine, replace(request, draft_block_size=0, client="b"))[0])
        assert drafted != run(engine, replace(request, images=[]))[0]
    with engine_for(chosen, disk_cache_bytes=10**8) as engine:
        found, again = run(engine, request)
    assert_same(found, drafted)
    assert again.prompt_tokens_details.cached_tokens > runs[0].stop
    assert again.accepted_by_depth == usage.accepted_by_depth


def as_mlx_vlm_converts(name, tensor):
    name = name.replace("model.text_model.", "language_model.").removeprefix("model.")
    name = name.replace("lm_head", "language_model.lm_head")
    if tensor.ndim == 4:
        return {name: tensor.transpose(0, 2, 3, 1)}
    if tensor.ndim != 2 or tensor.shape[1] % 32:
        return {name: tensor}
    parts = zip(("weight", "scales", "biases"), mx.quantize(tensor, 32, 8), strict=True)
    return {name.removesuffix("weight") + part: array for part, array in parts}


@pytest.mark.parametrize("case", ["idefics3", "gemma4_small"])
def test_a_quantized_conversion_sees_what_its_original_sees(case, tmp_path, kernels):
    folder = copy_of(case, tmp_path)

    def converted(stored):
        names = {k.replace("model.language_model.", "language_model.model."): k for k in stored}
        parts = (as_mlx_vlm_converts(new, stored[old]) for new, old in names.items())
        return {name: array for part in parts for name, array in part.items()}

    rewrite(folder / "model.safetensors", converted)
    edit_json(folder / "config.json", quantization={"group_size": 32, "bits": 8})
    rows = []
    for chosen in settings(case), settings(case, model=str(folder)):
        model = loading.load_model(chosen)
        body = ChatRequest.parse({"messages": asking(A)})
        (image,) = ChatProcessor(model).prepare(body, chosen, "test").request.images
        rows.append([*model.vision.encode(image.pixels())][-1])
    assert 0 < mx.linalg.norm(rows[0] - rows[1]) < 0.05 * mx.linalg.norm(rows[0])

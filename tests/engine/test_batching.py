"""Each request gets the text that it gets alone, whatever shares its passes."""

import random
import threading
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mtplxd import cpu
from mtplxd.engine.request import BlockingCollector, Request, SamplingParams
from mtplxd.errors import MtplxError
from tests.support.engines import Oracle, WatchedTarget, engine_for, together
from tests.support.model_types import tiny_config
from tests.support.models import golden_case, golden_copy, keep_last_layers, tiny_model
from tests.support.vocabularies import foreign_pair

# These have a draft model with another vocabulary.
OF_ANY_TYPE = ["smollm3", "gpt_oss", "olmo2"]
FAMILIES = [
    "dense",
    "qwen3_5_hf",
    "qwen3_5_moe",
    "qwen3_5_split_4bit",
    "qwen3_next",
    "gemma4_dense",
    "gemma4_centroid",
    "glm4_moe",
    "deepseek_v3",
    *OF_ANY_TYPE,
]
VOCABULARY = 320


class Cycling:
    """A grammar that forbids a different fifth of the tokens at each position."""

    binds = True

    def __init__(self):
        self.position = 0

    def masks(self, drafts):
        rows = np.arange(self.position, self.position + len(drafts) + 1)[:, None]
        masks = (np.arange(VOCABULARY) + rows) % 5 != 0
        allowed = [masks[row, draft] for row, draft in enumerate(drafts)]
        return masks[: [*allowed, False].index(False) + 1]

    def advance(self, token):
        self.position += 1


def random_requests(chance, opening, count, longest):
    """Prompts go on from one another, so that some are partly cached. One reply is long."""
    prompts, requests = [opening], []
    for number in range(count):
        known = chance.choice(prompts)
        prompt = known[: chance.choice([len(known), len(known), chance.randint(1, len(known))])]
        prompt += chance.choices(range(256), k=chance.choice([0, 0, 1, 5, 70]))
        prompts.append(prompt)
        sampling = SamplingParams(
            temperature=chance.choice([0, 0, 0.7, 1.5]),
            top_p=chance.choice([1, 0.9]),
            top_k=chance.choice([0, 20]),
            seed=number,
        )
        if chance.random() < 0.4:
            penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.3}
            sampling = replace(sampling, logit_bias={5: 3.0}, **penalties)
        requests.append(
            Request(
                str(number),
                prompt,
                max_tokens=chance.randint(1, 30) if number else longest,
                sampling=sampling,
                draft_block_size=chance.choice([None, None, 0, 1, 3]),
                ignore_eos=True,
                top_logprobs=2,
                grammar=chance.random() < 0.25 or None,
                priority=chance.randint(-1, 1),
            )
        )
    # A golden case's head drafts well after its own prompt, and a retry finds that cached.
    known = {
        "prompt": opening,
        "sampling": SamplingParams(),
        "grammar": None,
        "draft_block_size": 3,
    }
    return [replace(requests[0], **known), *requests[1:], replace(requests[1], id="again", **known)]


def fresh(request, **changes):
    return replace(request, grammar=request.grammar and Cycling(), **changes)


def run_alone(engine, request):
    sent = []
    engine.run(fresh(request, draft_block_size=0), lambda tokens, _: sent.extend(tokens))
    return sent


def run_crowded(engine, requests, chance):
    """Requests arrive, and some are cancelled, as other replies' tokens come."""
    sent = {request.id: [] for request in requests}
    collectors, tickets, arrivals, lock = {}, [], list(requests), threading.RLock()

    def arrive():
        request = arrivals.pop(0)

        def on_tokens(tokens, round):
            with lock:
                sent[request.id] += tokens
                while arrivals and chance.random() < 0.3:
                    arrive()
                if len(tickets) > 1 and chance.random() < 0.02:
                    chance.choice(tickets[1:]).cancel()

        collectors[request.id] = BlockingCollector(on_tokens)
        tickets.append(engine.submit(fresh(request), collectors[request.id]))

    outcomes = {}
    for request in requests:
        with lock:
            if request.id not in collectors:
                arrive()
        outcomes[request.id] = collectors[request.id].result().outcome
    return sent, outcomes


@pytest.mark.parametrize("native", [True, False], ids=["native", "mlx"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_gets_what_it_gets_alone_at_depth_0(family, native, tmp_path, monkeypatch):
    if native and not cpu.active():
        pytest.skip("needs the native CPU kernels")
    if not native:
        monkeypatch.setattr(cpu, "active", lambda: False)
    if family == "dense":
        settings = tiny_model(tmp_path, head=True).settings(quantize="8" if native else "none")
        opening = list(b"one two one two one two one")
    elif family in OF_ANY_TYPE:
        settings, opening = foreign_pair(tmp_path, **tiny_config(family)), list(range(40, 70))
    else:
        settings = golden_copy(family, tmp_path, dtype=None if native else mx.float32)
        opening = golden_case(family)["input_ids"]
    if family == "deepseek_v3":
        keep_last_layers(tmp_path / "target")
    count, longest = (12, 70) if native else (6, 20)
    # Gemma's long reply outgrows its window's first buffer.
    if family == "gemma4_dense":
        longest = 300
    chance, target = random.Random(family), WatchedTarget()
    requests = random_requests(chance, opening, count, longest)
    if family in OF_ANY_TYPE:  # Noise decides, so that a random draft model is often right.
        requests[0] = replace(requests[0], sampling=SamplingParams(9.0, seed=0))

    with engine_for(
        settings,
        target.install,
        {"remembered_tokens": 999},
        prefix_cache_bytes=0,
        context_drafts=False,
    ) as engine:
        expected = {request.id: run_alone(engine, request) for request in requests}
        engine.update(
            engine.settings.model_copy(update={"prefix_cache_bytes": None, "context_drafts": True})
        )
        sent, outcomes = run_crowded(engine, requests, chance)

    for name, tokens in sent.items():
        alone = expected[name]
        alone = alone[: len(tokens)] if outcomes[name].finish_reason == "cancelled" else alone
        assert [token.id for token in tokens] == [token.id for token in alone]
        if native:
            assert tokens == alone  # log probabilities and all
    usages = [outcome.usage for outcome in outcomes.values()]
    assert max(target.sequences) >= 3
    assert any(usage.rejected_draft_tokens for usage in usages)
    assert any(usage.accepted_draft_tokens or usage.context_drafts.accepted for usage in usages)
    assert any(usage.prompt_tokens_details.cached_tokens for usage in usages)


def request(name, tokens=24, depth=3, **fields):
    prompt = list(f"{name}: one two three".encode())
    return Request(
        name, prompt, tokens, SamplingParams(1.0, seed=1), depth, ignore_eos=True, **fields
    )


@pytest.mark.parametrize("kind", ["dense", "hybrid", "window"])
def test_a_batch_gets_the_drafts_that_each_gets_alone(checkpoints, kind):
    """A wrong row in a drafter's pass shows nowhere else."""
    penalised = SamplingParams(0.7, frequency_penalty=2.0, seed=2)
    requests = [request(name, depth=len(name)) for name in ("abc", "d", "ef")]
    requests[0] = replace(requests[0], sampling=penalised)
    with engine_for(checkpoints[kind], prefix_cache_bytes=0, context_drafts=False) as engine:
        alone = [engine.run(each) for each in requests]
        batched = [collector.result() for collector in together(engine, requests)]
    for one, other in zip(alone, batched, strict=True):
        assert [round.drafts for round in one.rounds] == [round.drafts for round in other.rounds]


def test_each_request_rolls_back_by_its_own_rejections(checkpoints):
    oracle, requests = Oracle(), [request(name, tokens=40) for name in "abcd"]
    with engine_for(checkpoints["hybrid"], oracle.install, context_drafts=False) as engine:
        expected = [engine.run(replace(each, draft_block_size=0)).tokens for each in requests]
        # The oracle knows only half of the texts.
        oracle.texts = [
            [*each.prompt, *text] for each, text in zip(requests, expected[:2], strict=False)
        ]
        replies = [collector.result() for collector in together(engine, requests)]
    assert [reply.tokens for reply in replies] == expected
    assert [len(reply.rounds) <= 11 for reply in replies] == [True, True, False, False]


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_request_that_breaks_a_shared_pass_fails_alone(checkpoints, kind):
    target, requests = WatchedTarget(), [request("a"), request("b", depth=0), request("c", depth=2)]

    def fail_at_depth_two(tokens, spans):
        if any(
            span.rows == 3 and span.cache.offset > 25 for span in spans if span.cache.offset < 33
        ):
            raise MemoryError("out of luck")

    with engine_for(checkpoints[kind], target.install, context_drafts=False) as engine:
        expected = [engine.run(each).tokens for each in requests]
        target.before_pass = fail_at_depth_two
        *good, bad = together(engine, requests)
        with pytest.raises(MtplxError, match="out of luck"):
            bad.result()
        assert [each.result().tokens for each in good] == expected[:2]
        assert engine.status == "ready"


def test_running_out_of_memory_on_a_gpu_fails_one_request_clearly(checkpoints, monkeypatch):
    messages = [
        "[METAL] Command buffer execution failed: Insufficient Memory "
        "(00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory).",
        "[metal::malloc] Attempting to allocate 89828524800 bytes which is greater than the "
        "maximum allowed buffer size of 10726686720 bytes.",
        "[metal::malloc] Resource limit (499000) exceeded.",
        "[malloc] Unable to allocate 4096 bytes.",
        "cudaMallocAsync(&data, size, stream) failed: out of memory",
    ]
    faults, evaluate = [], mx.eval

    def failing(*arrays):  # A command buffer's failure is raised at the next wait.
        evaluate(*arrays)
        if faults and target.read[-1] == 3:
            raise RuntimeError(faults.pop())

    monkeypatch.setattr(mx, "eval", failing)
    target = WatchedTarget()
    with engine_for(checkpoints["dense"], target.install, context_drafts=False) as engine:
        expected = engine.run(request("a", depth=2)).tokens
        for message in messages:
            faults.append(message)
            with pytest.raises(MtplxError, match=r"^the device ran out of memory .* smaller model"):
                engine.run(request("a", depth=2))
            after = engine.run(request("a", depth=2))
            assert after.tokens == expected
            assert after.outcome.usage.prompt_tokens_details.cached_tokens == 0  # It was freed.


def test_a_request_whose_grammar_breaks_fails_alone_and_costs_the_others_nothing(checkpoints):
    class Breaking(Cycling):
        def masks(self, drafts):
            return super().masks(drafts) if self.position < 5 else 1 / 0

    target = WatchedTarget()
    with engine_for(checkpoints["dense"], target.install) as engine:
        expected = engine.run(request("a")).tokens
        target.read.clear()
        good, bad = together(engine, [request("a"), request("b", grammar=Breaking())])
        with pytest.raises(MtplxError, match="division"):
            bad.result()
        assert good.result().tokens == expected
    assert max(target.read[3:]) <= 8  # Nothing was read again.


@pytest.mark.parametrize(("failures", "shared"), [(1, range(170, 200)), (10**6, range(2, 5))])
def test_requests_share_passes_again_after_one_has_failed(checkpoints, failures, shared):
    def fail(tokens, spans):
        if len(spans) > 1 and target.sequences.count(2) <= failures:
            raise MemoryError

    target, options = WatchedTarget(), {"draft_block_size": 0, "ignore_eos": True}
    requests = [Request(str(token), [token] * 3, 200, **options) for token in (7, 8)]
    with engine_for(checkpoints["dense"], target.install) as engine:
        expected, target.before_pass = [engine.run(each).tokens for each in requests], fail
        assert [each.result().tokens for each in together(engine, requests)] == expected
    assert target.sequences.count(2) in shared

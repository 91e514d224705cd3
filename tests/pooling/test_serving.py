"""/v1/embeddings and /v1/rerank as clients use them, beside a model that chats."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from mtplxd.cli import main
from mtplxd.engine.pool.memory_budget import MemoryBudget
from mtplxd.errors import ModelError
from mtplxd.generation import generate
from mtplxd.loader.pooling import load_any
from mtplxd.pooling.poolers import EncoderPooler
from mtplxd.schema.routes import CHAT, COMPLETIONS, EMBEDDINGS, RERANK
from mtplxd.settings import Settings
from tests.pooling.cases import CONTEXT, TEXTS
from tests.pooling.test_reference import embed
from tests.support.daemon import HELLO, Gate, running_daemon, wait_until
from tests.support.hub import local_hub
from tests.support.models import edit_json

MANUAL = (Path(__file__).parents[2] / "docs/embeddings.md").read_text()


def refusal(daemon, path, **body):
    reply = daemon.fetch("POST", path, body)
    assert reply.status == 400
    return reply.json["error"]


@pytest.fixture
def gate(monkeypatch):
    """Lets only so many pieces of an encoder's passes run, and notes each one's inputs."""
    gate, run = Gate(allowed=float("inf")), EncoderPooler.run

    def gated(self, inputs):
        for piece in run(self, inputs):
            gate(inputs)
            yield piece

    monkeypatch.setattr(EncoderPooler, "run", gated)
    yield gate
    gate.open()


def test_every_form_of_input_and_output_gives_the_same_vector(daemon, folders):
    vector = embed(daemon, "bert", "ab")[0]
    for given in ("AB", ["ab"], [0, 14, 15, 2], [[0, 14, 15, 2]]):
        reply = daemon.fetch("POST", EMBEDDINGS, {"model": "bert", "input": given}).json
        assert reply == {
            "object": "list",
            "model": str(folders["bert"]),
            "usage": {"prompt_tokens": 4, "total_tokens": 4},
            "data": [{"object": "embedding", "index": 0, "embedding": vector.tolist()}],
        }
    tokenized = {"model": "bert", "content": "ab", "add_special": True}
    assert daemon.fetch("POST", "/tokenize", tokenized).json["tokens"] == [0, 14, 15, 2]
    short = embed(daemon, "bert", "ab", dimensions=8)[0]
    assert short == pytest.approx(vector[:8] / np.linalg.norm(vector[:8]), abs=1e-6)


def test_a_text_that_is_too_long_is_refused_with_its_length_or_cut(daemon):
    fits = "a" * (CONTEXT - 2)
    error = refusal(daemon, EMBEDDINGS, model="bert", input=[fits, fits + "b"])
    assert (error["param"], error["code"]) == ("input[1]", "context_length_exceeded")
    assert f"has {CONTEXT + 1} tokens" in error["message"]
    huge = refusal(daemon, EMBEDDINGS, model="bert", input="a " * 10**6)
    assert "about 1000002 tokens" in huge["message"]
    error = refusal(daemon, RERANK, model="bert_ranker", query="abc", documents=["a", fits])
    assert (error["param"], f"{CONTEXT + 4} tokens" in error["message"]) == ("documents[1]", True)
    for cut, text, fields in [
        (fits, fits + "b " * 10**5, {"truncate": True}),
        (fits, fits + "b", {"truncate_prompt_tokens": -1}),
        ("abc", "abcdef", {"truncate_prompt_tokens": 5}),
        ("ab", "a" + " " * 10**5 + "b", {}),
    ]:
        assert (embed(daemon, "bert", text, **fields) == embed(daemon, "bert", cut)).all()


def test_a_ranking_has_the_best_few_with_their_documents(daemon):
    body = {"model": "roberta_ranker", "query": "cat", "documents": TEXTS[:4]}
    every = daemon.fetch("POST", RERANK, body).json["results"]
    body |= {"documents": [{"text": t} for t in TEXTS[:4]], "top_n": 2, "return_documents": True}
    best = daemon.fetch("POST", RERANK, body).json["results"]
    assert best == [each | {"document": {"text": TEXTS[each["index"]]}} for each in every[:2]]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        *(
            (EMBEDDINGS, {"input": bad}, "input")
            for bad in (None, [], [[]], 3, [1.5], [True], [""] * 2049)
        ),
        *(
            (EMBEDDINGS, {"input": ids}, "input[0]")
            for ids in ([14, 15], [0, 128, 2], [0, -1, 2], [0])
        ),
        (EMBEDDINGS, {"input": "a", "dimensions": 65}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (RERANK, {"documents": ["a"]}, "query"),
        (RERANK, {"query": "a", "documents": []}, "documents"),
        (RERANK, {"query": "a", "documents": [{"title": "a", "text": "b"}]}, "documents[0]"),
    ],
)
def test_a_wrong_field_is_named(daemon, path, body, param):
    model = "bert" if path == EMBEDDINGS else "bert_ranker"
    assert refusal(daemon, path, model=model, **body)["param"] == param


def test_odd_texts_are_embedded(daemon):
    reply = daemon.fetch("POST", EMBEDDINGS, {"model": "qwen3", "input": ["", "\ud800", "\0é猫"]})
    assert np.linalg.norm(
        [each["embedding"] for each in reply.json["data"]], axis=1
    ) == pytest.approx(1, abs=1e-5)


def test_each_kind_of_model_serves_only_its_own_routes(folders):
    names = [str(folders[case]) for case in ("chat", "qwen3", "bert_ranker")]
    with running_daemon(model=names[0], models=names) as daemon:

        def cards():
            return [
                (c["capabilities"], c["context_length"]) for c in daemon.client.models()["data"]
            ]

        assert cards()[1:] == [(["embedding"], CONTEXT), (["rerank"], CONTEXT)]
        for model in ("text-embedding-3-small", "bert_ranker"):
            assert names[1] in refusal(daemon, EMBEDDINGS, model=model, input="a")["message"]
        assert names[2] in refusal(daemon, RERANK, query="a", documents=["a"])["message"]
        assert [model.loads for model in daemon.client.stats().models] == [1, 0, 0]
        assert EMBEDDINGS in refusal(daemon, COMPLETIONS, model="qwen3", prompt="a")["message"]
        assert RERANK in refusal(daemon, CHAT, model="bert_ranker", messages=HELLO)["message"]
        assert cards()[1:] == [(["embedding"], CONTEXT), (["rerank"], CONTEXT)]
    with pytest.raises(ModelError, match="writes no text"):
        generate("Hi", model=names[1])


def test_a_query_and_a_chat_do_not_wait_for_a_batch(folders, gate):
    with running_daemon(model=str(folders["chat"]), models=str(folders["bert"])) as daemon:
        alone, batch = embed(daemon, "bert", "query"), {"model": "bert", "input": [TEXTS[3]] * 2048}
        gate.allowed = len(gate.passes)
        waiting = daemon.send("POST", EMBEDDINGS, batch)
        gate.wait_until_held()
        assert len(gate.passes[-1]) > 1  # Inputs share passes.
        with ThreadPoolExecutor() as pool:
            query = pool.submit(embed, daemon, "bert", "query")
            chat = pool.submit(daemon.client.chat_completion, HELLO, max_tokens=1)
            wait_until(
                lambda: (
                    [m.queued_requests + m.active_requests for m in daemon.client.stats().models]
                    == [1, 2]
                )
            )
            gate.allowed += 100
            assert (query.result() == alone).all()
            assert chat.result()["usage"]["prompt_tokens"]
        (running,) = daemon.client.stats("bert").running_requests
        assert running.prefilled_tokens < running.prompt_tokens / 2
        waiting.close()
        wait_until(lambda: not daemon.daemon.collectors)
        gate.open()
        wait_until(
            lambda: daemon.client.stats("bert").totals.requests == {"stop": 2, "cancelled": 1}
        )


def test_a_failed_pass_fails_only_its_requests(daemon, monkeypatch):
    before = embed(daemon, "bert", "a")
    for broken in (lambda *_: 1 / 0, lambda *_: iter([np.full((1, 64), np.nan)])):
        with monkeypatch.context() as patch:
            patch.setattr(EncoderPooler, "run", broken)
            assert daemon.fetch("POST", EMBEDDINGS, {"model": "bert", "input": "a"}).status == 500
        assert (embed(daemon, "bert", "a") == before).all()


def test_a_shutdown_tells_a_request_that_is_under_way(folders, gate):
    with ThreadPoolExecutor() as pool, running_daemon(model=str(folders["bert"])) as daemon:
        gate.allowed = len(gate.passes)
        waiting = daemon.send("POST", EMBEDDINGS, {"input": "a"})
        gate.wait_until_held()
        reply = pool.submit(waiting.getresponse)
        reply.add_done_callback(lambda _: gate.open())
    assert reply.result().status == 503


def test_an_embedder_shares_the_memory_budget(folders):
    budget, names = MemoryBudget(), [str(folders[case]) for case in ("chat", "bert")]
    with running_daemon(model=names[0], models=names, engine_options={"budget": budget}) as daemon:
        budget.total, vectors = daemon.daemon.engine.info.weight_bytes, []
        for _ in range(2):
            vectors.append(embed(daemon, "bert", "a").tolist())
            assert [m.status for m in daemon.client.stats().models] == ["unloaded", "ready"]
            daemon.client.chat_completion(HELLO, max_tokens=1)
        embedder = daemon.client.stats().models[1]
    assert (embedder.status, embedder.loads, vectors[0]) == ("unloaded", 2, vectors[1])
    assert embedder.totals.prompt_tokens == 6


def test_the_commands_cover_embedders(folders, tmp_path, capsys):
    with local_hub(tmp_path) as hub:
        hub.repositories |= {"org/embed": folders["bert"], "org/rank": folders["bert_ranker"]}
        assert main(["inspect", "org/rank"]) == 0
        hf_hub_download("org/embed", "config.json")  # as transformers would
        for name in hub.repositories:
            assert main(["models", "pull", name]) == 0
        with running_daemon(model="org/embed", models="auto") as daemon:
            assert (embed(daemon, "text-embedding-3-small", "a").shape) == (1, 64)
            assert [card["id"] for card in daemon.client.models()["data"]] == [*hub.repositories]
            for command in (["status"], ["models"], ["inspect", "org/embed"]):
                assert main(command) == 0
    said = capsys.readouterr().out
    assert all(text in said for text in ("bert (rerank)", "bert (embedding)", "loaded, default"))


@pytest.mark.parametrize(
    ("case", "file", "change", "reason"),
    [
        ("bert", "modules.json", None, "no modules.json"),
        ("bert", "modules.json", "[{}]", "damaged"),
        ("bert", "modules.json", json.dumps([{"type": "a.Dense", "path": ""}]), "type Dense"),
        ("bert", "1_Pooling/config.json", None, "lacks 1_Pooling"),
        ("bert", "1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "mean and max"),
        ("bert", "1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("odd_heads", "1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("bert", "config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("bert", "config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("bert", "config.json", {"num_hidden_layers": 3}, "lacks the tensor"),
        ("bert", "config.json", {"num_attention_heads": 7}, "heads"),
        ("bert", "config.json", {"model_type": "mpnet"}, "mpnet"),
        ("bert_ranker", "config.json", {"id2label": {"0": "a", "1": "b"}}, "2 labels"),
        ("qwen3", "config.json", {"is_causal": False}, "is_causal"),
    ],
)
def test_a_model_that_would_give_other_vectors_is_refused(
    folders, tmp_path, case, file, change, reason
):
    path = shutil.copytree(folders[case], tmp_path / case) / file
    if isinstance(change, dict):
        edit_json(path, **change)
    else:
        path.write_text(change) if change else path.unlink()
    with pytest.raises(ModelError, match=reason):
        load_any(Settings(model=str(tmp_path / case)))


def test_the_manuals_script_runs(folders, monkeypatch):
    code = re.search(r"(?s)```python\n(.*?)```", MANUAL)[1].replace(
        "extra_body", "max_tokens=9, extra_body"
    )
    names = {
        str(folders[case]): theirs
        for case, theirs in zip(
            ("bert", "bert_ranker", "chat"), re.findall(r"models pull (.*)", MANUAL), strict=True
        )
    }
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with running_daemon(model=str(folders["chat"]), models=list(names), port=0) as daemon:
        for ours, theirs in (names | {daemon.url: "http://127.0.0.1:8000"}).items():
            code = code.replace(theirs, ours)
        exec(code, scope := {})
        assert [sum(m.totals.requests.values()) for m in daemon.client.stats().models] == [1, 1, 1]
    assert set(scope["notes"].splitlines()) < set(scope["nearest"]) < set(scope["passages"])


def test_short_texts_do_not_crowd_a_pass(daemon, gate):
    embed(daemon, "bert", ["a"] * 40)
    assert {len(inputs) for inputs in gate.passes} - {1} == {16, 8}

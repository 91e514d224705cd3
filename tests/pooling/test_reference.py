"""Vectors and scores against those of sentence-transformers on PyTorch."""

import numpy as np
import pytest

from mtplxd import cpu
from mtplxd.models.backend import CPU_STOCK
from tests.pooling.cases import EMBEDDERS, QUERIES, RERANKERS, TEXTS
from tests.pooling.conftest import EXPECTED
from tests.support.daemon import running_daemon


def embed(daemon, case, texts, **fields):
    reply = daemon.openai().embeddings.create(model=case, input=texts, extra_body=fields)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data])


def scores(daemon, case, query, documents):
    body = {"model": case, "query": query, "documents": documents, "truncate": True}
    results = daemon.fetch("POST", "/v1/rerank", body).json["results"]
    found = [each["relevance_score"] for each in results]
    assert found == sorted(found, reverse=True)
    return np.array(found)[np.argsort([each["index"] for each in results])]


@pytest.mark.parametrize("case", EMBEDDERS)
def test_vectors_match_with_default_settings(daemon, case):
    found, expected = embed(daemon, case, TEXTS, truncate=True), np.array(EXPECTED[case]["rows"])
    lengths = [np.linalg.norm(each, axis=1) for each in (found, expected)]
    assert ((found * expected).sum(axis=1) / lengths[0] / lengths[1]).min() > 0.999
    assert lengths[0] == pytest.approx(lengths[1], rel=0.01)


@pytest.mark.parametrize("case", RERANKERS)
def test_the_order_matches_with_default_settings(daemon, case):
    for query, expected in zip(QUERIES, EXPECTED[case]["rows"], strict=True):
        assert (scores(daemon, case, query, TEXTS).argsort() == np.argsort(expected)).all()


@pytest.mark.parametrize("stock", [False, True])
def test_unquantized_results_are_the_same_up_to_rounding(folders, monkeypatch, stock):
    if stock:  # MLX's own operations, as on a GPU
        monkeypatch.setattr("mtplxd.models.backend.CPU_NATIVE", CPU_STOCK)
        monkeypatch.setattr("mtplxd.cpu.layers.active", lambda: False)
    names = [str(folder) for folder in folders.values()]
    with running_daemon(model=names[0], models=names, quantize="none") as daemon:
        for case, expected in EXPECTED.items():
            if case in EMBEDDERS:
                found = embed(daemon, case, TEXTS, truncate=True)
            else:
                found = np.array([scores(daemon, case, query, TEXTS) for query in QUERIES])
            rows = np.array(expected["rows"])
            tolerance = 1e-3 if case in EMBEDDERS else 1e-5
            assert np.abs(found - rows).max() < tolerance * max(np.abs(rows).max(), 1), case


@pytest.mark.parametrize("case", [*EMBEDDERS, *RERANKERS])
def test_a_result_does_not_depend_on_its_batch(daemon, case):
    def results(texts):
        if case in EMBEDDERS:
            return embed(daemon, case, texts, truncate=True)
        return scores(daemon, case, QUERIES[0], texts)

    alone = np.concatenate([results([text]) for text in TEXTS])
    order = np.random.default_rng(0).integers(len(TEXTS), size=40)
    together = results([TEXTS[i] for i in order])
    assert together == pytest.approx(alone[order], rel=0, abs=0 if cpu.active() else 1e-4)

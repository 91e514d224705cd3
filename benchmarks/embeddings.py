"""Does the daemon embed and rerank as PyTorch does, and as fast?

    python benchmarks/embeddings.py --prompts question.jsonl --torch PYTHON [--model M]

PYTHON has PyTorch and transformers. The passages are cut from Spec-Bench's articles, with 30 to
150 words each. PyTorch sorts them by length and takes 32 at once, as sentence-transformers does.
The daemon gets them in one request over its socket. Both times include tokenizing, and the runs
alternate. It prints
a line of JSON for embedding, for reranking, and for a chat beside a batch.
"""

import argparse
import base64
import json
import random
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx2
import numpy as np
import servers

from mtplxd.checkpoints import hub
from mtplxd.cpu.library import threads

# Answers each line of standard input with one. The models here have mean pooling.
TORCH = """
import json, sys, time, torch, transformers as t
embedder, reranker, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
torch.set_grad_enabled(False)
words, pairs = map(t.AutoTokenizer.from_pretrained, (embedder, reranker))
model = t.AutoModel.from_pretrained(embedder)
scorer = t.AutoModelForSequenceClassification.from_pretrained(reranker)
options = {"padding": True, "truncation": True, "return_tensors": "pt"}
for query, texts, limit in map(json.loads, sys.stdin):
    started, found = time.perf_counter(), {}
    order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
    for first in range(0, len(texts), 32):
        own = [texts[i] for i in order[first : first + 32]]
        if query:
            rows = scorer(**pairs([query] * len(own), own, **options)).logits[:, 0]
        else:
            batch = words(own, max_length=limit, **options)
            rows = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
            rows = torch.nn.functional.normalize(rows)
        found.update(zip(order[first : first + 32], rows))
    seconds = time.perf_counter() - started
    print(json.dumps([seconds, [found[i].tolist() for i in sorted(found)]]), flush=True)
"""


def passages(path, count):
    turns = [json.loads(line)["turns"][0].split() for line in path.read_text("utf-8").splitlines()]
    articles, rng = [words for words in turns if len(words) > 300], random.Random(0)
    cuts = [(rng.choice(articles), rng.randrange(150), rng.randint(30, 150)) for _ in range(count)]
    return [" ".join(words[start : start + size]) for words, start, size in cuts]


def longest_gap_ms(client, until):
    """Between the chunks of a chat's reply, which are 50 ms apart at best."""
    times, messages = [], [{"role": "user", "content": "Tell a long story."}]
    for _ in client.stream_chat_completion(messages, max_tokens=200, ignore_eos=True):
        times.append(time.perf_counter())
        if until() and len(times) > 3:
            break
    return round(1e3 * max(later - earlier for earlier, later in pairwise(times[1:])))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--torch", required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    texts = passages(args.prompts, args.passages)
    folders = [str(hub.locate(name)) for name in (args.model, args.reranker)]
    hub.locate(hub.CPU_MODEL)
    command = [args.torch, "-c", TORCH, *folders, str(threads())]
    with (
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as torch,
        servers.mtplxd("--model", args.model) as daemon,
    ):
        transport = httpx2.HTTPTransport(uds=daemon.client.address)
        http = httpx2.Client(transport=transport, base_url="http://localhost", timeout=None)
        limit = daemon.client.stats().model.context_length

        def theirs(query, texts):
            print(json.dumps([query, texts, limit]), file=torch.stdin, flush=True)
            seconds, rows = json.loads(torch.stdout.readline())
            return seconds, np.array(rows)

        def embed(texts):
            started = time.perf_counter()
            body = {"model": args.model, "input": texts, "encoding_format": "base64"}
            reply = http.post("/v1/embeddings", json=body | {"truncate": True}).raise_for_status()
            rows = [base64.b64decode(each["embedding"]) for each in reply.json()["data"]]
            report["tokens"] = max(report.get("tokens", 0), reply.json()["usage"]["prompt_tokens"])
            return time.perf_counter() - started, np.array([np.frombuffer(r, "<f4") for r in rows])

        report = {}
        theirs(None, texts[:32]), embed(texts[:32])
        runs = [(embed(texts), theirs(None, texts)) for _ in range(args.runs)]
        (_, vectors), (_, expected) = runs[0]
        peak = Path(f"/proc/{daemon.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        report |= {
            "seconds": [round(ours[0], 2) for ours, _ in runs],
            "torch_seconds": [round(torchs[0], 2) for _, torchs in runs],
            "times_as_fast": round(statistics.median(b[0] / a[0] for a, b in runs), 2),
            "peak_mb": int(peak) * 1024 // 10**6,
            "least_cosine": round(float((vectors * expected).sum(axis=1).min()), 5),
            "same_bits_alone": all((embed([texts[i]])[1] == vectors[i]).all() for i in range(20)),
        }

        print(json.dumps(report), flush=True)

        same_top, same_order, errors = 0, 0, []
        for first in range(0, 100, 10):
            query, documents = " ".join(texts[first].split()[5:15]), texts[first : first + 10]
            body = {"model": args.reranker, "query": query, "documents": documents}
            results = http.post("/v1/rerank", json=body).raise_for_status().json()["results"]
            order, scores = [each["index"] for each in results], theirs(query, documents)[1]
            same_top += order[0] == scores.argmax()
            same_order += order == np.argsort(-scores, kind="stable").tolist()
            errors += [abs(each["relevance_score"] - scores[each["index"]]) for each in results]
        ranks = {"rankings": 10, "same_top": int(same_top), "same_order": same_order}
        print(json.dumps(ranks | {"largest_error": round(float(max(errors)), 4)}), flush=True)

        daemon.client.use(hub.CPU_MODEL)
        embed(texts[:1])
        gaps = {"chat_gap_ms": longest_gap_ms(daemon.client, lambda: False)}
        with ThreadPoolExecutor() as pool:
            batch = pool.submit(embed, texts)
            gaps["chat_gap_during_batch_ms"] = longest_gap_ms(daemon.client, batch.done)
    print(json.dumps(gaps))


if __name__ == "__main__":
    main()

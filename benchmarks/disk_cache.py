"""What the prefix cache on disk saves after a restart, what it writes, and what it costs decoding.

    python benchmarks/disk_cache.py --prompts question.jsonl [--model ID] [--tokens 4000]

A daemon prefills a conversation made of Spec-Bench's articles, and is stopped. A second one gets
the next turn, with the files dropped from the page cache where the system allows. All is greedy.

"Cold" is the first daemon's time for the conversation without its last turn, so it is a little too
short, and the text to match is that daemon's own for the last turn, whose files are then deleted.
With `--cold-twice`, both come from a daemon with an empty cache.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import servers
import spec_bench
from transformers import AutoTokenizer

from mtplxd.checkpoints import hub
from mtplxd.models.backend import default_model
from mtplxd.tuning.timing import interleaved, paired_ratio

ON = ("--disk-cache-bytes", "20GB")
REPLY_TOKENS, TURNS, PAIRS = 24, 5, 5


def ask(server, messages, max_tokens=REPLY_TOKENS, **fields):
    return server.client.chat_completion(messages, max_tokens=max_tokens, temperature=0, **fields)


def said(reply):
    return {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}


def user(text):
    return {"role": "user", "content": text}


def first_token(reply):
    return reply["timings"]["time_to_first_token_seconds"]


def files(home):
    """Their sizes, by name and inode, so that one that is written again counts again."""
    stats = {path: path.stat() for path in home.glob("prefixes/*.piece")}
    return {(path, stat.st_ino): stat.st_size for path, stat in stats.items()}


def once_written(home):
    time.sleep(1.5)
    found = None
    while found != (found := files(home)):
        time.sleep(0.3)
    return found


def drop_from_page_cache(home):
    for path, _ in files(home) if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def conversation(tokenizer, articles, tokens):
    """Each article is answered with its own first sentence."""
    messages = []
    for article in articles:
        ids = tokenizer.encode(article, add_special_tokens=False)
        text = tokenizer.apply_chat_template([*messages, user("")], tokenize=False)
        left = tokens - len(tokenizer.encode(text, add_special_tokens=False))
        messages.append(user(tokenizer.decode(ids[:left])))
        if len(ids) + 100 >= left:
            return messages
        messages.append({"role": "assistant", "content": article.split(". ")[0][-200:]})
    sys.exit("The articles are too short.")


def short_turns(server, home, messages, questions, held):
    before, written = once_written(home), {}
    for question in questions:
        reply = ask(server, messages := [*messages, user(question)])
        messages.append(said(reply))
        written |= {key: size for key, size in once_written(home).items() if key not in before}
    return reply["usage"]["total_tokens"] - held, sum(written.values())


def decoding(on_and_off, questions):
    """Each reply with the cache starts as the one before it is being written to disk."""

    def speed(server, question):
        ask(server, [user(question[::-1])], 1)
        time.sleep(1.1)
        reply = ask(server, [user(question)], ignore_eos=True, draft_block_size=0)
        return reply["timings"]["decode_tokens_per_second"]

    return paired_ratio(*interleaved(speed, on_and_off, questions).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--model", default=default_model())
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--cold-twice", action="store_true")
    args = parser.parse_args()
    tasks, model = spec_bench.sample(args.prompts, 40), ("--model", args.model)
    tokenizer = AutoTokenizer.from_pretrained(hub.locate(args.model))
    messages = conversation(tokenizer, tasks["summarization"], args.tokens)
    question, *questions = tasks["qa"]

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        home = Path(folder)
        with servers.mtplxd(*model, *ON, home=home) as server:
            cold = ask(server, messages)
            messages = [*messages, said(cold), user(question)]
            stored = once_written(home)
            expected = ask(server, messages)
        for path, _ in files(home).keys() - stored.keys():
            path.unlink()
        # The first daemon wrote whole pieces, whose headers are a thousandth of them.
        token_bytes = sum(stored.values()) / (cold["usage"]["total_tokens"] - 1)
        drop_from_page_cache(home)
        with servers.mtplxd(*model, *ON, home=home) as server, servers.mtplxd(*model) as without:
            restored = ask(server, messages)
            if args.cold_twice:
                cold = expected = ask(without, messages)
            held, history = restored["usage"]["total_tokens"], [*messages, said(restored)]
            tokens, written = short_turns(server, home, history, questions[:TURNS], held)
            ratio = decoding([server, without], questions[TURNS : TURNS + PAIRS])

    report = {
        "model": args.model,
        "prompt tokens": restored["usage"]["prompt_tokens"],
        "restored tokens": restored["usage"]["prompt_tokens_details"]["cached_tokens"],
        "stored MB": round(sum(stored.values()) / 1e6, 1),
        "first token, cold (s)": round(first_token(cold), 2),
        "first token, after a restart (s)": round(first_token(restored), 2),
        "times sooner": round(first_token(cold) / first_token(restored), 1),
        "same text": said(restored) == said(expected),
        f"tokens of {TURNS} more turns": tokens,
        "bytes written / their cache": round(written / (tokens * token_bytes), 3),
        "decoding speed, on / off": round(ratio, 3),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()

"""Spec-Bench, by Heming Xia and others: data/spec_bench/question.jsonl in their repository."""

import json
import random
from collections import defaultdict
from pathlib import Path

from transformers import AutoTokenizer

TASKS = ("conversation", "translation", "summarization", "qa", "math_reasoning", "rag")


def sample(path: Path, count: int, skip: int = 0) -> dict[str, list[str]]:
    """The first turns of `count` prompts for each task, always the same ones."""
    tasks = defaultdict(list)
    for line in path.read_text(encoding="utf-8").splitlines():
        question = json.loads(line)
        task = question["category"] if question["category"] in TASKS else "conversation"
        tasks[task].append(question["turns"][0])
    return {
        task: random.Random(task).sample(tasks[task], 80)[skip : skip + count] for task in TASKS
    }


def encoder(folder: Path):
    """From a user's message to the token ids of a chat's prompt."""
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def encode(text: str) -> list[int]:
        messages = [{"role": "user", "content": text}]
        chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return tokenizer.encode(chat, add_special_tokens=False)

    return encode


def loops(text: str) -> bool:
    """Whether a reply's last eight words occur in it three times or more."""
    words = text.split()
    ending = words[-9:-1]  # The very last may be cut off.
    return len(ending) == 8 and sum(words[i : i + 8] == ending for i in range(len(words))) >= 3

"""Spec-Bench, by Heming Xia and others: data/spec_bench/question.jsonl in their repository."""

import json
import random
from collections import defaultdict
from itertools import cycle
from pathlib import Path

from transformers import AutoTokenizer

TASKS = ("conversation", "translation", "summarization", "qa", "math_reasoning", "rag")
OTHER_SCRIPT = "other_script"  # the questions of "qa", to be answered in Russian or Chinese


def sample(path: Path, count: int, skip: int = 0) -> dict[str, list[str]]:
    """The first turns of `count` prompts for each task, always the same ones."""
    tasks = defaultdict(list)
    for line in path.read_text(encoding="utf-8").splitlines():
        question = json.loads(line)
        task = question["category"] if question["category"] in TASKS else "conversation"
        tasks[task].append(question["turns"][0])
    found = {t: random.Random(t).sample(tasks[t], 80)[skip : skip + count] for t in TASKS}
    languages = cycle(("Russian", "Chinese"))
    return found | {OTHER_SCRIPT: [f"{each} Answer in {next(languages)}." for each in found["qa"]]}


def short(path: Path) -> list[str]:
    """The prompts of the four tasks that have short ones, a task at a time."""
    tasks = sample(path, 80)
    names = "conversation", "translation", "qa", "math_reasoning"
    return [each for row in zip(*(tasks[name] for name in names), strict=True) for each in row]


def encoder(folder: Path, thinking: bool = False):
    """From a user's message to the token ids of a chat's prompt."""
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def encode(text: str) -> list[int]:
        messages = [{"role": "user", "content": text}]
        chat = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, enable_thinking=thinking
        )
        return tokenizer.encode(chat, add_special_tokens=False)

    return encode


def loops(text: str) -> bool:
    """Whether a reply's last eight words occur in it three times or more."""
    words = text.split()
    ending = words[-9:-1]  # The very last may be cut off.
    return len(ending) == 8 and sum(words[i : i + 8] == ending for i in range(len(words))) >= 3

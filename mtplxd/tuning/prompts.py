"""What measurements ask of the model: built-in prompts, or the user's own from a file."""

import json
import re
from pathlib import Path
from typing import Any

from mtplxd.errors import RequestError, UsageError
from mtplxd.paths import read_user_text
from mtplxd.schema.requests import ChatRequest

MOST_PROMPTS, MOST_BYTES = 100, 4 * 2**20

Prompt = str | list[Any]  # the text of a user's message, or the messages of a conversation

CODE = (
    "Write a Python class for a parking garage with methods to park a car, remove a car, "
    "count the free spaces and compute the fee. Add docstrings and a usage example.",
    "Write a Python script that reads a web server log, counts the requests for each status "
    "code and prints a table. Handle missing files and explain each function.",
    "Write a JavaScript function that validates a sign-up form (email, password length, age) "
    "and shows error messages. Explain how it works.",
    "Write a Python function that finds the shortest path through a maze with breadth-first "
    "search. Include comments and a small example.",
    "Write a C program that reads temperatures into an array and prints the minimum, maximum "
    "and average. Comment each step.",
    "Write a Python script that renames the photos in a folder by their modification date. "
    "Use argparse and handle errors.",
)
PROSE = (
    "Write a long story about a ferry pilot who finds a stowaway on a foggy night.",
    "Explain in detail how glaciers form, how they move and how they shape a landscape.",
    "Write an essay on what a town gains and loses when its railway station closes.",
    "Give detailed advice to someone who is about to keep bees for the first time.",
    "Write a detailed travel guide to a small fishing village, covering its food, walks and "
    "festivals.",
    "Describe in detail how paper is made, from the forest to the finished sheet.",
)
KINDS = {"code": CODE, "prose": PROSE}


def read_prompts(path: Path) -> list[Prompt]:
    """Text with a prompt on each line or between lines of `---`, or JSON, or JSON Lines."""
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise UsageError(f"{path} is larger than {MOST_BYTES // 2**20} MiB. Use fewer prompts.")
    text = read_user_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith('{"'):
        entries = _json_entries(text, path)
    else:
        parts = re.split(r"(?m)^[ \t]*-{3,}[ \t]*$", text)
        entries = [part.strip() for part in (parts if len(parts) > 1 else text.split("\n"))]
        entries = [entry for entry in entries if entry]
    if not 0 < len(entries) <= MOST_PROMPTS:
        raise UsageError(f"{path} has {len(entries)} prompts. Give from 1 to {MOST_PROMPTS}.")
    return [_prompt(entry, f"{path}, prompt {number}") for number, entry in enumerate(entries, 1)]


def background(characters: int) -> str:
    """English that every Python has: the reference manual's topics."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    return (text * (characters // len(text) + 1))[:characters]


def _json_entries(text: str, path: Path) -> list[Any]:
    decoder, values = json.JSONDecoder(), list[Any]()
    end = 0
    while found := re.compile(r"\S").search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not JSON: {error}.") from error
        values += value if isinstance(value, list) else [value]
    return values


def _prompt(entry: Any, place: str) -> Prompt:
    content = entry.get("messages", entry.get("prompt")) if isinstance(entry, dict) else entry
    if not content or not isinstance(content, str | list):
        raise UsageError(f'{place}, must be text, or an object with "prompt" or "messages".')
    try:
        ChatRequest.parse({"messages": as_messages(content)})
    except RequestError as error:
        raise UsageError(f"{place}: {error}") from error
    return content


def as_messages(content: Prompt) -> list[Any]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content

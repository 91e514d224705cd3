"""The user's own training text: a plain text file, or JSON Lines."""

import json
import random
import re
from pathlib import Path
from typing import Any

import numpy as np

from mtplxd.errors import ModelError, UsageError
from mtplxd.paths import read_user_text
from mtplxd.training.corpus import Corpus
from mtplxd.training.writing import render

Document = str | list[dict[str, Any]]

_MAX_BYTES = 256 * 2**20
_PASSAGE_CHARACTERS = 2000
_SHAPES = '{"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [...]}'


def read_documents(path: Path) -> list[Document]:
    """The distinct records of a JSON Lines file, or the passages of a plain one."""
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{path} is larger than 256 MiB. Pass a part of it.")
    text = read_user_text(path)
    if not text.strip():
        raise UsageError(f"{path} is empty. Pass plain text or JSON Lines.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not re.match(r'\s*\{"', text):
        passages = re.findall(rf".{{1,{_PASSAGE_CHARACTERS}}}[^\n]{{0,500}}\n?", text, re.DOTALL)
        return list(dict.fromkeys(passages))
    documents: dict[str, Document] = {}
    # Not splitlines(): JSON strings may hold other line separators.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                document = _document(json.loads(line))
                documents[json.dumps(document, ensure_ascii=False).encode().decode()] = document
            except (ValueError, RecursionError) as error:
                raise UsageError(
                    f"{path}, line {number}: {getattr(error, 'msg', error)}. "
                    f"Each line must be {_SHAPES}."
                ) from error
    return list(documents.values())


def _document(record: object) -> Document:
    match record:
        case {"messages": [_, *_] as messages}:
            return [_message(message) for message in messages]
        case {"prompt": str(prompt), "completion": str(reply)}:
            return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        case {"text": str(text)}:
            return text
    raise ValueError("no text in this record")


def _message(message: object) -> dict[str, Any]:
    match message:
        case {"role": str(role), "content": str(content)}:
            return {"role": role, "content": content}
    raise ValueError('a message needs a string "role" and a string "content"')


def to_rows(
    documents: list[Document], tokenizer: Any, *, length: int, limit: int, seed: int
) -> Corpus:
    """Pack up to `limit` tokens into rows. A document is held out whole or not at all."""
    sides: dict[bool, list[int]] = {True: [], False: []}
    for document in random.Random(seed).sample(documents, len(documents)):
        held, kept = len(sides[True]), len(sides[False])
        if held and held + kept >= limit:
            break
        if isinstance(document, str):
            tokens = tokenizer.encode(document)
        else:
            try:
                tokens = tokenizer.encode(render(tokenizer, document), add_special_tokens=False)
            except ModelError as error:
                raise UsageError(f"--data: {error}") from error
        sides[kept > 0 and held < min(kept / 12, 256 * length)] += tokens
    if len(sides[False]) < length or len(sides[True]) < 8:
        raise UsageError(
            f"--data holds too little text. Pass several records or pages, of {2 * length} tokens "
            "or more in all."
        )

    parts = []
    for held_out, stream in sides.items():
        rows = -(-len(stream) // length)
        padded = np.pad(np.array(stream, np.int32), (0, rows * length - len(stream)))
        counted = np.arange(rows * length).reshape(rows, length) < len(stream)
        states = np.zeros((rows, length, 0), np.float16)
        parts.append(Corpus(padded.reshape(rows, length), counted, np.full(rows, held_out), states))
    # Mix the sides evenly, so that a run that is cut short has some of each.
    order = np.argsort(np.concatenate([np.arange(len(p)) / len(p) for p in parts]), kind="stable")
    return Corpus.join(parts)[order].without_loops()

"""Damage for a sample: to its bytes, or to one value of its JSON, which then still parses."""

import json
from random import Random

VALUES = [
    *(None, True, 0, -1, 1.5, 1e308, 1e-320, 2**31, 2**63, 10**30, float("nan"), float("inf")),
    *("", "x", "#", "#/$defs/a", "\0", "\ud800", "é" * 300, "../x", "object", "array", "string"),
    *([], [0], [[]], ["x", None], [1e-9] * 70, {}, {"": {}}, {"$ref": "#"}, {"type": []}),
]
KEYS = [
    *("type", "properties", "required", "items", "prefixItems", "enum", "const", "anyOf", "oneOf"),
    *("allOf", "not", "$ref", "$defs", "additionalProperties", "patternProperties", "pattern"),
    *("format", "minimum", "maxLength", "minItems", "multipleOf", "default", "x-guidance", "0"),
]
PIECES = [
    *(bytes([byte]) for byte in b'{}[]<>",:=\\\n\r \0\xff\xc3'),
    b"\\u",
    b"[" * 2000,
    b"9" * 5000,
]


def mutate(data: bytes, random: Random) -> bytes:
    lines = data.split(b"\n")
    if random.random() < 0.7:
        index = random.randrange(len(lines))
        for before, text, after in (
            ([], data, []),
            (lines[:index], lines[index], lines[index + 1 :]),
        ):
            try:
                changed = json.dumps(_change(json.loads(text), random)).encode()
            except (ValueError, RecursionError):
                continue
            return b"\n".join([*before, changed, *after])
    start, other = (random.randint(0, len(data)) for _ in range(2))
    piece = random.choice([b"", random.choice(PIECES), data[other : other + random.randint(1, 30)]])
    return data[:start] + piece + data[start + random.choice([0, 0, 1, 8, len(data)]) :]


def _change(value, random):
    if not value or not isinstance(value, dict | list) or random.random() < 0.05:
        return random.choice(VALUES)
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    chance = random.random()
    if chance < 0.1:
        del value[key]
    elif chance < 0.25 and isinstance(value, dict):
        value[random.choice(KEYS)] = random.choice([value[key], random.choice(VALUES)])
    else:
        value[key] = _change(value[key], random)
    return value

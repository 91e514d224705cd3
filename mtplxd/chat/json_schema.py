"""Queries and rewrites of JSON Schemas. Clients send them, so any part may be malformed."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", "$comment")
_UNIONS = ("anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
_NAMED = ("properties", "patternProperties", *_DEFINITIONS)
_NESTED = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else", "contains"),
)
_MORE_KEYS = {"additionalProperties", "patternProperties", "minProperties", "allOf", "$ref"}
# Definitions that each name the next twice would double in size with every one.
_INLINED_CHARACTERS = 500_000
_INLINED_DEPTH = 12
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
TYPES = frozenset(_TYPE_NAMES.values())


def type_of(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """The plain schemas behind references and unions. An empty one allows anything."""
    found: list[Schema] = []
    pending: list[Any] = [schema]
    seen = set()
    while pending:
        match node := pending.pop():
            case {"$ref": str(reference)}:
                if reference not in seen:
                    seen.add(reference)
                    pending.append(follow(reference, root))
            case {"anyOf": [*options]} | {"oneOf": [*options]} if options:
                shared = {k: v for k, v in node.items() if k not in _UNIONS}
                pending += (merged(shared, option) for option in reversed(options))
            case _:
                found.append(node if isinstance(node, dict) else {})
    return found


def merged(first: Schema, second: object) -> dict[str, Any]:
    """One schema for two that both hold. Where they differ, the second goes into `allOf`."""
    both, rest = dict(first), {}
    for key, value in second.items() if isinstance(second, dict) else ():
        match key, both.get(key, value), value:
            case "properties", dict(mine), dict():
                twice = {
                    k: merged(mine[k], value[k]) for k in value if isinstance(mine.get(k), dict)
                }
                both[key] = mine | value | twice
            case "required", list(mine), list():
                both[key] = list(dict.fromkeys(map(str, mine + value)))
            case _, mine, _ if mine == value or key in _ANNOTATIONS:
                both[key] = value
            case _:
                rest[key] = value
    return {**both, "allOf": [*as_list(both.get("allOf")), rest]} if rest else both


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def constants(schema: Schema) -> list[Any] | None:
    """The only values that a plain schema allows, if it lists them."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and values else None


def types(schema: Schema) -> set[str]:
    """The types that a plain schema allows; empty if it does not say."""
    if values := constants(schema):
        return set(map(type_of, values))
    named = schema.get("type", "object" if "properties" in schema else None)
    listed = named if isinstance(named, list) else [named]
    return {name for name in TYPES if name in listed}


def possible_types(schema: object, root: Schema) -> set[str]:
    return {name for option in alternatives(schema, root) for name in types(option)}


def properties(schema: Schema, root: Schema) -> dict[str, tuple[object, bool]]:
    """Each property's schema, and whether it is required, over all of a union's members."""
    options = alternatives(schema, root)
    kinds: dict[str, list[object]] = {}
    required: Counter[str] = Counter()
    for option in options:
        listed = option.get("properties")
        for name, value in listed.items() if isinstance(listed, dict) else ():
            kinds.setdefault(name, []).append(value)
        required.update(list(dict.fromkeys(map(str, as_list(option.get("required"))))))
    return {
        name: (_any_of(kinds.get(name, [{}])), required[name] == len(options))
        for name in {**kinds, **required}
    }


def _any_of(options: list[object]) -> object:
    return options[0] if all(one == options[0] for one in options) else {"anyOf": options}


def map_children(schema: Schema, change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy with each schema directly inside changed."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, dict):
            copy[key] = {name: change(child) for name, child in value.items()}
        elif key in _NESTED:
            copy[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return copy


def closed(schema: Schema) -> Schema:
    """The schema without the keys that it neither lists nor asks for, which models invent for ever.

    What follows the result follows the schema too.
    """
    shares_reference = False

    def close(node: Any) -> Any:
        nonlocal shares_reference
        if not isinstance(node, dict):
            return node
        own = node.keys() & {"properties", "required"}
        parts = node.keys() & {"$ref", *_UNIONS}
        if "allOf" in node or len(parts) + bool(own) > 1:  # Several schemas describe one object.
            shares_reference |= '"$ref"' in json.dumps(node)
        else:
            node = map_children(node, close)
        listed = node.get("properties")
        if not listed or not isinstance(listed, dict) or node.keys() & _MORE_KEYS:
            return node
        complete = properties(node, schema).keys() <= listed.keys()
        return {**node, "additionalProperties": False} if complete else node

    result: Schema = close(Inliner().inline(schema) if '"allOf"' in json.dumps(schema) else schema)
    return schema if shares_reference else result


def keywords(schema: object) -> Iterator[tuple[str, Any]]:
    """Each keyword and its value, at any depth."""
    if isinstance(schema, dict):
        yield from schema.items()
        children: list[object] = []
        map_children(schema, children.append)
        for child in children:
            yield from keywords(child)


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    text = json.dumps({**schema, "$defs": {"root": root}})
    moved: Schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


def follow(reference: str, root: Schema) -> object:
    """What a `$ref` points to in `root`, or None."""
    first, *steps = unquote(reference).split("/")
    node: object = root if first == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node


class _UnresolvedError(Exception):
    """A `$ref` that is no pointer into its schema: an anchor, or a mistake."""


class Inliner:
    """Inlines references and merges each `allOf`, so that a schema shows its fields directly.

    The schemas of one request share an inliner, and so its budget of characters.
    """

    def __init__(self) -> None:
        self._budget = _INLINED_CHARACTERS

    def inline(self, schema: Schema) -> Schema:
        """References that recur or are past the budget stay, and lead into `$defs`."""
        self._root = schema
        self._kept: dict[str, str] = {}  # the new name of each reference that stays
        self._pending: list[str] = []
        self._sizes: dict[str, int] = {}
        try:
            inlined: dict[str, Any] = self._visit(schema, ("#",), 0)
            definitions = {}
            while self._pending:
                reference = self._pending.pop()
                target = follow(reference, schema)
                definitions[self._kept[reference]] = self._visit(target, (reference,), 0)
        except _UnresolvedError:  # The grammar's compiler will follow it, or name the mistake.
            return schema
        return {**inlined, "$defs": definitions} if definitions else inlined

    def _visit(self, node: Any, within: tuple[str, ...], depth: int) -> Any:
        if not isinstance(node, dict):
            return node
        own = {key: value for key, value in node.items() if key not in _DEFINITIONS}
        own = map_children(own, lambda child: self._visit(child, within, depth + 1))
        parts = []
        if isinstance(reference := own.get("$ref"), str):
            target = follow(reference, self._root)
            if not isinstance(target, dict):
                raise _UnresolvedError
            if reference not in within and depth < _INLINED_DEPTH and self._afford(reference):
                del own["$ref"]
                parts.append(self._visit(target, (*within, reference), depth + 1))
            else:
                own["$ref"] = self._keep(reference)
        if isinstance(own.get("allOf"), list) and all(isinstance(p, dict) for p in own["allOf"]):
            parts += own.pop("allOf")
        return reduce(merged, (*parts, own), dict[str, Any]()) if parts else own

    def _afford(self, reference: str) -> bool:
        if reference not in self._sizes:
            self._sizes[reference] = len(json.dumps(follow(reference, self._root)))
        self._budget -= self._sizes[reference]
        return self._budget >= 0

    def _keep(self, reference: str) -> str:
        if reference not in self._kept:
            name = "".join(filter(str.isalnum, reference.rpartition("/")[2])) or "Root"
            self._kept[reference] = f"{name}{len(self._kept)}"
            self._pending.append(reference)
        return f"#/$defs/{self._kept[reference]}"

"""What a tool's JSON Schema says of its arguments. Nothing here trusts the schema's shape."""

import json
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_of(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """The plain schemas behind references and unions. An empty one allows anything."""
    found: list[Schema] = []
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        match node:
            case {"$ref": str(reference)}:
                pending.append(_follow(reference, root))
            case dict() if "type" in node or "properties" in node:
                found.append(node)
            case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [*options]} if options:
                pending += reversed(options)
            case _:
                found.append(node if isinstance(node, dict) else {})
    return found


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
    return {name for name in _TYPE_NAMES.values() if name in listed}


def properties(schema: Schema, root: Schema) -> dict[str, tuple[object, bool]]:
    """Each property's schema, and whether it is required."""
    found: dict[str, tuple[object, bool]] = {}
    for option in alternatives(schema, root):
        listed, required = option.get("properties"), option.get("required")
        required = required if isinstance(required, list) else []
        if isinstance(listed, dict):
            found |= {name: (value, name in required) for name, value in listed.items()}
        found |= {name: ({}, True) for name in map(str, required) if name not in found}
    return found


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    text = json.dumps({**schema, "$defs": {"root": root}})
    moved: Schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


def _follow(reference: str, root: Schema) -> object:
    node: object = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node

"""Tool definitions in the form that a chat template can show."""

import json
from collections.abc import Mapping
from typing import Any

from mtplxd.chat import json_schema
from mtplxd.chat.json_schema import Schema
from mtplxd.checkpoints.vocabulary import CUT
from mtplxd.schema.conversation import Tool

# Gemma 4's template skips a parameter that has one of these names.
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_INSIDE = ("enum", "items", "properties", "required")


def declare(tool: Tool, *, typed: bool = False, flat: bool = False) -> dict[str, Any]:
    """One entry of a template's `tools`.

    `typed` is for templates that show each parameter's `type` and follow no union, and `flat` for
    those that also show nothing inside a parameter.
    """
    parameters: Schema = tool.parameters
    if typed:
        parameters = _typed(_without_references({**parameters, "type": "object"}))
        for shown in parameters.get("properties", {}).values() if flat else ():
            if inside := {key: shown[key] for key in _INSIDE if shown.get(key)}:
                schema = json.dumps(inside, ensure_ascii=False)
                shown["description"] = f"{shown.get('description', '')} {schema}".lstrip()
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _without_references(schema: Any) -> Any:
    """A schema without the references that `Inliner` kept, as they recur or are too large."""
    if not isinstance(schema, dict):
        return schema
    own = {key: value for key, value in schema.items() if key not in ("$ref", "$defs")}
    own = {"type": "object", **own} if "$ref" in schema else own
    return json_schema.map_children(own, _without_references)


def _typed(schema: object) -> dict[str, Any]:
    if not isinstance(schema, dict):
        return {"type": "any"}
    options = json_schema.alternatives(schema, {})
    real = [option for option in options if json_schema.types(option) != {"null"}] or options
    shown: dict[str, Any] = dict(real[0]) if len(real) == 1 else {}
    shown |= {key: schema[key] for key in ("description", "default") if key in schema}
    kinds = {kind for option in options for kind in json_schema.types(option) or {"any"}}
    if "null" in kinds and len(kinds) > 1:
        kinds.remove("null")
        shown["nullable"] = True
    shown["type"] = "any" if "any" in kinds else min(kinds) if len(kinds) == 1 else sorted(kinds)
    listed = [json_schema.constants(option) for option in real]
    if all(listed):
        shown["enum"] = [value for values in listed for value in values or () if value is not None]
        shown.pop("const", None)
        if "default" in shown and not isinstance(shown["default"], str):
            shown["default"] = json.dumps(shown["default"])  # gpt-oss's adds it to a string
    if "object" in kinds:
        shown |= _members([option for option in real if "object" in json_schema.types(option)])
    if "array" in kinds:
        items = [
            item
            for option in real
            for item in (*json_schema.as_list(option.get("prefixItems")), option.get("items"))
            if isinstance(item, dict) and item
        ]
        if items:
            shown["items"] = _typed(items[0] if len(items) == 1 else {"anyOf": items})
    return shown


def _members(options: list[Schema]) -> Mapping[str, Any]:
    def name(key: str) -> str:
        return key + CUT if key in _KEYWORDS else key

    found = json_schema.properties({"anyOf": options}, {})
    members: dict[str, Any] = {"properties": {name(k): _typed(v) for k, (v, _) in found.items()}}
    if required := [name(key) for key, (_, is_required) in found.items() if is_required]:
        members["required"] = required
    return members

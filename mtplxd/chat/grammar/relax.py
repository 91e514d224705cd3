"""Relaxing a JSON Schema: dropping the keywords that cannot be enforced, so that the rest can."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from mtplxd.chat.json_schema import Schema, keywords, map_children

Problems = Callable[[Sequence[Schema]], list[str | None]]

# Keywords that a grammar cannot express, whatever their value.
_NEVER_ENFORCED = {
    *("uniqueItems", "contains", "minContains", "maxContains", "propertyNames", "not"),
    *("if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedProperties", "unevaluatedItems"),
}
# Keywords that it can express for some values, and the type that each applies to.
_BY_VALUE = {"pattern": "string", "format": "string", "multipleOf": "number"}
# Keywords that fail only beside certain others, in the order in which they are given up.
_BY_CONTEXT = ({"oneOf"}, {"patternProperties", "minProperties", "maxProperties"})


def relax(schemas: Sequence[Schema], problems: Problems) -> tuple[list[Schema], set[str]]:
    """The relaxed schemas, and the keywords that were dropped or weakened."""
    faulty = [schema for schema, why in zip(schemas, problems(schemas), strict=True) if why]
    if not faulty:
        return list(schemas), set()
    trials = {
        json.dumps([key, value]): {"type": _BY_VALUE[key], key: value}
        for schema in faulty
        for key, value in keywords(schema)
        if key in _BY_VALUE and not _is_malformed(key, value)
    }
    verdicts = zip(trials, problems(list(trials.values())), strict=True)
    failed, dropped = {trial for trial, why in verdicts if why}, set[str]()

    def without(node: Any, keys: Collection[str]) -> Any:
        if not isinstance(node, dict):
            return node
        gone = {key for key in node if key in keys}
        gone |= {key for key in node if key in _BY_VALUE and json.dumps([key, node[key]]) in failed}
        dropped.update(gone)
        kept = {key: value for key, value in node.items() if key not in gone}
        if "oneOf" in gone:
            kept.setdefault("anyOf", node["oneOf"])
        if "patternProperties" in gone:
            kept.pop("additionalProperties", None)
        return map_children(kept, lambda child: without(child, keys))

    relaxed = [without(schema, _NEVER_ENFORCED) for schema in schemas]
    for keys in _BY_CONTEXT:
        if not any(reasons := problems(relaxed)):
            break
        relaxed = [without(s, keys) if why else s for s, why in zip(relaxed, reasons, strict=True)]
    return relaxed, dropped


def _is_malformed(key: str, value: object) -> bool:
    """Whether this is a pattern with unpaired brackets, which is refused and not relaxed."""
    if key != "pattern" or not isinstance(value, str):
        return False
    bare = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "", value)
    return bare.count("(") != bare.count(")")

"""Takes out of a schema what cannot be enforced, so that the rest of it can be."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from mtplxd.chat.calls.schemas import Schema, map_children

Problems = Callable[[Sequence[Schema]], list[str | None]]

# What a grammar cannot say, whatever the value.
_BEYOND_GRAMMARS = frozenset(
    (
        *("uniqueItems", "contains", "minContains", "maxContains", "propertyNames", "not"),
        *("if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
        *("unevaluatedProperties", "unevaluatedItems"),
    )
)
# What it can say of some values, and the type that each applies to.
_DOUBTFUL = {
    "pattern": "string",
    "format": "string",
    "multipleOf": "number",
    **dict.fromkeys(("patternProperties", "minProperties", "maxProperties", "oneOf"), None),
}


def relax(schemas: Sequence[Schema], problems: Problems) -> tuple[list[Schema], set[str]]:
    """The schemas with less in them, and the keywords that were taken out or weakened."""
    faulty = [schema for schema, why in zip(schemas, problems(schemas), strict=True) if why]
    if not faulty:
        return list(schemas), set()
    trials: dict[str, Schema] = {}
    dropped: set[str] = set()

    def gather(node: Any) -> Any:
        if isinstance(node, dict):
            for key in _DOUBTFUL.keys() & node.keys():
                if _DOUBTFUL[key] and not _is_malformed(key, node[key]):
                    trial = {"type": _DOUBTFUL[key], key: node[key]}
                    trials[_label(key, node[key])] = trial
            map_children(node, gather)
        return node

    def without(node: Any, unfit: Callable[[str, Any], bool]) -> Any:
        if not isinstance(node, dict):
            return node
        gone = {key for key, value in node.items() if unfit(key, value)}
        dropped.update(gone)
        kept = {key: value for key, value in node.items() if key not in gone}
        if "oneOf" in gone:
            kept.setdefault("anyOf", node["oneOf"])
        if "patternProperties" in gone:
            kept.pop("additionalProperties", None)
        return map_children(kept, lambda child: without(child, unfit))

    for schema in faulty:
        gather(schema)
    verdicts = zip(trials, problems(list(trials.values())), strict=True)
    failed = {label for label, why in verdicts if why}

    def fails_alone(key: str, value: Any) -> bool:
        return key in _BEYOND_GRAMMARS or (key in _DOUBTFUL and _label(key, value) in failed)

    relaxed = [without(schema, fails_alone) for schema in schemas]
    # The others fail only beside certain neighbours.
    for keys in ({"oneOf"}, {"patternProperties", "minProperties", "maxProperties"}):
        reasons = problems(relaxed)
        if not any(reasons):
            break
        relaxed = [
            without(schema, lambda key, _: key in keys) if why else schema  # noqa: B023
            for schema, why in zip(relaxed, reasons, strict=True)
        ]
    return relaxed, dropped


def _label(key: str, value: object) -> str:
    return json.dumps([key, value])


def _is_malformed(key: str, value: object) -> bool:
    """A pattern whose brackets do not pair is a mistake in any dialect, and is refused."""
    if key != "pattern" or not isinstance(value, str):
        return False
    bare = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "", value)
    return bare.count("(") != bare.count(")")

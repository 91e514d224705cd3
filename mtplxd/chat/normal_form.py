"""A JSON Schema with its references inlined and each `allOf` merged, so that its fields show."""

import json
from typing import Any

from mtplxd.chat.calls.schemas import Schema, follow, map_children, merged

# Definitions that each name the next twice would double with every one.
_INLINED_CHARACTERS = 500_000
_INLINED_DEPTH = 12
_DEFINITIONS = ("$defs", "definitions")


class _UnresolvedError(Exception):
    pass


class Normaliser:
    """One for each request, whose schemas share a budget."""

    def __init__(self) -> None:
        self._budget = _INLINED_CHARACTERS
        self._root: Schema = {}
        self._kept: dict[str, str] = {}  # the new name of each reference that stays
        self._pending: list[str] = []
        self._sizes: dict[str, int] = {}

    def normalise(self, schema: Schema) -> Schema:
        """References that recur or are past the budget stay, and lead into `$defs`."""
        self._root, self._kept, self._pending, self._sizes = schema, {}, [], {}
        try:
            normal: dict[str, Any] = self._visit(schema, ("#",), 0)
            definitions = {}
            while self._pending:
                reference = self._pending.pop()
                target = follow(reference, schema)
                definitions[self._kept[reference]] = self._visit(target, (reference,), 0)
        except _UnresolvedError:  # An anchor, or a mistake for the grammar to name.
            return schema
        return {**normal, "$defs": definitions} if definitions else normal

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
        if not parts:
            return own
        whole: dict[str, Any] = {}
        for part in (*parts, own):
            whole = merged(whole, part)
        return whole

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

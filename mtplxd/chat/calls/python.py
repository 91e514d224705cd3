"""Values and calls that a model writes as Python. They are parsed, never run."""

import ast
import json

_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def python_as_json(text: str) -> str | None:
    try:
        return json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
    except _UNREADABLE:
        return None


def python_calls(text: str) -> list[tuple[str, str]]:
    """The names and JSON arguments in `f(a=1)`, `f.call(a=1)` or `[f(a=1), g()]`; else none."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        return [_call(node) for node in (tree.elts if isinstance(tree, ast.List) else [tree])]
    except _UNREADABLE:
        return []


def _call(node: ast.expr) -> tuple[str, str]:
    if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
        raise ValueError("not a call by keywords")
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
    name = ast.unparse(node.func).removesuffix(".call")
    return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)

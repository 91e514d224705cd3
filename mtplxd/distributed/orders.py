"""All that rank 0 tells the others once the model has loaded."""

from typing import Any, Literal, TypedDict

# A method of a cache, the cache's number, and the arguments: ["rollback", 7, 2].
Change = list[Any]


class Order(TypedDict, total=False):
    action: Literal["pass", "rest", "stop"]
    changes: list[Change]  # since the last order, and to be made first
    tokens: list[int]
    spans: list[tuple[int, int, bool]]  # a cache's number, its rows, and whether reversible

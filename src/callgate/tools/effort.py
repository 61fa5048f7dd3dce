"""How much work it is to hold a value against every alternative of a schema.

Saying whether a value fits is quick. Saying why it doesn't, or building it with Pydantic, tries each alternative in
full, so a recursive union multiplies the work with each level: a few hundred bytes could take all memory.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from callgate.tools import outline
from callgate.tools.outline import Json

_MOST = 300_000
_CHARACTERS_A_STEP = 100


def is_excessive(value: Any, root: Json, *, beyond_one_pass: bool = False) -> bool:
    total = 0
    for visits, weight in _visits(value, Counter({id(root): 1}), _Graph(root), 1):
        total += max(visits - beyond_one_pass, 0) * weight
        if total > _MOST:
            return True
    return False


def has_untagged_recursion(root: Json) -> bool:
    """Whether a type is recursive, and has a union of containers that Pydantic must try one by one."""
    nodes = list(outline.descendants(root, root))
    return any(_is_untagged_union(node, root) for node in nodes) and any(
        node is inner for node in nodes for inner in outline.descendants(outline.target(node.get("$ref"), root), root)
    )


def _is_untagged_union(node: Json, root: Json) -> bool:
    # A tagged union is a `oneOf`.
    return sum(bool(outline.types(option, root) & {"object", "array"}) for option in node.get("anyOf", ())) > 1


class _Graph:
    """Which schemas apply to the contents of a value, and by how many ways. Schemas go by their `id`."""

    def __init__(self, root: Json) -> None:
        self._root, self._nodes = root, {id(root): root}
        self._inner: dict[tuple[int, str | None], Counter[int]] = {}

    def inner(self, schemas: Counter[int], key: str | None) -> Counter[int]:
        """For the property `key`, or with None for an array's items."""
        found: Counter[int] = Counter()
        for schema, ways in schemas.items():
            for inner, times in self._of(self._nodes[schema], key).items():
                found[inner] += ways * times
        return found

    def _of(self, node: Any, key: str | None) -> Counter[int]:
        if isinstance(node, list):
            return sum((self._of(each, key) for each in node), Counter())
        if not isinstance(node, dict):
            return Counter()
        if (id(node), key) not in self._inner:
            self._inner[id(node), key] = Counter()  # Ends a circle of references.
            named = outline.members(node, "properties")
            own = [named[key]] if key in named else outline.elements(node)
            self._nodes |= {id(each): each for each in own}
            self._inner[id(node), key] = Counter(map(id, own)) + self._of(outline.parts(node, self._root), key)
        return self._inner[id(node), key]


def _visits(value: Any, schemas: Counter[int], graph: _Graph, depth: int) -> Iterator[tuple[int, int]]:
    """For each value within: how often it is looked at, and how much of it the errors above would copy."""
    yield schemas.total(), depth * (1 + (len(value) // _CHARACTERS_A_STEP if isinstance(value, str) else 0))
    # What no schema describes is still copied with its parent.
    if isinstance(value, list):
        inner = graph.inner(schemas, None) or schemas
        for item in value:
            yield from _visits(item, inner, graph, depth + 1)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield schemas.total(), depth * (len(key) // _CHARACTERS_A_STEP)
            yield from _visits(item, graph.inner(schemas, key) or schemas, graph, depth + 1)

"""Rewrite each part of a JSON Schema, and keep its references pointing at the same parts."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from callgate import pointers

Json = dict[str, Any]

DATA_KEYWORDS = ("const", "enum", "default", "examples", "example")
"""The keywords that hold values, however much one may look like a schema."""
_NAME_KEYWORDS = ("required", "dependentRequired", "discriminator")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")


def subschemas(root: Any) -> Iterator[Json]:
    """Yield a schema and each schema inside it, each before those that it holds.

    An unknown keyword is searched too, since OpenAPI keeps its schemas under `components`.
    """
    todo, seen = deque([root]), set[int]()
    while todo:
        node = todo.pop()
        if isinstance(node, list):
            todo += node
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            for keyword, value in node.items():
                if keyword == "$ref":
                    todo.appendleft(pointers.resolve(value, root))
                elif keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
                    todo += value.values()
                elif isinstance(value, dict | list) and keyword not in DATA_KEYWORDS + _NAME_KEYWORDS:
                    todo.append(value)


def rewrite(schema: Json, change: Callable[[Json, Json], None]) -> Json:
    """Return a copy of a schema in which `change(part, copy)` has edited each part, outer parts first."""
    root: Json = json.loads(json.dumps(schema))  # Unlike `deepcopy`, this separates a part that is used twice.
    parts = list(subschemas(root))
    targets = [(part["$ref"], pointers.resolve(part["$ref"], root)) for part in parts if "$ref" in part]
    for part in parts:
        change(part, root)
    moved = {ref: target for ref, target in targets if target and pointers.resolve(ref, root) is not target}
    if moved:
        _follow_moves(root, moved)
    return root


def _follow_moves(root: Json, moved: Json) -> None:
    """Point each reference at the new place of its target. A target that was removed comes back under `$defs`."""
    places = dict(_places(root, "#"))
    for target in moved.values():
        if isinstance(target, dict) and id(target) not in places:
            name = f"moved{len(places)}"
            root["$defs"] = (root["$defs"] if isinstance(root.get("$defs"), dict) else {}) | {name: target}
            places[id(target)] = f"#/$defs/{name}"
    for part in subschemas(root):
        if isinstance(ref := part.get("$ref"), str) and ref in moved:
            part["$ref"] = places.get(id(moved[ref]), ref)


def _places(node: Any, pointer: str) -> Iterator[tuple[int, str]]:
    if isinstance(node, dict):
        yield id(node), pointer
    for key, inner in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        token = quote(str(key).replace("~", "~0").replace("/", "~1"), safe="$", errors="surrogatepass")
        yield from _places(inner, f"{pointer}/{token}")

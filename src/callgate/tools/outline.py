"""Questions about a JSON Schema's shape, with local references and combinators looked through."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]
_ALTERNATIVES = ("anyOf", "oneOf", "if", "then", "else")


def branches(node: Any, root: Json, *, certain: bool = False) -> Iterator[Json]:
    """Each schema that may apply to the same value as `node`; with `certain`, each that must."""
    seen: set[int] = set()
    todo = [node]
    while todo:
        node = todo.pop(0)
        if isinstance(node, list):
            todo.extend(node)
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            todo += parts(node, root, certain=certain)


def parts(node: Json, root: Json, *, certain: bool = False) -> list[Any]:
    """One step of `branches`: schemas, lists of them, and None for a keyword that isn't there."""
    found = [target(node.get("$ref"), root), node.get("allOf")]
    if not certain:
        found += [node.get(keyword) for keyword in _ALTERNATIVES]
        for keyword in ("dependentSchemas", "dependencies"):
            found += members(node, keyword).values()
    return found


def members(node: Json, keyword: str) -> Json:
    found = node.get(keyword)
    return found if isinstance(found, dict) else {}


def properties(node: Any, root: Json, *, certain: bool = False) -> Json:
    found: Json = {}
    for branch in branches(node, root, certain=certain):
        for name, schema in members(branch, "properties").items():
            found.setdefault(name, schema)
    return found


def elements(node: Json) -> list[Any]:
    """The schemas of a container's unnamed contents."""
    keywords = ("items", "prefixItems", "additionalProperties", "unevaluatedProperties")
    return [node[k] for k in keywords if k in node] + list(members(node, "patternProperties").values())


def descendants(node: Any, root: Json, *, named: bool = True) -> Iterator[Json]:
    """Each schema for the value or anything inside it; without `named`, not through named properties."""
    seen: set[int] = set()
    todo = [node]
    while todo:
        for branch in branches(todo.pop(), root):
            if id(branch) not in seen:
                seen.add(id(branch))
                yield branch
                todo += elements(branch)
                todo += members(branch, "properties").values() if named else ()


def types(node: Any, root: Json) -> set[str]:
    """The JSON types that a schema names."""
    found: set[str] = set()
    for branch in branches(node, root):
        named = branch.get("type", [])
        found.update([named] if isinstance(named, str) else named)
    return found


def target(reference: Any, root: Json) -> Any:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(key) if isinstance(node, dict) else None
    return node

"""Following `$ref` and folding `allOf`, so that a schema's keywords stand in one place."""

from typing import Any

from callgate import pointers
from callgate.models.wire import Item

_ANNOTATIONS = ("description", "title", "default", "examples", "deprecated", "$comment")
_DOCUMENT = ("$defs", "definitions", "$schema", "$id")


class NotStrict(Exception):
    """The reason why a schema has no strict form."""


def flattened(schema: Any, root: Item, where: str) -> tuple[Item, tuple[str, ...]]:
    """The schema with no `$ref` or `allOf` at its top, and the references that were followed."""
    flat: Item = {}
    refs: list[str] = []
    parts = [schema]
    while parts:
        part = parts.pop(0)
        if not isinstance(part, dict):
            raise NotStrict(f"{where} has no type")
        if "$id" in part and part is not root:
            raise NotStrict(f"{where} has an $id of its own")
        if "$ref" in part and part["$ref"] not in refs:
            refs.append(part["$ref"])
            parts.append(_target(part["$ref"], root, where))
        if isinstance(part.get("allOf"), list):
            parts += part["allOf"]
        own = {key: value for key, value in part.items() if key not in ("$ref", "allOf", *_DOCUMENT)}
        flat = merged(flat, own, where)
    return flat, tuple(refs)


def merged(first: Any, second: Item, where: str) -> Item:
    """One schema that says what both do. The first one's annotations win."""
    if not isinstance(first, dict):
        raise NotStrict(f"{where} has no type")
    both = dict(first)
    for key, value in second.items():
        mine = both.setdefault(key, value)
        if mine == value or key in _ANNOTATIONS:
            continue
        if key == "required" and isinstance(mine, list) and isinstance(value, list):
            both[key] = mine + value
        elif key == "properties" and isinstance(mine, dict) and isinstance(value, dict):
            shared = {name: {"allOf": [mine[name], value[name]]} for name in mine if name in value}
            both[key] = {**mine, **value, **shared}
        else:
            raise NotStrict(f"{where} combines schemas that differ in {key}")
    return both


def _target(ref: Any, root: Item, where: str) -> Any:
    if not pointers.is_local(ref):
        raise NotStrict(f"{where} has a $ref that is not a local pointer")
    found = pointers.resolve(ref, root)
    if found is None:
        raise NotStrict(f"{where} has a $ref that leads nowhere")
    return found


def with_note(schema: Item, note: str) -> Item:
    """Tell the model in words what the provider won't take as a keyword."""
    if not note:
        return schema
    return {**schema, "description": f"{schema.get('description', '')} ({note})".lstrip()}

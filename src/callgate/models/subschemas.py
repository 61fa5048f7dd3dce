"""Resolve `$ref` and merge `allOf`, so that all of a schema's keywords are in one object."""

from typing import Any

from callgate import pointers
from callgate.models.wire import Item

_ANNOTATIONS = ("description", "title", "default", "examples", "deprecated", "$comment")
_DOCUMENT_KEYWORDS = ("$defs", "definitions", "$schema", "$id")


class NotStrict(Exception):
    """A schema has no strict form. The message says why."""


def flatten(schema: Any, root: Item, where: str) -> tuple[Item, tuple[str, ...]]:
    """Inline a schema's top-level `$ref` and `allOf`. Return the result and the references that were followed."""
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
            parts.append(_resolve(part["$ref"], root, where))
        if isinstance(part.get("allOf"), list):
            parts += part["allOf"]
        own = {key: value for key, value in part.items() if key not in ("$ref", "allOf", *_DOCUMENT_KEYWORDS)}
        flat = merge(flat, own, where)
    return flat, tuple(refs)


def merge(first: Any, second: Item, where: str) -> Item:
    """Merge two schemas into one that requires what both do. The first one's annotations win."""
    if not isinstance(first, dict):
        raise NotStrict(f"{where} has no type")
    both = dict(first)
    for key, value in second.items():
        existing = both.setdefault(key, value)
        if existing == value or key in _ANNOTATIONS:
            continue
        if key == "required" and isinstance(existing, list) and isinstance(value, list):
            both[key] = existing + value
        elif key == "properties" and isinstance(existing, dict) and isinstance(value, dict):
            shared = {name: {"allOf": [existing[name], value[name]]} for name in existing if name in value}
            both[key] = {**existing, **value, **shared}
        else:
            raise NotStrict(f"{where} combines schemas that differ in {key}")
    return both


def _resolve(ref: Any, root: Item, where: str) -> Any:
    if not pointers.is_local(ref):
        raise NotStrict(f"{where} has a $ref that is not a local pointer")
    found = pointers.resolve(ref, root)
    if found is None:
        raise NotStrict(f"{where} has a $ref that leads nowhere")
    return found


def with_note(schema: Item, note: str) -> Item:
    """Append a note to a schema's description, for a constraint that the provider refuses as a keyword."""
    if not note:
        return schema
    return {**schema, "description": f"{schema.get('description', '')} ({note})".lstrip()}

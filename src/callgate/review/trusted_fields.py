"""A tool's `trusted_fields`, held against what it can return."""

from collections.abc import Iterator

from callgate.errors import did_you_mean
from callgate.review.findings import Finding
from callgate.tools import Tool, schema_walk
from callgate.tools.schema_walk import Json
from callgate.tools.trust import FieldPath


def review_trusted_fields(tool: Tool) -> Iterator[Finding]:
    schema = tool.result_schema() if tool.trusted_fields else {}
    for path in tool.trusted_fields:
        if fault := _fault(path, schema):
            yield Finding("unknown-field", tool.name, f"Its result can't have the field {'.'.join(path)}: {fault}")


def _fault(path: FieldPath, root: Json) -> str | None:
    """Say at which step a path certainly leads nowhere, or return None."""
    nodes: list[object] = [root]
    for depth, step in enumerate(path):
        branches = list(schema_walk.branches(nodes, root))
        if any(node is True for node in nodes) or any(map(_allows_anything, branches)):
            return None
        nodes = [inner for branch in branches for inner in _below(branch, step) if inner is not False]
        if not nodes:
            parent, kinds = ".".join(path[:depth]) or "the result", schema_walk.types(branches, root)
            if "array" in kinds:
                return f"{parent} is a list, so write * for its items."
            if "object" in kinds:
                return f"{parent} has no {step!r}.{did_you_mean(step, schema_walk.properties(branches, root))}"
            return f"{parent} is no object or list."
    return None


def _allows_anything(branch: Json) -> bool:
    return branch.keys().isdisjoint({"type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"})


def _below(branch: Json, step: str) -> Iterator[object]:
    kinds = branch.get("type", "object" * ("properties" in branch))
    if "array" in kinds and (step == "*" or step.isdigit()):
        yield from (branch.get("items", True), *branch.get("prefixItems", ()))
    if "object" in kinds:
        named = schema_walk.members(branch, "properties")
        yield from (schema for name, schema in named.items() if step in (name, "*"))
        if step not in named:
            yield "patternProperties" in branch or branch.get("additionalProperties", not named)

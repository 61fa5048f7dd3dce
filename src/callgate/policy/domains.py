"""The values that a part of the arguments can have, as its JSON Schema says.

A domain may hold more than is really possible, but never less. So what lies outside it is a certain mistake.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from callgate import pointers
from callgate.policy.syntax import Unsigned
from callgate.tools import Tool, schema_walk
from callgate.tools.converted_schema import converted_schema
from callgate.tools.schema_walk import Json

NUMBERS = frozenset({"int", "uint", "double"})
_CEL_TYPES: dict[type, str] = {type(None): "null", bool: "bool", int: "int", Unsigned: "uint", float: "double"}
_CEL_TYPES |= {str: "string", bytes: "bytes", list: "list", dict: "map"}
_MAX_DEPTH = 20


class Domain(NamedTuple):
    open_types: frozenset[str] = frozenset()
    """The CEL types of which any value is possible. `dyn` stands for every type."""
    values: tuple[Any, ...] = ()
    """The other possible values, such as an enum's."""
    schemas: tuple[tuple[Any, Json], ...] = ()
    """Each schema that it comes from, with its root. They describe what is inside a list or a map."""

    @classmethod
    def of_types(cls, *types: str) -> "Domain":
        return cls(frozenset(types))

    @property
    def types(self) -> frozenset[str]:
        return self.open_types.union(map(cel_type, self.values))

    def has(self, value: Any) -> bool:
        """Tell whether some value of the domain is equal to this one, as CEL compares them."""
        alike = equal_types(cel_type(value))
        return bool(alike & self.open_types) or any(each == value and cel_type(each) in alike for each in self.values)


ANYTHING = Domain.of_types("dyn")
_OF_JSON_TYPE = {
    "null": Domain(values=(None,)),
    "boolean": Domain(values=(True, False)),
    "integer": Domain.of_types("int"),
    "number": Domain.of_types("int", "double"),  # 2.0 arrives as 2.
    "string": Domain.of_types("string"),
    "array": Domain.of_types("list"),
    "object": Domain.of_types("map"),
}


def cel_type(value: Any) -> str:
    return _CEL_TYPES.get(type(value), "dyn")


def equal_types(name: str) -> frozenset[str]:
    """Return the types whose values can be equal to a value of this one."""
    return (NUMBERS if name in NUMBERS else frozenset({name})) | {"dyn"}


def union(domains: Iterable[Domain]) -> Domain:
    listed = list(domains)
    values = {(type(value), value): value for domain in listed for value in domain.values}
    schemas = tuple(schema for domain in listed for schema in domain.schemas)
    return Domain(frozenset().union(*(domain.open_types for domain in listed)), tuple(values.values()), schemas)


def of_schema(node: Any, root: Json) -> Domain:
    """Return the domain of a schema. Its default is part of it, since Pydantic doesn't validate a default."""
    defaults = [each["default"] for each in schema_walk.branches(node, root, certain=True) if "default" in each]
    return union([_read(node, root, {}, 0), _of_values(defaults)])._replace(schemas=((node, root),))


def of_argument(tools: Sequence[Tool], name: str) -> Domain:
    """Return what a condition can see as `args.NAME` in a call of any of these tools."""
    found = []
    for tool in tools:
        if name in tool.schema.properties:
            root = converted_schema(tool)
            domain = _of_property(root, root, name) or ANYTHING
            found.append(_with_doubles(domain) if name in tool.schema.numbers else domain)
        elif tool.schema.is_open and not _takes_no_arguments(tool.schema.source):
            return ANYTHING
    return union(found) if found else ANYTHING


def of_field(parent: Domain, name: str) -> Domain | None:
    """Return the domain of a map's field, or None if the map can't have it."""
    if not parent.schemas:
        return ANYTHING
    found = [domain for node, root in parent.schemas if (domain := _of_property(node, root, name))]
    return union(found) if found else None


def of_items(parent: Domain) -> Domain:
    """Return the domain of a list's items."""
    found = []
    for node, root in parent.schemas:
        for branch in _containers(node, root, "array"):
            is_tuple = "prefixItems" in branch or not isinstance(branch.get("items"), dict)
            found.append(ANYTHING if is_tuple else of_schema(branch["items"], root))
    return union(found) if found and parent.types <= {"list", "null"} else ANYTHING


def field_names(parent: Domain) -> list[str]:
    return [name for node, root in parent.schemas for name in schema_walk.properties(node, root)]


def _of_property(node: Any, root: Json, name: str) -> Domain | None:
    if name in (certain := schema_walk.properties(node, root, certain=True)):
        return of_schema(certain[name], root)
    if "dyn" in _read(node, root, {}, 0).open_types:
        return ANYTHING
    found = []
    for branch in _containers(node, root, "object"):
        named, rest = schema_walk.members(branch, "properties"), branch.get("additionalProperties", True)
        if name in named:
            found.append(of_schema(named[name], root))
        elif "patternProperties" in branch:
            return ANYTHING
        elif rest is not False:
            found.append(of_schema(rest, root))
    return union(found) if found else None


def _containers(node: Any, root: Json, json_type: str) -> list[Json]:
    """Return the branches of a schema that describe an object or an array. An enum of such values describes none."""
    branches = list(schema_walk.branches(node, root))
    if any(isinstance(value, dict | list) for each in branches for value in [*each.get("enum", ()), each.get("const")]):
        return [{}]
    return [branch for branch in branches if json_type in branch.get("type", ())]


def _read(node: Any, root: Json, known: dict[int, Domain], depth: int) -> Domain:
    """Return the narrowest domain that any one keyword of a schema gives. `known` ends a cycle of references."""
    if not isinstance(node, dict) or depth > _MAX_DEPTH:
        return ANYTHING
    if id(node) not in known:
        known[id(node)] = ANYTHING

        def read(inner: Any) -> Domain:
            return _read(inner, root, known, depth + 1)

        found = [read(pointers.resolve(node.get("$ref"), root)), *map(read, node.get("allOf", ()))]
        found += [union(map(read, node[keyword])) for keyword in ("anyOf", "oneOf") if keyword in node]
        if "enum" in node or "const" in node:
            found.append(_of_values(node.get("enum", [node.get("const")])))
        if named := node.get("type"):
            found.append(union(_OF_JSON_TYPE[name] for name in ([named] if isinstance(named, str) else named)))
        known[id(node)] = min(found, key=lambda domain: ("dyn" in domain.open_types, len(domain.open_types)))
    return known[id(node)]


def _of_values(values: Sequence[Any]) -> Domain:
    containers = [cel_type(value) for value in values if isinstance(value, dict | list)]
    return Domain(frozenset(containers), tuple(value for value in values if not isinstance(value, dict | list)))


def _with_doubles(domain: Domain) -> Domain:
    """Follow `RuleInput`, which makes a double of each top-level `number`."""
    types = frozenset("double" if name == "int" else name for name in domain.open_types)
    values = tuple(float(value) if type(value) is int and abs(value) < 2**53 else value for value in domain.values)
    return domain._replace(open_types=types, values=values)


def _takes_no_arguments(schema: Json) -> bool:
    """Tell whether this is how MCP servers write "no arguments", although the schema would accept any."""
    return schema.get("properties") == {} and not schema.keys() & {"additionalProperties", "patternProperties"}

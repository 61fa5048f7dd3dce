"""Rewrite any JSON Schema in the subset that a provider can enforce while it samples.

The result may allow more than the original, which is what arguments are checked against. It must
not allow less, except that an object which names its properties is closed.
"""

import re
from collections.abc import Iterator
from itertools import permutations
from typing import Any, NamedTuple

from callgate.jsontext import dumps
from callgate.models.subschemas import NotStrict, flatten, merge, with_note
from callgate.models.wire import Api, Item
from callgate.patterns import is_portable, unrolled_size
from callgate.schema_dialects import translate

# Anthropic's caps, for all the strict tools of one request together.
MAX_OPTIONAL_PARAMETERS = 24
MAX_UNION_PARAMETERS = 16
_MAX_PATTERN_SIZE = 200
"""Anthropic refuses `{n,m}` with "large ranges", and doesn't say how large."""

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_CONSTRAINTS = {
    "string": ("pattern", "format", "minLength", "maxLength", "contentEncoding", "contentMediaType"),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "array": ("minItems", "maxItems", "uniqueItems"),
    "object": ("dependentRequired",),
}
_UNSUPPORTED_KEYWORDS = (
    *("not", "if", "dependentSchemas", "dependencies", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "unevaluatedProperties", "unevaluatedItems"),
    *("prefixItems", "contains", "$dynamicRef", "$recursiveRef"),
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_WORD_EDGE = re.compile(r"\\[bB]")
_REFUSED_IN_LITERAL = re.compile(r'["\x00-\x1f]')
_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_TYPES = (*_SCALARS.values(), "object", "array")
_MAX_NODES, _MAX_LEVELS, _MAX_ENUM_VALUES, _MAX_CHARACTERS = 5000, 10, 1000, 120_000
_LONG_ENUM, _MAX_CHARACTERS_OF_LONG_ENUM = 250, 15_000


def why_not_strict(schema: Item, api: Api) -> str | None:
    """Explain why a tool with this schema is sent without `strict`. Return None if it can be strict."""
    try:
        strict_schema(schema, api)
    except NotStrict as reason:
        return str(reason)
    return None


def strict_schema(schema: Item, api: Api) -> Item:
    """Rewrite a schema for a provider's strict mode. Raise `NotStrict` if that would change its meaning."""
    try:
        compiled = _Compiler(translate(schema), openai=api != "anthropic").compile()
    except RecursionError:
        raise NotStrict("the schema is nested too deeply") from None
    if api == "anthropic":
        optional, unions = grammar_cost(compiled)
        if optional > MAX_OPTIONAL_PARAMETERS or unions > MAX_UNION_PARAMETERS:
            raise NotStrict(
                f"it has more than {MAX_OPTIONAL_PARAMETERS} optional or {MAX_UNION_PARAMETERS} union-typed parameters"
            )
    else:
        _check_size(compiled)
        _check_literals(compiled)
    return compiled


def grammar_cost(compiled: Item) -> tuple[int, int]:
    """Count a strict schema's optional parameters and its union-typed parameters."""
    nodes = list(_walk(compiled))
    optional = sum(len(node["properties"]) - len(node["required"]) for node in nodes if "properties" in node)
    return optional, sum("anyOf" in node or isinstance(node.get("type"), list) for node in nodes)


class _Alternative(NamedTuple):
    """An object in a union."""

    values: dict[str, list[Any] | None]
    """Each property, with its values if the schema lists them."""
    required: set[str]
    never_null: set[str]
    is_closed: bool

    def has_null_that_fits(self, other: "_Alternative") -> bool:
        """Tell whether `other` may accept this object with a null for an absent property. The tool would get it."""
        if not self.never_null - self.required - other.never_null or not other.required <= self.values.keys():
            return False
        if other.is_closed and not self.values.keys() <= other.values.keys():
            return False
        tags = [(self.values.get(name), other.values.get(name)) for name in self.required]
        return all(any(value in theirs for value in ours) for ours, theirs in tags if ours and theirs)


class _Compiler:
    """Rewrites one schema. In its methods, `within` holds the references that are being inlined."""

    def __init__(self, root: Item, *, openai: bool) -> None:
        self.root = root
        self.openai = openai
        self.recursive_names: dict[str, str] = {}
        self.definitions: Item = {}
        self.node_count = 0

    def compile(self) -> Item:
        top, refs = flatten(self.root, self.root, "the schema")
        if "anyOf" in top or "oneOf" in top or top.get("type", "object") != "object":
            raise NotStrict("the schema's top level is not one plain object")
        if top.get("properties") == {}:  # This is the usual way to write "no parameters".
            top = {"additionalProperties": False, **top}
        compiled = self.compile_flat({**top, "type": "object"}, "", ("#", *refs), 1)
        return {**compiled, "$defs": self.definitions} if self.definitions else compiled

    def compile_node(self, schema: Any, path: str, within: tuple[str, ...], level: int) -> Item:
        """Compile any subschema. Its references are inlined, unless they are recursive."""
        self.node_count += 1
        if self.node_count > _MAX_NODES:
            raise NotStrict(f"the schema has more than {_MAX_NODES} parts")
        flat, refs = flatten(schema, self.root, _describe_path(path))
        for ref in refs:
            if ref in within or ref in self.recursive_names:
                return self.compile_reference(ref, path)
        return self.compile_flat(flat, path, within + refs, level)

    def compile_reference(self, ref: str, path: str) -> Item:
        """Compile a recursive reference into `$defs`, and return a reference to it there."""
        if not self.openai:
            raise NotStrict(f"{_describe_path(path)} is recursive")
        if ref not in self.recursive_names:
            name = self.recursive_names[ref] = f"part{len(self.recursive_names) + 1}"
            flat, refs = flatten({"$ref": ref}, self.root, _describe_path(path))
            self.definitions[name] = self.compile_flat(flat, path, refs, 1)
        return {"$ref": f"#/$defs/{self.recursive_names[ref]}"}

    def compile_flat(self, schema: Item, path: str, within: tuple[str, ...], level: int) -> Item:
        """Compile a schema that has no `$ref` or `allOf` at its top level."""
        for keyword in _UNSUPPORTED_KEYWORDS:
            if keyword in schema:
                raise NotStrict(f"{_describe_path(path)} uses {keyword}")
        notes: Item = {key: schema[key] for key in ("default", "examples", "example", "deprecated") if key in schema}
        if branches := _branches(schema, path):
            compiled: Item = {"anyOf": [self.compile_node(branch, path, within, level) for branch in branches]}
            if self.openai and any(a.has_null_that_fits(b) for a, b in permutations(self.objects_among(branches), 2)):
                raise NotStrict(f"{_describe_path(path)} is a union in which null can't stand for an absent property")
        else:
            compiled = self.compile_typed(schema, path, within, level, notes)
        if isinstance(schema.get("description"), str):
            compiled["description"] = schema["description"]
        if notes.get("default", "") is None:
            del notes["default"]
        return with_note(compiled, ", ".join(f"{key}: {dumps(value)}" for key, value in notes.items()))

    def compile_typed(self, schema: Item, path: str, within: tuple[str, ...], level: int, notes: Item) -> Item:
        """Compile a schema that is not a union. Constraints that the provider can't enforce go into `notes`."""
        types, values = _types_and_values(schema, path)
        compiled: Item = {"type": types[0] if len(types) == 1 else types}
        if values is not None:
            compiled["enum"] = values
        if types[0] in ("object", "array") and level > _MAX_LEVELS:
            raise NotStrict(f"{_describe_path(path)} is more than {_MAX_LEVELS} levels deep")
        if types == ["object"]:
            compiled.update(self.compile_properties(schema, path, within, level))
        elif types == ["array"]:
            compiled["items"] = self.compile_node(schema.get("items", True), f"{path}[]", within, level + 1)
        for keyword in (keyword for kind in types for keyword in _CONSTRAINTS.get(kind, ())):
            if keyword in schema:
                (compiled if self.enforces(keyword, schema) else notes)[keyword] = schema[keyword]
        if values is not None and len(types) > 1 and not self.openai:  # Anthropic holds an enum to a single type.
            return {"anyOf": [{"type": kind, "enum": _of_type(values, kind)} for kind in types]}
        return compiled

    def compile_properties(self, schema: Item, path: str, within: tuple[str, ...], level: int) -> Item:
        given, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(given, dict) or not isinstance(required, list):
            raise NotStrict(f"{_describe_path(path)} is not a valid object schema")
        if schema.get("additionalProperties", not given) is not False:
            raise NotStrict(f"{_describe_path(path)} is a free-form object")
        if any(name not in given for name in required):
            raise NotStrict(f"{_describe_path(path)} requires a property that it doesn't describe")
        properties = {}
        for name, child in given.items():
            place = f"{path}.{name}" if path else name
            properties[name] = self.compile_node(child, place, within, level + 1)
            if self.openai and name not in required:
                properties[name] = self.make_nullable(child, properties[name], place)
        listed = [name for name in given if self.openai or name in required]
        return {"properties": properties, "required": listed, "additionalProperties": False}

    def make_nullable(self, schema: Any, compiled: Item, path: str) -> Item:
        """Make an optional property nullable. OpenAI requires every property, so null stands for an absent one."""
        if self.allows_null(schema):
            if flatten(schema, self.root, path)[0].get("default", "") is None:
                return compiled
            raise NotStrict(f"{_describe_path(path)} may be null or absent, and has no null default to make them one")
        kind = compiled.get("type")
        if "anyOf" in compiled:
            return {**compiled, "anyOf": [*compiled["anyOf"], {"type": "null"}]}
        if kind in (None, "object", "array"):
            described = {"description": compiled.pop("description")} if "description" in compiled else {}
            return {"anyOf": [compiled, {"type": "null"}], **described}
        if "enum" in compiled:
            compiled["enum"].append(None)
        return {**compiled, "type": [*(kind if isinstance(kind, list) else [kind]), "null"]}

    def objects_among(self, branches: list[Any], within: tuple[str, ...] = ()) -> Iterator["_Alternative"]:
        """Describe the objects in a union, and in the unions inside it."""
        for branch in branches:
            flat, refs = flatten(branch, self.root, "the schema")
            if inner := _branches(flat, ""):
                yield from () if set(refs) & set(within) else self.objects_among(inner, within + refs)
            elif named := flat.get("properties"):
                parts = {name: flatten(part, self.root, "the schema")[0] for name, part in named.items()}
                yield _Alternative(
                    values={name: [p["const"]] if "const" in p else p.get("enum") for name, p in parts.items()},
                    required=set(flat.get("required", ())),
                    never_null={name for name, part in parts.items() if not self.allows_null(part)},
                    is_closed=flat.get("additionalProperties") is False,
                )

    def allows_null(self, schema: Any) -> bool:
        flat, _ = flatten(schema, self.root, "the schema")
        if branches := _branches(flat, ""):
            return any(self.allows_null(branch) for branch in branches)
        return "null" in _types_and_values(flat, "")[0]

    def enforces(self, keyword: str, schema: Item) -> bool:
        """Tell whether the provider can enforce one of a schema's constraints."""
        value = schema[keyword]
        if keyword == "format":
            return value in _FORMATS or (value == "uri" and not self.openai)
        if keyword == "pattern":
            is_simple = isinstance(value, str) and is_portable(value) and not _WORD_EDGE.search(value)
            return is_simple and (self.openai or unrolled_size(value) <= _MAX_PATTERN_SIZE)
        if self.openai:
            return keyword in (*_BOUNDS, "minItems", "maxItems") and type(value) in (int, float)
        return keyword == "minItems" and value in (0, 1)


def _describe_path(path: str) -> str:
    return repr(path) if path else "the schema"


def _branches(schema: Item, path: str) -> list[Any]:
    """Return a union's alternatives, each merged with the keywords beside the union. Other schemas have none."""
    outer = ("anyOf", "oneOf", "description", "title", "default", "examples", "example", "deprecated", "discriminator")
    shared = {key: value for key, value in schema.items() if key not in outer}
    if "anyOf" in schema or "oneOf" in schema:
        branches = schema.get("anyOf", schema.get("oneOf"))
        if ("anyOf" in schema and "oneOf" in schema) or not isinstance(branches, list) or not branches:
            raise NotStrict(f"{_describe_path(path)} is not one plain union")
        return [merge(branch, shared, _describe_path(path)) for branch in branches]
    types = schema.get("type")
    if isinstance(types, list) and len(types) > 1 and ("object" in types or "array" in types):
        return [{**shared, "type": kind} for kind in types]
    return []


def _types_and_values(schema: Item, path: str) -> tuple[list[str], list[Any] | None]:
    """Return the types that a schema allows, and its `enum` or `const` values if it has any."""
    declared = schema.get("type", [])
    types = list(declared) if isinstance(declared, list) else [declared]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values is not None:
        if not isinstance(values, list) or any(type(value) not in _SCALARS for value in values):
            raise NotStrict(f"{_describe_path(path)} lists values that aren't scalars")
        allowed = [*types, "integer"] if "number" in types else types
        values = [value for value in values if not types or _SCALARS[type(value)] in allowed]
        found = list(dict.fromkeys(_SCALARS[type(value)] for value in values))
        if "number" in types or "number" in found:
            found = list(dict.fromkeys("number" if kind == "integer" else kind for kind in found))
        if not found:
            raise NotStrict(f"{_describe_path(path)} lists no value of its own type")
        types = found
    if not types or any(kind not in _TYPES for kind in types):
        raise NotStrict(f"{_describe_path(path)} has no type")
    return types, values


def _of_type(values: list[Any], kind: str) -> list[Any]:
    return [value for value in values if _SCALARS[type(value)] == kind or (kind, type(value)) == ("number", int)]


def _walk(compiled: Item) -> Iterator[Item]:
    yield compiled
    children = [*compiled.get("properties", {}).values(), *compiled.get("$defs", {}).values()]
    children += compiled.get("anyOf", [])
    if "items" in compiled:
        children.append(compiled["items"])
    for child in children:
        yield from _walk(child)


def _check_size(compiled: Item) -> None:
    nodes = list(_walk(compiled))
    values = [value for node in nodes for value in node.get("enum", ())]
    names = [name for node in nodes for name in node.get("properties", ())]
    if len(values) > _MAX_ENUM_VALUES:
        raise NotStrict(f"the schema lists more than {_MAX_ENUM_VALUES} values")
    if sum(len(str(each)) for each in values + names) > _MAX_CHARACTERS:
        raise NotStrict(f"the schema's names and values pass {_MAX_CHARACTERS} characters")
    for listed in (node["enum"] for node in nodes if len(node.get("enum", ())) > _LONG_ENUM):
        if sum(len(value) for value in listed if isinstance(value, str)) > _MAX_CHARACTERS_OF_LONG_ENUM:
            raise NotStrict(
                f"an enum of more than {_LONG_ENUM} values passes {_MAX_CHARACTERS_OF_LONG_ENUM} characters"
            )


def _check_literals(compiled: Item) -> None:
    for node in _walk(compiled):
        for text in (*node.get("enum", ()), *node.get("properties", ())):
            if isinstance(text, str) and _REFUSED_IN_LITERAL.search(text):
                raise NotStrict(f"{text[:40]!r} holds a double quote or a control character, such as a newline")

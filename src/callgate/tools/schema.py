"""One tool's JSON Schema, compiled: the single judge of its arguments."""

import copy
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import jsonschema_rs
from jsonschema_rs import ValidationError

from callgate.errors import ConfigError
from callgate.jsontext import dumps
from callgate.tools import refusals, schema_walk
from callgate.tools.arguments import Invalid, Path, int_if_whole, place, printable
from callgate.tools.schema_walk import Json
from callgate.tools.secrets import Secrets

_BACKTRACK_STEPS = 100_000


def compile_schema(schema: Json | bool) -> Any:
    """Patterns run in linear time. One that needs look-around gets an engine with a cap on its steps."""
    options: Json = {"offline": True, "validate_formats": True, "mask": refusals.SUBJECT}
    try:
        return jsonschema_rs.validator_for(schema, pattern_options=jsonschema_rs.RegexOptions(), **options)
    except ValidationError:
        bounded = jsonschema_rs.FancyRegexOptions(backtrack_limit=_BACKTRACK_STEPS)
        return jsonschema_rs.validator_for(schema, pattern_options=bounded, **options)


class Schema:
    def __init__(self, source: Any) -> None:
        try:
            copied = json.loads(json.dumps(source, allow_nan=False), parse_float=lambda n: int_if_whole(float(n)))
            if not isinstance(copied, dict):
                raise ConfigError(f"its parameters must be a JSON Schema object, not {type(source).__name__}")
            self._validator = compile_schema(copied)
        except ValidationError as error:
            where = f" at {place(error.instance_path)}" if error.instance_path else ""
            raise ConfigError(f"its schema is broken{where}: {error.message}") from None
        except (TypeError, ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
            raise ConfigError(f"its schema is broken: {error}") from None
        self.source: Json = copied
        named = copied.get("type", "object")
        if "object" not in named:
            raise ConfigError(f"its schema must describe an object, not {named!r}")
        self.properties = schema_walk.properties(copied, copied)
        self.secrets = Secrets.of(copied)
        self._names = self._compile_names()
        self._has_defaults = any("default" in node for node in schema_walk.descendants(copied, copied))

    @cached_property
    def numbers(self) -> set[str]:
        """The top-level properties that may be of type `number`."""
        return {name for name, node in self.properties.items() if "number" in schema_walk.types(node, self.source)}

    @cached_property
    def has_untagged_recursion(self) -> bool:
        return schema_walk.has_untagged_recursion(self.source)

    @property
    def is_open(self) -> bool:
        """Whether properties that it doesn't name may come."""
        if any("patternProperties" in node for node in schema_walk.branches(self.source, self.source)):
            return True
        return self._names is None and self.source.get("additionalProperties") is not False

    def check(self, values: Json) -> None:
        """Raise `Invalid`, or leave `values` without the nulls that stand for absent properties."""
        errors: list[ValidationError] = []
        if not self._validator.is_valid(values):
            self.refuse_if_too_costly(
                values, "they don't fit the schema, and {} is too large or too deeply nested to say where"
            )
            errors = list(self._validator.iter_errors(values))
            required: list[ValidationError] = []
            while nulls := list(_misplaced_nulls(errors)):
                for error in nulls:
                    _parent(values, error.instance_path).pop(error.instance_path[-1], None)
                required += nulls
                errors = list(self._validator.iter_errors(values))
            errors = _as_sent(errors, required)
        unknown = [] if self._names is None or self._names.is_valid(values) else self._unknown(values)
        if errors or unknown:
            raise refusals.refuse(
                chain(
                    refusals.schema_faults(errors, self.secrets, self.properties),
                    (refusals.unknown_field([name], self.properties) for name in unknown),
                )
            )

    def refuse_if_too_costly(self, values: Json, message: str, *, beyond_one_pass: bool = False) -> None:
        if schema_walk.is_excessive(values, self.source, beyond_one_pass=beyond_one_pass):
            largest = max(values, key=lambda name: len(dumps(values[name])))
            raise Invalid(message.format(printable(largest, 60)))

    def with_defaults(self, values: Json) -> Json:
        """Fill in defaults, except those that the schema itself refuses."""
        if not self._has_defaults:
            return values
        filled = copy.deepcopy(values)
        added = list(self._fill(filled, self.source, ()))
        if self._validator.is_valid(filled):
            return filled
        if schema_walk.is_excessive(filled, self.source):
            return values
        wrong = [tuple(error.instance_path) for error in self._validator.iter_errors(filled)]
        for path in added:
            if any(other[: len(path)] == path for other in wrong):
                del _parent(filled, path)[path[-1]]
        return filled if self._validator.is_valid(filled) else values

    def _fill(self, value: Any, node: Any, path: tuple[str | int, ...]) -> Iterator[tuple[str | int, ...]]:
        if isinstance(value, list):
            for branch in schema_walk.branches(node, self.source, certain=True):
                if isinstance(branch.get("items"), dict) and "prefixItems" not in branch:
                    for index, item in enumerate(value):
                        yield from self._fill(item, branch["items"], (*path, index))
        elif isinstance(value, dict):
            for name, inner in schema_walk.properties(node, self.source, certain=True).items():
                if name in value:
                    yield from self._fill(value[name], inner, (*path, name))
                    continue
                for branch in schema_walk.branches(inner, self.source, certain=True):
                    if "default" in branch:
                        value[name] = copy.deepcopy(branch["default"])
                        yield (*path, name)
                        break

    def _compile_names(self) -> Any:
        """A validator of top-level names, where the schema names some and is silent about the rest."""
        parts = list(schema_walk.branches(self.source, self.source))
        rest = ("additionalProperties", "unevaluatedProperties")
        if any(k in self.source for k in rest) or any(p.get(k, False) is not False for p in parts for k in rest):
            return None
        patterns = {pattern: True for part in parts for pattern in schema_walk.members(part, "patternProperties")}
        if not self.properties and not patterns:
            return None
        names = [*self.properties, *(name for part in parts for name in part.get("required", ()))]
        closed = {"patternProperties": patterns, "additionalProperties": False}
        return compile_schema({"properties": dict.fromkeys(names, True), **closed})

    def _unknown(self, values: Json) -> list[str]:
        return [name for name in values if not self._names.is_valid({name: None})]


def _misplaced_nulls(errors: Iterable[ValidationError]) -> Iterator[ValidationError]:
    """Errors about a null given for a named property that can't be null."""
    for error in errors:
        path, route = error.instance_path, error.evaluation_path
        if error.instance is None and path and isinstance(path[-1], str):
            steps = [(a, str(b)) for a, b in pairwise(route)]
            if ("properties", path[-1]) in steps:
                yield error
        elif options := refusals.alternatives(error):
            # Go by the branch that has the least else wrong with it.
            nulls = [list(_misplaced_nulls(option)) for option in options]
            yield from min(zip(options, nulls, strict=True), key=lambda p: len(p[0]) - len(p[1]))[1]


def _as_sent(errors: list[ValidationError], dropped: list[ValidationError]) -> list[ValidationError]:
    """Report a required property that came as null for what it was, not as missing."""
    nulls = {tuple(error.instance_path): error for error in dropped}
    return [
        nulls.get((*e.instance_path, e.kind.as_dict()["property"]), e) if e.kind.name == "required" else e
        for e in errors
    ]


def _parent(values: Any, path: Path) -> Any:
    for key in path[:-1]:
        values = values[key]
    return values

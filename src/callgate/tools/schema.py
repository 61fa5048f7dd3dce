"""Compile a tool's JSON Schema, check arguments against it, and fill in their defaults."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise
from typing import Any

import jsonschema_rs
from jsonschema_rs import ValidationError

from callgate.errors import ConfigError
from callgate.forks import cached_property
from callgate.jsontext import dumps
from callgate.schema_dialects import is_nullable, translate
from callgate.schema_rewrite import subschemas
from callgate.tools import refusals, schema_walk
from callgate.tools.arguments import Invalid, Path, format_path, int_if_whole, printable
from callgate.tools.schema_walk import Json
from callgate.tools.secrets import Secrets
from callgate.tools.validator import compile_schema as compile_schema


class Schema:
    """The compiled schema of one tool's arguments."""

    def __init__(self, source: Any, mask: Mapping[str, bool] | None = None) -> None:
        try:
            text = json.dumps(source)
            copied = json.loads(text, parse_float=lambda n: int_if_whole(float(n)), parse_constant=_refuse_constant)
            if not isinstance(copied, dict):
                raise ConfigError(f"its parameters must be a JSON Schema object, not {type(source).__name__}")
            self.as_written: Json = copied
            copied = translate(copied, keep_draft=True)
            self._validator = compile_schema(copied)
        except ValidationError as error:
            where = f" at {format_path(error.instance_path)}" if error.instance_path else ""
            raise ConfigError(f"its schema is broken{where}: {error.message}") from None
        except (TypeError, ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
            raise ConfigError(f"its schema is broken: {error}") from None
        self.source: Json = copied
        """The schema with the forms of OpenAPI 3.0 translated."""
        named = copied.get("type", "object")
        if "object" not in named:
            raise ConfigError(f"its schema must describe an object, not {named!r}")
        self.properties = schema_walk.properties(copied, copied)
        self.secrets = Secrets.of(copied, mask or {})
        self._names_validator = self._compile_names_validator()
        self._has_defaults = any("default" in node for node in subschemas(self.as_written))

    @cached_property
    def numbers(self) -> set[str]:
        """Return the names of the top-level properties that may have the type `number`."""
        return {name for name, node in self.properties.items() if "number" in schema_walk.types(node, self.source)}

    @cached_property
    def has_untagged_recursion(self) -> bool:
        return schema_walk.has_untagged_recursion(self.source)

    @property
    def is_open(self) -> bool:
        """Tell whether the schema accepts top-level properties that it doesn't name."""
        if any("patternProperties" in node for node in schema_walk.branches(self.source, self.source)):
            return True
        return self._names_validator is None and self.source.get("additionalProperties") is not False

    def may_be_null(self, name: str) -> bool:
        """Tell whether the schema lets a top-level property be null, or lists the required ones without it."""
        written = schema_walk.properties(self.as_written, self.as_written)[name]
        certain = schema_walk.branches(self.source, self.source, certain=True)
        required = [branch["required"] for branch in certain if "required" in branch]
        defaults = [branch["default"] for branch in self._certain(written) if "default" in branch]
        if not any(name in names for names in required) and (None in defaults or (required and not defaults)):
            return True
        if is_nullable(written, self.as_written):
            return False  # OpenAPI's generators say so of most strings. A call whose key is null is still refused.
        return not any(error.instance_path == [name] for error in self._validator.iter_errors({name: None}))

    def check(self, values: Json, known: Iterable[str] = ()) -> None:
        """Raise `Invalid` if `values` don't fit. Nulls that stand for absent properties are removed in place.

        `known` holds the top-level names to suggest for a misspelt one, if not the schema's own.
        """
        errors: list[ValidationError] = []
        if not self._validator.is_valid(values):
            self.refuse_if_too_costly(
                values, "they don't fit the schema, and {} is too large or too deeply nested to say where"
            )
            errors = self._drop_misplaced_nulls(values)
        unknown = self._unknown_names(values)
        if errors or unknown:
            known = list(known or self.properties)
            raise refusals.refuse(
                chain(
                    refusals.schema_faults(errors, self.secrets, known),
                    (refusals.describe_unknown_field([name], known) for name in unknown),
                )
            )

    def refuse_if_too_costly(self, values: Json, message: str, *, beyond_one_pass: bool = False) -> None:
        """Raise `Invalid` if validating `values` in full would cost too much. `message` gets the largest field."""
        if schema_walk.is_too_costly(values, self.source, beyond_one_pass=beyond_one_pass):
            largest = max(values, key=lambda name: len(dumps(values[name])))
            raise Invalid(message.format(printable(largest, 60)))

    def with_defaults(self, values: Json) -> Json:
        """Return `values` with defaults filled in, except for defaults that the schema itself refuses."""
        if not self._has_defaults:
            return values
        filled = copy.deepcopy(values)
        added = list(self._fill_defaults(filled, self.as_written, ()))
        if self._validator.is_valid(filled):
            return filled
        if schema_walk.is_too_costly(filled, self.source):
            return values
        wrong = [tuple(error.instance_path) for error in self._validator.iter_errors(filled)]
        for path in added:
            if any(other[: len(path)] == path for other in wrong):
                del _parent(filled, path)[path[-1]]
        return filled if self._validator.is_valid(filled) else values

    def _certain(self, node: Any) -> Iterator[Json]:
        """Yield the branches of a part as it was written. Translating `nullable` makes a union, which has none."""
        return schema_walk.branches(node, self.as_written, certain=True)

    def _drop_misplaced_nulls(self, values: Json) -> list[ValidationError]:
        """Remove each property that is null but can't be, and return the errors that remain."""
        errors = list(self._validator.iter_errors(values))
        dropped: list[ValidationError] = []
        while nulls := list(_misplaced_nulls(errors)):
            for error in nulls:
                _parent(values, error.instance_path).pop(error.instance_path[-1], None)
            dropped += nulls
            errors = list(self._validator.iter_errors(values))
        return _restore_null_errors(errors, dropped)

    def _fill_defaults(self, value: Any, node: Any, path: tuple[str | int, ...]) -> Iterator[tuple[str | int, ...]]:
        """Add defaults to `value` in place, and yield the path of each one."""
        if isinstance(value, list):
            for branch in self._certain(node):
                if isinstance(branch.get("items"), dict) and "prefixItems" not in branch:
                    for index, item in enumerate(value):
                        yield from self._fill_defaults(item, branch["items"], (*path, index))
        elif isinstance(value, dict):
            for name, inner in schema_walk.properties(node, self.as_written, certain=True).items():
                if name in value:
                    yield from self._fill_defaults(value[name], inner, (*path, name))
                    continue
                defaults = [branch["default"] for branch in self._certain(inner) if "default" in branch]
                # Beside `nullable`, a null would clear a field that the model left alone.
                if defaults and not (defaults[0] is None and is_nullable(inner, self.as_written)):
                    value[name] = copy.deepcopy(defaults[0])
                    yield (*path, name)

    def _compile_names_validator(self) -> Any:
        """Compile a check of top-level names, if the schema names some properties and says nothing of others."""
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

    def _unknown_names(self, values: Json) -> list[str]:
        if self._names_validator is None or self._names_validator.is_valid(values):
            return []
        return [name for name in values if not self._names_validator.is_valid({name: None})]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}. For a default that means no limit, use None")


def _misplaced_nulls(errors: Iterable[ValidationError]) -> Iterator[ValidationError]:
    """Yield the errors about a null that was sent for a named property that can't be null."""
    for error in errors:
        path, route = error.instance_path, error.evaluation_path
        if error.instance is None and path and isinstance(path[-1], str):
            steps = [(a, str(b)) for a, b in pairwise(route)]
            if ("properties", path[-1]) in steps:
                yield error
        elif options := refusals.branch_errors(error):
            # The branch with the fewest other errors is probably the one that the model meant.
            nulls = [list(_misplaced_nulls(option)) for option in options]
            yield from min(zip(options, nulls, strict=True), key=lambda p: len(p[0]) - len(p[1]))[1]


def _restore_null_errors(errors: list[ValidationError], dropped: list[ValidationError]) -> list[ValidationError]:
    """Report a required property that was sent as null with its original error, and not as missing."""
    nulls = {tuple(error.instance_path): error for error in dropped}
    return [
        nulls.get((*e.instance_path, e.kind.as_dict()["property"]), e) if e.kind.name == "required" else e
        for e in errors
    ]


def _parent(values: Any, path: Path) -> Any:
    for key in path[:-1]:
        values = values[key]
    return values

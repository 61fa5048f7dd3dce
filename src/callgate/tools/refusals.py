"""Describe validation errors to the model. Each fault names the field, the rule and the value that was sent."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from jsonschema_rs import ValidationError

from callgate.errors import did_you_mean
from callgate.jsontext import dumps
from callgate.tools.arguments import Invalid, Path, format_path, printable
from callgate.tools.secrets import Secrets

VALUE_PLACEHOLDER = "the value"
"""What the validator writes in place of the offending value, which may be secret."""
_MAX_FAULTS = 40


def refuse(faults: Iterable[str]) -> Invalid:
    """Join the descriptions of faults into one error, for the caller to raise."""
    lines = list(islice(faults, _MAX_FAULTS + 1))
    if len(lines) > _MAX_FAULTS:
        lines[-1] = "and more"
    return Invalid("; ".join(dict.fromkeys(lines)))


def describe_fault(path: Path, rule: str, value: Any, secrets: Secrets) -> str:
    """Describe how the value at `path` breaks `rule`. Secret values are not quoted."""
    for depth, key in enumerate(path, 1):
        if secrets.is_secret(key) or path[0] in secrets.from_deps:
            return f"{format_path(path[:depth])}: {rule}"
    if not path:
        return rule
    return f"{format_path(path)}: {rule} (got {printable(dumps(secrets.mask(value)), 60)})"


def describe_unknown_field(path: Path, known: Iterable[str]) -> str:
    """Describe a field that the schema doesn't name, and suggest a known one that is spelt like it."""
    return f"{format_path(path)}: is not a known field.{did_you_mean(str(path[-1]), known)}".removesuffix(".")


def schema_faults(errors: Iterable[ValidationError], secrets: Secrets, known: Iterable[str]) -> Iterator[str]:
    """Describe each of the validator's errors. `known` holds the names of the top-level fields."""
    for error in errors:
        path, keyword = error.instance_path, error.kind.name
        if keyword == "required":
            yield f"{format_path([*path, error.kind.as_dict()['property']])}: is required"
        elif keyword in ("additionalProperties", "unevaluatedProperties"):
            for name in error.kind.as_dict()["unexpected"]:
                yield describe_unknown_field([*path, name], () if path else known)
        elif closest := _closest_branch_errors(error):
            yield from schema_faults(closest, secrets, known)
        else:
            yield describe_fault(path, _describe_rule(error), error.instance, secrets)


def branch_errors(error: ValidationError) -> list[list[ValidationError]]:
    """Return the errors of each branch of a failed `anyOf` or `oneOf`."""
    return error.kind.as_dict().get("context", []) if error.kind.name in ("anyOf", "oneOf") else []


def _closest_branch_errors(error: ValidationError) -> list[ValidationError]:
    """Return the errors of the branch that the model probably meant: the right type and tag, and fewest faults."""
    options = branch_errors(error)
    if not all(options):  # A `oneOf` failed because several branches matched.
        return []
    fitting = [errors for errors in options if not any(_is_type_mismatch(e, error) for e in errors)]
    return min(fitting, key=lambda es: (any(e.kind.name == "const" for e in es), len(es)), default=[])


def _is_type_mismatch(inner: ValidationError, outer: ValidationError) -> bool:
    return inner.kind.name == "type" and inner.instance_path == outer.instance_path


def _describe_rule(error: ValidationError) -> str:
    if error.kind.name == "enum":
        return f"must be one of {printable(dumps(error.kind.as_dict()['options']), 400)}"
    typed = [e for errors in branch_errors(error) for e in errors if _is_type_mismatch(e, error)]
    if error.kind.name == "type" or (typed and all(branch_errors(error))):
        names = [name for e in typed or [error] for name in e.kind.as_dict()["types"]]
        return f"must be of type {' or '.join(dict.fromkeys(names))}"
    return printable(error.message.removeprefix(f"{VALUE_PLACEHOLDER} "), 240)

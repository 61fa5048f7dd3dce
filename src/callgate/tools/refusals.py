"""Validation errors as a few lines that name the field, the rule and what came."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from jsonschema_rs import ValidationError

from callgate.errors import did_you_mean
from callgate.jsontext import dumps
from callgate.tools.arguments import Invalid, Path, place, printable
from callgate.tools.secrets import Secrets

SUBJECT = "the value"
"""What the validator writes in place of the offending value, which may be secret."""
_MAX_FAULTS = 40


def refuse(faults: Iterable[str]) -> Invalid:
    lines = list(islice(faults, _MAX_FAULTS + 1))
    if len(lines) > _MAX_FAULTS:
        lines[-1] = "and more"
    return Invalid("; ".join(dict.fromkeys(lines)))


def describe_fault(path: Path, rule: str, value: Any, secrets: Secrets) -> str:
    for depth, key in enumerate(path, 1):
        if secrets.covers(key):
            return f"{place(path[:depth])}: {rule}"
    if not path:
        return rule
    return f"{place(path)}: {rule} (got {printable(dumps(secrets.mask(value)), 60)})"


def unknown_field(path: Path, known: Iterable[str]) -> str:
    return f"{place(path)}: is not a known field.{did_you_mean(str(path[-1]), known)}".removesuffix(".")


def schema_faults(errors: Iterable[ValidationError], secrets: Secrets, known: Iterable[str]) -> Iterator[str]:
    for error in errors:
        path, keyword = error.instance_path, error.kind.name
        if keyword == "required":
            yield f"{place([*path, error.kind.as_dict()['property']])}: is required"
        elif keyword in ("additionalProperties", "unevaluatedProperties"):
            for name in error.kind.as_dict()["unexpected"]:
                yield unknown_field([*path, name], () if path else known)
        elif closest := _closest_branch(error):
            yield from schema_faults(closest, secrets, known)
        else:
            yield describe_fault(path, _rule(error), error.instance, secrets)


def alternatives(error: ValidationError) -> list[list[ValidationError]]:
    """Why each branch of a failed `anyOf` or `oneOf` failed."""
    return error.kind.as_dict().get("context", []) if error.kind.name in ("anyOf", "oneOf") else []


def _closest_branch(error: ValidationError) -> list[ValidationError]:
    """The branch that the model meant: of the right type and tag, and with the fewest faults."""
    options = alternatives(error)
    if not all(options):  # A `oneOf` that matched twice.
        return []
    fitting = [errors for errors in options if not any(_wrong_type(e, error) for e in errors)]
    return min(fitting, key=lambda es: (any(e.kind.name == "const" for e in es), len(es)), default=[])


def _wrong_type(inner: ValidationError, outer: ValidationError) -> bool:
    return inner.kind.name == "type" and inner.instance_path == outer.instance_path


def _rule(error: ValidationError) -> str:
    if error.kind.name == "enum":
        return f"must be one of {printable(dumps(error.kind.as_dict()['options']), 400)}"
    typed = [e for errors in alternatives(error) for e in errors if _wrong_type(e, error)]
    if error.kind.name == "type" or (typed and all(alternatives(error))):
        names = [name for e in typed or [error] for name in e.kind.as_dict()["types"]]
        return f"must be of type {' or '.join(dict.fromkeys(names))}"
    return printable(error.message.removeprefix(f"{SUBJECT} "), 240)

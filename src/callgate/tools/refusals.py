"""Describe validation errors to the model. Each fault names the field, the rule and the value that was sent."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
_TIME_EXAMPLES = {"date-time": "2030-01-31T09:30:00+01:00", "time": "09:30:00+01:00"}
_ENDS_WITHOUT_OFFSET = re.compile(r"(?:^|[Tt ])[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?$")


class _Fault(str):
    """The description of a fault. It keeps its path, so that it can be told again with other names."""

    path: Path
    rule: str

    def __new__(cls, path: Path, rule: str) -> "_Fault":
        fault = super().__new__(cls, f"{format_path(path)}: {rule}")
        fault.path, fault.rule = path, rule
        return fault


class _Refusal(Invalid):
    faults: Sequence[str] = ()


def refuse(faults: Iterable[str]) -> Invalid:
    """Join the descriptions of faults into one error, for the caller to raise."""
    lines = list(islice(faults, _MAX_FAULTS + 1))
    if len(lines) > _MAX_FAULTS:
        lines[-1] = "and more"
    error = _Refusal("; ".join(dict.fromkeys(lines)))
    error.faults = lines
    return error


def with_names(error: Invalid, names: Mapping[Any, str]) -> Invalid:
    """Return a refusal in which each property that `names` maps goes by its other name."""
    if not isinstance(error, _Refusal):
        return error
    return refuse(
        _Fault([names.get(key, key) for key in fault.path], fault.rule) if isinstance(fault, _Fault) else fault
        for fault in error.faults
    )


def describe_missing_field(path: Path) -> str:
    return _Fault(path, "is required")


def describe_fault(path: Path, rule: str, value: Any, secrets: Secrets) -> str:
    """Describe how the value at `path` breaks `rule`. Secret values are not quoted."""
    for depth, key in enumerate(path, 1):
        if secrets.is_secret(key) or path[0] in secrets.from_deps:
            return _Fault(path[:depth], rule)
    if not path:
        return rule
    return _Fault(path, f"{rule} (got {printable(dumps(secrets.mask(value)), 60)})")


def describe_unknown_field(path: Path, known: Iterable[str]) -> str:
    """Describe a field that the schema doesn't name, and suggest a known one that is spelt like it."""
    return _Fault(path, f"is not a known field.{did_you_mean(str(path[-1]), known)}".removesuffix("."))


def schema_faults(errors: Iterable[ValidationError], secrets: Secrets, known: Iterable[str]) -> Iterator[str]:
    """Describe each of the validator's errors. `known` holds the names of the top-level fields."""
    for error in errors:
        path, keyword = error.instance_path, error.kind.name
        if keyword == "required":
            yield describe_missing_field([*path, error.kind.as_dict()["property"]])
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
    if error.kind.name == "format" and (name := error.kind.as_dict()["format"]) in _TIME_EXAMPLES:
        lack = ": its time zone offset is missing" if _ENDS_WITHOUT_OFFSET.search(str(error.instance)[:60]) else ""
        return f'is not a "{name}"{lack}. Write it like {_TIME_EXAMPLES[name]}, with the offset that applies'
    typed = [e for errors in branch_errors(error) for e in errors if _is_type_mismatch(e, error)]
    if error.kind.name == "type" or (typed and all(branch_errors(error))):
        names = [name for e in typed or [error] for name in e.kind.as_dict()["types"]]
        return f"must be of type {' or '.join(dict.fromkeys(names))}"
    return printable(error.message.removeprefix(f"{VALUE_PLACEHOLDER} "), 240)

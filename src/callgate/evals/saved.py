"""Read a saved report, or say what is wrong with the file."""

import os
import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from callgate.characters import describe_lookalike
from callgate.errors import ConfigError
from callgate.evals.results import Report
from callgate.textfile import read_text

MAX_BYTES = 20_000_000


def read_report(path: str | os.PathLike[str]) -> Report:
    """Return the report that `callgate eval --save` wrote."""
    text = read_text(path, "report", max_bytes=MAX_BYTES)
    try:
        report = Report.model_validate_json(text)
    except ValidationError as error:
        cause = _describe(error.errors(include_input=False)[0], text)
    else:
        if report.results:
            return report
        cause = "holds no model's results."
    raise ConfigError(f"The report {path} {cause} Make one with `callgate eval --save FILE`.")


def _describe(fault: ErrorDetails, text: str) -> str:
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "json_invalid":
        return _describe_syntax(fault["ctx"]["error"], text)
    if not place:
        return "is JSON, but not an object."
    if place == "format" and fault["type"] == "missing":
        return 'is some other JSON: it has no "format".'
    if place == "format":
        return 'has a "format" other than 1. If a newer callgate saved it, upgrade this one.'
    return f"lacks {place!r:.200}." if fault["type"] == "missing" else f"has a wrong {place!r:.200}. {fault['msg']}."


def _describe_syntax(fault: str, text: str) -> str:
    if not text.strip():
        return "is empty."
    if text.lstrip().startswith("<"):
        return "is HTML or XML, as --html and --junit write. Only the JSON form can be read back."
    if fault.startswith("EOF"):
        return f"is cut off: {fault}."
    if re.search("^<<<<<<< ", text, re.MULTILINE):
        return "has the marks of a merge conflict."
    number = int(found[1]) if (found := re.search(r"line (\d+)", fault)) else 1
    return f"is not valid JSON: {fault}." + describe_lookalike(text.split("\n", number)[number - 1])

"""Bring what a tool's `facts` function gives into the one form that rules see and the ledger keeps."""

import dataclasses
import math
from decimal import Decimal
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from callgate.argument_limits import MAX_BYTES
from callgate.jsonsize import Trimmer
from callgate.tools.schema_walk import Json


def facts_as_json(facts: Any) -> Json:
    """Convert facts to JSON values. A time becomes text, and a decimal a number. Raise `ValueError` for bad ones."""
    if not hasattr(facts, "keys"):
        raise ValueError(f"facts must be a dict, not a {type(facts).__name__}")
    trimmer = Trimmer(MAX_BYTES)
    trimmed = trimmer.trim(dict(facts))
    if trimmer.is_cut or trimmer.has_iterators:
        raise ValueError(f"facts must be values, not iterators, and may have {MAX_BYTES:,} characters")
    values: Json = _convert(trimmed)
    return values


def _convert(value: Any) -> Any:
    if isinstance(value, float | Decimal):
        if not math.isfinite(value):  # Each comparison with NaN is false, so no rule would deny.
            raise ValueError("a number among the facts is not finite")
        return float(value)
    if type(value) is int and not -(2**63) <= value < 2**64:
        return str(value)  # CEL has no larger integers.
    if isinstance(value, BaseModel):
        return _convert(value.model_dump())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _convert(dataclasses.asdict(value))
    if hasattr(value, "keys"):
        return {str(_convert(key)): _convert(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_convert(item) for item in value]
    return value if type(value) in (str, int) else to_jsonable_python(value)

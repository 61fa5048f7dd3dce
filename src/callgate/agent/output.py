"""A final answer of a given type."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic_core import ValidationError

from callgate.errors import ConfigError
from callgate.jsontext import dumps
from callgate.tools import refusals
from callgate.tools.arguments import format_path, printable
from callgate.tools.schema import compile_schema
from callgate.tools.schema_walk import has_untagged_recursion, is_too_costly
from callgate.tools.secrets import Secrets
from callgate.user_code import HookTimeout, call_hook, seconds_until

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)


@lru_cache(maxsize=64)
def _adapter(output: Any) -> tuple["TypeAdapter[Any]", dict[str, Any]]:
    from pydantic import PydanticUserError, TypeAdapter

    try:
        adapter = TypeAdapter(output)
        return adapter, adapter.json_schema()
    except PydanticUserError as error:
        raise ConfigError(f"output must be a type that Pydantic can describe: {error.message}") from None


def schema_of(output: Any) -> dict[str, Any]:
    return _adapter(output)[1]


def instruction(schema: dict[str, Any]) -> str:
    return f"Give your final answer as one JSON value and nothing else. It must fit this JSON Schema: {dumps(schema)}"


def read(text: str, output: Any) -> Any:
    """Return the answer as an `output`, or raise Pydantic's `ValidationError`."""
    fenced = _FENCED.fullmatch(text.strip())
    return _adapter(output)[0].validate_json(fenced[1] if fenced else text)


async def find_fault(text: str, output: Any, schema: dict[str, Any], deadline: float) -> str | None:
    """Say what is wrong with an answer, or return None. The type's own validators run off the event loop."""
    try:
        fault: str | None = await call_hook(_fault, text, output, schema, seconds=seconds_until(deadline))
    except HookTimeout:
        return "it could not be checked in time"
    return fault


def _fault(text: str, output: Any, schema: dict[str, Any]) -> str | None:
    # A process that resumes without the type goes by the run's schema.
    known = output is not None and schema_of(output) == schema
    try:
        if has_untagged_recursion(schema) and is_too_costly(read(text, Any), schema, beyond_one_pass=True):
            return "it is too deeply nested for a type with alternatives"
        value = read(text, output if known else Any)
    except ValidationError as error:
        details = error.errors(include_url=False)
        faults = [f"{format_path(d['loc']) if d['loc'] else 'it'}: {printable(d['msg'], 240)}" for d in details]
    else:
        errors = () if known else compile_schema(schema).iter_errors(value)
        faults = list(refusals.schema_faults(errors, Secrets(), ()))
    return str(refusals.refuse(faults)) if faults else None

"""Give a call that is validated again the defaults that it got the first time, which its approver has seen.

A factory such as `uuid4` or `now` gives another value each time, and one that reads a setting may do so.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from callgate.jsontext import digest, dumps
from callgate.tools.arguments import Invalid
from callgate.tools.schema_walk import Json
from callgate.tools.tool import Arguments
from callgate.tools.values import Default, Path, Values, look_up


def differing(values: Json, stored: Json, *, with_derived: bool) -> dict[Path, Any]:
    """Return each value in `stored` for which a factory has made another in `values`.

    A derived default is one whose factory is given the other fields.
    """
    found = {}
    for path, default in _defaults(values).items():
        with suppress(LookupError):
            is_wanted = with_derived or not default.field.schema.get("default_factory_takes_data")
            if is_wanted and digest(earlier := look_up(stored, path)) != digest(default.value):
                found[path] = earlier
    return found


def unseen(values: Json, stored: Json) -> set[str]:
    """Return the arguments that hold a factory's value which `stored` lacks, or has otherwise."""

    def is_stored(path: Path, default: Default) -> bool:
        with suppress(LookupError):
            return digest(look_up(stored, path)) == digest(default.value)
        return False

    return {str(path[0]) for path, default in _defaults(values).items() if not is_stored(path, default)}


def restore(
    fresh: Arguments, wanted: dict[Path, Any], validate: Callable[[Json], Any], read: Callable[[Any, Json], Json]
) -> Arguments:
    """Put the `wanted` values in place of the fresh defaults, as far as that can be done.

    The values of the result are read from its payload, so a default that can't be restored shows as a change.
    """
    first, payload, sent = fresh.values, fresh.payload, fresh.sent
    assert isinstance(first, Values) and sent is not None
    # They go through validation, so that whatever a validator derives from them follows.
    with suppress(Invalid, LookupError):
        again = validate(_with_values(sent, wanted, first))
        for path, model in _models(read(again, sent)).items():
            if path in first.models:  # To the function they are still defaults.
                model.model_fields_set.intersection_update(first.models[path].model_fields_set)
        if _defaults(read(again, sent)).keys() >= wanted.keys():
            payload = again
    # But Pydantic spares a default its field's own validators and constraints, which may have changed or refused it.
    for path, default in _defaults(read(payload, sent)).items():
        if path in wanted and digest(wanted[path]) != digest(default.value):
            _overwrite(default, wanted[path])
    return Arguments(read(payload, sent), payload, sent)


def _models(values: Json) -> dict[Path, Any]:
    return values.models if isinstance(values, Values) else {}


def _defaults(values: Json) -> dict[Path, Default]:
    return values.defaults if isinstance(values, Values) else {}


def _with_values(sent: Json, wanted: dict[Path, Any], fresh: Json) -> Json:
    """Copy the arguments with the wanted values added. One inside an object that was left out brings that object."""
    whole, given = copy.deepcopy(fresh), copy.deepcopy(sent)
    for path, value in wanted.items():
        look_up(whole, path[:-1])[path[-1]] = value
    for path in wanted:
        for depth, key in enumerate(path):
            if isinstance(parent := look_up(given, path[:depth]), dict) and key not in parent:
                parent[key] = look_up(whole, path[: depth + 1])
    return given


def _overwrite(default: Default, stored: Any) -> None:
    """Set a field to a stored value, in the type that it has now."""
    owner, name = default.owner, default.field.name
    present = owner[name] if isinstance(owner, dict) else getattr(owner, name)
    with suppress(ValueError, PydanticUserError):
        value = TypeAdapter(_type_of(present)).validate_json(dumps(stored))
        if isinstance(owner, dict):
            owner[name] = value
        else:
            object.__setattr__(owner, name, value)  # The class may be frozen.


def _type_of(value: Any) -> Any:
    """Return a value's type, with that of its items, so that a list of UUIDs doesn't come back as one of strings."""
    kind: Any = type(value)
    if kind in (list, set, frozenset, tuple) and value:
        item = _type_of(next(iter(value)))
        return kind[item, ...] if kind is tuple else kind[item]
    return kind

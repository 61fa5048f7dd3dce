"""Read validated arguments back as JSON, so that rules, keys, masks and approvers see what the function gets.

The values come from the very objects that the function is given, under the names in its schema. No serialiser of the
application's runs, because one could hide a field or change it.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Container, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from callgate.jsontext import dumps
from callgate.tools.arguments import Invalid, int_if_whole, printable
from callgate.tools.fields import Field, Place
from callgate.tools.schema_walk import Json

T = TypeVar("T")
Path = tuple[str | int, ...]

_TOO_LONG = 10**4300  # Python writes no integer from here on as text.
_UNKNOWN: Any = object()
"""Stands for what was sent where nothing was, or where a validator has changed its shape."""
_ANYWHERE = Place([], {}, {})


class Default(NamedTuple):
    """A value that a `default_factory` made. Another call of the factory may give another, as `uuid4` does."""

    value: Any
    owner: Any
    field: Field


class _Null(NamedTuple):
    """None in a model's field whose default is None. With `exclude_unset`, it matters whether it was sent."""

    was_sent: bool


class Values(dict[str, Any]):
    """A call's arguments, with what their JSON doesn't tell. A copy is a plain dict."""

    def __init__(self) -> None:
        self.defaults: dict[Path, Default] = {}
        self.unset: list[Path] = []
        """The fields that are None because they were left out."""
        self.cleared: list[Path] = []
        """The fields that could have been left out, and were sent as null."""
        self.models: dict[Path, BaseModel] = {}
        self.secret_names: set[str] = set()
        """The fields that hold a value such as a `SecretStr`, which a validator or a factory may have made."""
        self.stable: Json = {}
        """The arguments without what factories made. These are the same each time that a call is validated."""
        self.sent: Json | None = None
        """The arguments as they came, where `stable` may not be enough to tell two calls apart."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def without_unset(self, names: Container[Any] | None = None) -> Json:
        """Return the arguments without the fields that are None because they were left out, or without the named."""
        paths = [path for path in self.unset if names is None or path[-1] in names]
        kept: Json = _plain(self, (), Values(), with_defaults=True) if paths else self
        for path in paths:
            del look_up(kept, path[:-1])[path[-1]]
        return kept


class _Model(NamedTuple):
    members: Json
    model: BaseModel


def read_values(payload: BaseModel, place: Place, sent: Json, *, is_users_model: bool, has_hooks: bool) -> Json:
    """Return the JSON form of validated arguments: a `Values`, unless plain JSON tells all."""
    reader = _Reader(None if is_users_model else payload)
    marked = reader.read(payload, place, sent)
    if not reader.has_marks:
        return marked  # type: ignore[no-any-return]
    values = Values()
    values.update(_plain(marked, (), values, with_defaults=True))
    values.stable = _plain(marked, (), Values(), with_defaults=False) if values.defaults else dict(values)
    values.secret_names = reader.secret_names
    values.sent = sent if reader.relies_on_sent and has_hooks else None
    return values


def read_iterables(value: T) -> T:
    """Put a list in the place of each `Iterable`, whose items Pydantic would validate only once the function runs."""
    found: Any = value
    if type(value).__name__ == "ValidatorIterator":
        found = list(found)
    if isinstance(found, BaseModel):
        read_iterables(vars(found))
    elif dataclasses.is_dataclass(found) and not isinstance(found, type):
        for name in (field.name for field in dataclasses.fields(found) if hasattr(found, field.name)):
            object.__setattr__(found, name, read_iterables(getattr(found, name)))  # The class may be frozen.
    elif isinstance(found, dict | list):
        for key in list(found) if isinstance(found, dict) else range(len(found)):
            found[key] = read_iterables(found[key])
    elif type(found) is tuple:
        found = tuple(map(read_iterables, found))
    return found  # type: ignore[no-any-return]


def to_json_value(value: Any) -> Any:
    """Return the JSON form of any value, with the fields of a Pydantic model under the names in its schema."""
    return _plain(_Reader(None).read(value, _ANYWHERE, _UNKNOWN), (), Values(), with_defaults=True)


def stable_values(values: Json) -> Json:
    """Return a call's arguments without the defaults that factories made."""
    return values.stable if isinstance(values, Values) else values


def look_up(value: Any, path: Path) -> Any:
    """Return the part of a JSON value at `path`. Raise `LookupError` if it has none."""
    for key in path:
        if type(value) not in ((list,) if isinstance(key, int) else (dict, Values)):
            raise LookupError(key)
        value = value[key]
    return value


class _Reader:
    """Turns validated values into JSON, with a `Default`, a `_Null` or a `_Model` wherever there is more to know."""

    def __init__(self, parameters: BaseModel | None) -> None:
        self._parameters = parameters  # The function gets this model's fields, and never the model.
        self.has_marks = False
        self.relies_on_sent = False
        self.secret_names: set[str] = set()
        self._has_loose_secret = False

    def read(self, value: Any, place: Place, sent: Any) -> Any:
        if isinstance(value, int) and abs(value) >= _TOO_LONG:
            raise Invalid("they give an integer of over 4,300 digits")
        if value is None or type(value) in (str, int, bool):
            return value
        if isinstance(value, float):
            if not math.isfinite(value):  # A validator has made it, or it was inside a `Json` string.
                raise Invalid("they give NaN or infinity, and each number must be finite")
            return int_if_whole(value)
        if isinstance(value, Decimal):
            return _decimal_to_json(value)
        if isinstance(value, BaseModel):
            return self._read_model(value, place, sent)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._read_dataclass(value, place, sent)
        if isinstance(value, Mapping):
            fields = place.dict_fields
            extras = {key: item for key, item in value.items() if key not in fields}
            return self._read_object(
                value, {k: v for k, v in value.items() if k in fields}, fields, extras, place, sent
            )
        if isinstance(value, list | tuple | deque):
            is_aligned = isinstance(sent, list) and len(sent) == len(value)
            return [self.read(item, place, sent[index] if is_aligned else _UNKNOWN) for index, item in enumerate(value)]
        if isinstance(value, set | frozenset):
            items = [self.read(item, place, _UNKNOWN) for item in value]
            return sorted(items, key=lambda item: dumps(_plain(item, (), Values(), with_defaults=False)))
        if hasattr(value, "get_secret_value"):
            revealed = self.read(value.get_secret_value(), place, sent)
            self.has_marks = self._has_loose_secret = True
            return revealed
        try:
            if not isinstance(value, Iterator):  # Reading one would leave nothing for the function.
                return to_jsonable_python(value)
        except ValueError:
            pass
        if sent is not _UNKNOWN:  # It has no JSON form, so what it was made from stands for it.
            return sent
        self.has_marks = self.relies_on_sent = True
        return type(value).__name__

    def _read_model(self, model: BaseModel, place: Place, sent: Any) -> Any:
        if model.__pydantic_root_model__:
            return self.read(vars(model)["root"], place, sent)
        if (fields := place.fields_of(type(model))) is None:  # A validator or a default has put it here.
            place = Place.of(type(model))
            fields = place.fields_of(type(model)) or {}
        own = {name: item for name, item in vars(model).items() if name in fields}
        members = self._read_object(model, own, fields, model.model_extra or {}, place, sent)
        if model is self._parameters:
            return members
        for name, item in own.items():
            if item is None and fields[name].defaults_to_none:
                members[fields[name].shown] = _Null(name in model.model_fields_set)
        self.has_marks = True
        return _Model(members, model)

    def _read_dataclass(self, value: Any, place: Place, sent: Any) -> Json:
        fields = place.fields_of(type(value)) or {}
        own = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
        extras = {name: own.pop(name) for name in list(own) if name not in fields}
        if isinstance(sent, dict):
            # An `InitVar` goes to `__post_init__`, and is not kept.
            own |= {
                name: sent[field.shown] for name, field in fields.items() if name not in own and field.shown in sent
            }
            extras |= {name: item for name, item in getattr(value, "__dict__", {}).items() if name in sent.keys() - own}
        return self._read_object(value, own, fields, extras, place, sent)

    def _read_object(
        self, owner: Any, own: Json, fields: Mapping[str, Field], extras: Mapping[Any, Any], place: Place, sent: Any
    ) -> Json:
        given = sent if isinstance(sent, dict) else {}
        members = {}
        taken = {alias for name in own for alias in fields[name].aliases} if extras else ()
        for key, item in extras.items():
            name = key if type(key) is str else str(to_json_value(key))
            if name in taken and name in given and not isinstance(owner, Mapping):
                raise _second_name(name)
            members[name] = self._read_member(name, item, place.rest, given)
        for name, item in own.items():
            field = fields[name]
            if field.shown in members:
                raise _second_name(field.shown)
            value = self._read_member(field.shown, item, field.place, given)
            if field.default_may_vary and self._is_default(owner, field, sent):
                value, self.has_marks = Default(value, owner, field), True
            members[field.shown] = value
        return members

    def _read_member(self, name: str, value: Any, place: Place, sent: Json) -> Any:
        outer, self._has_loose_secret = self._has_loose_secret, False
        member = self.read(value, place, sent.get(name, _UNKNOWN))
        if self._has_loose_secret:  # No field further in has taken it.
            self.secret_names.add(name)
        self._has_loose_secret = outer
        return member

    def _is_default(self, owner: Any, field: Field, sent: Any) -> bool:
        if isinstance(owner, BaseModel):
            return field.name not in owner.model_fields_set
        # Only what was sent tells which fields were given, and a validator may have reordered that.
        if isinstance(sent, dict) and not field.aliases.isdisjoint(sent):
            return False
        self.relies_on_sent = True
        return True


def _plain(marked: Any, path: Path, found: Values, *, with_defaults: bool) -> Any:
    """Copy a value without its marks, and note in `found` where they were."""
    if isinstance(marked, _Model):
        found.models[path], marked = marked.model, marked.members
    if isinstance(marked, dict):
        kept = (each for each in marked.items() if with_defaults or not isinstance(each[1], Default))
        return {name: _plain(item, (*path, name), found, with_defaults=with_defaults) for name, item in kept}
    if isinstance(marked, list):
        return [_plain(item, (*path, index), found, with_defaults=with_defaults) for index, item in enumerate(marked)]
    if isinstance(marked, Default):
        inside = Values()
        found.defaults[path] = marked._replace(value=_plain(marked.value, path, inside, with_defaults=True))
        found.models |= inside.models
        return found.defaults[path].value
    if isinstance(marked, _Null):
        (found.cleared if marked.was_sent else found.unset).append(path)
        return None
    return marked


def _second_name(name: str) -> Invalid:
    """Refuse an extra property that `model_dump()` would put in the place of a field."""
    return Invalid(f"{printable(name, 60)}: is a second name for a field. Send that once, under its name in the schema")


def _decimal_to_json(number: Decimal) -> int | float | str:
    """Return a decimal as a number if a float holds it exactly, and else as its digits."""
    if Decimal(repr(near := float(number))) == number:
        return int(number) if isinstance(int_if_whole(near), int) else near
    digits = str(number)
    return digits.rstrip("0").rstrip(".") if "." in digits and "E" not in digits else digits

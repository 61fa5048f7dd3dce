"""Build a JSON object from the deltas of a stream."""

from typing import Any

from callgate.models.payload import Unparsed, as_text, load
from callgate.models.size import ValueCount, has_too_many_values
from callgate.models.wire import Item

_VALUES_IN_ONE = 10  # An empty PartialObject takes the memory of about this many values.


class PartialObject:
    """A JSON object whose fields arrive in several events."""

    def __init__(self, count: ValueCount) -> None:
        count.add(_VALUES_IN_ONE)
        self.fields: Item = {}
        self._count = count
        self._texts: dict[str, list[str]] = {}

    def append_text(self, key: str, text: str) -> None:
        self._texts.setdefault(key, []).append(text)

    def extend_list(self, key: str, values: list[Any]) -> None:
        if not isinstance(self.fields.get(key), list):
            self.fields[key] = []
        self._count.add_value(values)
        self.fields[key] += values

    def merge(self, key: str, value: Any) -> None:
        """Set a field. Objects are merged, and an empty value never replaces an earlier one."""
        if key not in self.fields or (isinstance(value, dict | list) and value != self.fields[key]):
            self._count.add_value(value)
        if isinstance(value, dict) and isinstance(self.fields.get(key), dict):
            self.fields[key].update(value)
        elif value or key not in self.fields:
            self.fields[key] = value

    def assemble(self) -> Item:
        """Return the object as it stands, with the parts of each text joined."""
        joined = {key: join_text([as_text(self.fields.get(key)), *parts]) for key, parts in self._texts.items()}
        return {**self.fields, **joined}


def join_text(parts: list[str]) -> str:
    # A server may split a surrogate pair between two events. A round trip through UTF-16 joins the halves.
    return "".join(parts).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def parse_streamed_json(text: str) -> Any:
    """Parse the JSON that a stream delivered in parts. Text that isn't JSON, or is too large, stays `Unparsed`."""
    data = text.encode(errors="surrogatepass")
    try:
        return Unparsed(text) if has_too_many_values(data) else load(data)
    except ValueError:
        return Unparsed(text)

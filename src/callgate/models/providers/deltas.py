"""Build a JSON object from the deltas of a stream."""

from typing import Any

from callgate.models.payload import Unparsed, as_text, load
from callgate.models.wire import Item


class PartialObject:
    """A JSON object whose fields arrive in several events."""

    def __init__(self) -> None:
        self.fields: Item = {}
        self._texts: dict[str, list[str]] = {}

    def append_text(self, key: str, text: str) -> None:
        self._texts.setdefault(key, []).append(text)

    def extend_list(self, key: str, values: list[Any]) -> None:
        if not isinstance(self.fields.get(key), list):
            self.fields[key] = []
        self.fields[key] += values

    def merge(self, key: str, value: Any) -> None:
        """Set a field. Objects are merged, and an empty value never replaces an earlier one."""
        if isinstance(value, dict) and isinstance(self.fields.get(key), dict):
            self.fields[key] = {**self.fields[key], **value}
        elif value or key not in self.fields:
            self.fields[key] = value

    def assemble(self) -> Item:
        """Return the object as it stands, with the parts of each text joined."""
        joined = {key: _join_text([as_text(self.fields.get(key)), *parts]) for key, parts in self._texts.items()}
        return {**self.fields, **joined}


def _join_text(parts: list[str]) -> str:
    # A server may split a surrogate pair between two events. A round trip through UTF-16 joins the halves.
    return "".join(parts).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def parse_streamed_json(text: str) -> Any:
    """Parse the JSON that a stream delivered in parts. Text that isn't JSON comes back as `Unparsed`."""
    try:
        return load(text.encode(errors="surrogatepass"))
    except ValueError:
        return Unparsed(text)

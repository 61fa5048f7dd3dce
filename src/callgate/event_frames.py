"""Writing one frame of a `text/event-stream`."""

from typing import Any

from callgate.jsontext import dumps

_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}
"""JSON leaves these as they are, and some readers split lines at them."""


def event_frame(name: str, event_id: str | None, data: dict[str, Any], *, retry_seconds: int | None = None) -> str:
    """Return a frame with the event's name first and its data last, where readers that split by hand expect them."""
    retry = None if retry_seconds is None else retry_seconds * 1000
    fields = {"event": name, "id": event_id, "retry": retry, "data": dumps(data).translate(_LINE_BREAKS)}
    return "".join(f"{field}: {value}\n" for field, value in fields.items() if value is not None) + "\n"

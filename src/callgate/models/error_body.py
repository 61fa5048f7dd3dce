"""Read what an error's body and headers say, in the shapes that providers and gateways give them."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from callgate.jsontext import dumps
from callgate.models.payload import as_count, as_object, as_objects, as_text, load
from callgate.models.wire import Item

MAX_ERROR_BYTES = 2**16


class ErrorBody(NamedTuple):
    message: str
    codes: list[str]
    status: int
    """The HTTP status that the body names, or 0."""
    retry_after: float | None
    has_failed_generation: bool
    """Whether the body quotes the model's output as the cause."""


def parse_error(data: bytes) -> Item:
    data = data[:MAX_ERROR_BYTES]
    try:
        body = load(data)
    except ValueError:
        body = data.decode(errors="backslashreplace")
    if isinstance(body, list) and body:  # Gemini wraps its error in a list.
        body = body[0]
    return {"message": body} if isinstance(body, str) else as_object(body)


def read_error(body: Item) -> ErrorBody:
    """Read an error, together with any that a gateway such as OpenRouter got from the provider behind it."""
    own = _read_one(body)
    raw = as_object(_error_in(body).get("metadata")).get("raw")
    if not raw:
        return own
    text = raw if isinstance(raw, str) else dumps(raw)
    inner = _read_one(parse_error(text.encode(errors="backslashreplace")))
    return ErrorBody(
        f"{own.message}: {text}" if own.message else text,
        own.codes + inner.codes,
        own.status or inner.status,
        inner.retry_after if own.retry_after is None else own.retry_after,
        own.has_failed_generation or inner.has_failed_generation,
    )


def _error_in(body: Item) -> Item:
    return as_object(body.get("error")) or next(iter(as_objects(body.get("errors"))), body)


def _read_one(body: Item) -> ErrorBody:
    error = _error_in(body)
    messages = (error.get("message"), body.get("error"), body.get("detail"), error.get("Message"))
    codes = (as_object(error.get("details")).get("error_code"), error.get("code"), error.get("type"))
    return ErrorBody(
        next(filter(None, map(_message_text, messages)), ""),
        [code for code in codes if isinstance(code, str) and code not in ("", "error")],
        next(filter(None, (_status(error.get(key)) for key in ("status_code", "code", "status"))), 0),
        _retry_delay(as_objects(error.get("details"))),
        error.get("failed_generation") is not None,
    )


def _status(code: Any) -> int:
    """Read an HTTP status, which some gateways give as text. Other numbers are a provider's own codes."""
    return int(code) if isinstance(code, int | str) and re.fullmatch("[45][0-9][0-9]", str(code)) else 0


def _message_text(message: Any) -> str:
    """Return a message as text. Servers built on FastAPI give a list of faults, each with its place."""
    faults = as_objects(as_object(message).get("detail", message))
    return as_text(message) or "; ".join(f"{dumps(each.get('loc'))}: {as_text(each.get('msg'))}" for each in faults)


def _retry_delay(details: list[Item]) -> float | None:
    """Read the wait in Google's `RetryInfo`, which is text such as "1.5s", or seconds and nanoseconds."""
    delay = next((each["retryDelay"] for each in details if "retryDelay" in each), None)
    if isinstance(delay, dict):
        return (_seconds(delay.get("seconds")) or 0) + as_count(delay.get("nanos")) / 1e9
    return _seconds(as_text(delay).removesuffix("s"))


def wait_in_headers(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that the headers ask us to wait, or None if they don't say."""
    if (milliseconds := _seconds(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if (seconds := _seconds(asked := headers.get("retry-after", ""))) is not None:
        return seconds
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0.0)
    return None


def _seconds(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(seconds := float(value)):
            return max(seconds, 0.0)
    return None

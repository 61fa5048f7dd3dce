"""Posting notices to the application's own URL, as Standard Webhooks describes it."""

import asyncio
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from callgate import http
from callgate.errors import ConfigError
from callgate.jsontext import digest, dumps
from callgate.ledger import exports
from callgate.ledger.outbox import Notice, type_of
from callgate.notices.receiver import Failure, Outcome, identify
from callgate.tools.endpoint import Endpoint

_HOUR = 3600
_WAITS = (1, 5, 30, 120, 600, 1800, *(hours * _HOUR for hours in (2, 5, 10, 14, 20, 24)))
_SECONDS = 15.0
_LONGEST_RETRY_AFTER = 24 * _HOUR
_OVERLOADED = (429, 502, 504)


class Webhook:
    """Where to post events, and the Standard Webhooks secret to sign them with.

    `waits` are the seconds before each further attempt. Each is lengthened at random by up to a fifth.
    """

    def __init__(self, url: str, secret: str, *, waits: tuple[float, ...] = _WAITS) -> None:
        self.endpoint = Endpoint(url, secret)
        self.waits = tuple(waits) if isinstance(waits, Iterable) else (-1,)
        if not all(isinstance(wait, int | float) and 0 <= wait < math.inf for wait in self.waits):
            raise ConfigError("waits must be the seconds before each further attempt, such as (5, 60, 600).")


class WebhookReceiver:
    at_once = 16
    roles = frozenset[str]()

    def __init__(self, webhook: Webhook) -> None:
        self._endpoint, self.waits = webhook.endpoint, webhook.waits
        self.id, self.name = identify("webhook", webhook.endpoint.url)  # A new secret makes no new receiver.

    async def send(self, notice: Notice, public_url: str | None) -> Outcome | Failure:
        event, session = notice.event, await http.session()
        data = exports.as_dict(event)
        del data["id"]  # It is no part of the webhook's format.
        body = dumps({"type": type_of(event), "timestamp": data["time"], "data": data}).encode()
        message_id = f"msg_{digest([event.run_id, event.position])}"
        async with asyncio.timeout(_SECONDS), self._endpoint.post(session, message_id, body) as response:
            if 200 <= (status := response.status) < 300:
                return Outcome.DELIVERED
            retry_after = min(_seconds_in(response.headers.get("Retry-After", "")), _LONGEST_RETRY_AFTER)
            return Failure(f"HTTP {status}", status in _OVERLOADED, retry_after, is_gone=status == 410)


def _seconds_in(retry_after: str) -> float:
    """Read a Retry-After header, which holds seconds or a date. Return 0 for anything else."""
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(retry_after):
            return max(mktime_tz(date) - time.time(), 0)
    return 0

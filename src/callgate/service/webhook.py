"""Telling the application, at a URL of its own, that a person is needed."""

import asyncio
import logging

from callgate import http
from callgate.jsontext import digest, dumps
from callgate.ledger import exports
from callgate.ledger.rows import EventRow
from callgate.tools.endpoint import Endpoint

log = logging.getLogger("callgate")
_SECONDS = 10.0
_AT_ONCE = 16
_MOST_OWED = 10_000


def type_of(event: EventRow) -> str | None:
    """What the application is told an audit event is, if it is told at all."""
    if event.kind == "call" and event.outcome in ("waiting", "unknown"):
        return f"call.{event.outcome}"
    return "alert.raised" if event.kind == "alert" else None


class Webhook:
    """Where to post events, and the Standard Webhooks secret to sign them with.

    `waits` are the seconds before each further attempt.
    """

    def __init__(self, url: str, secret: str, *, waits: tuple[float, ...] = (1, 5, 30, 120, 600, 1800)) -> None:
        self.endpoint = Endpoint(url, secret)
        self.waits = waits


class Courier:
    """Delivers events from one event loop. What it still owes is in memory only."""

    def __init__(self, webhook: Webhook) -> None:
        self._webhook = webhook
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self.owed: set[asyncio.Task[None]] = set()

    def send(self, event: EventRow) -> None:
        if len(self.owed) >= _MOST_OWED:
            log.error("The webhook is %d events behind, so one of run %s was dropped.", _MOST_OWED, event.run_id)
            return
        task = asyncio.create_task(self._deliver(event))
        self.owed.add(task)
        task.add_done_callback(self.owed.discard)

    async def _deliver(self, event: EventRow) -> None:
        data = exports.as_dict(event)
        del data["id"]  # The database numbers an event only as it stores it.
        body = dumps({"type": type_of(event), "timestamp": data["time"], "data": data}).encode()
        message_id = f"msg_{digest([event.run_id, event.position])}"
        for wait in (0, *self._webhook.waits):
            await asyncio.sleep(wait)
            async with self._slots:
                if not (fault := await self._post(message_id, body)):
                    return
            log.warning("The webhook did not take %s: %s.", message_id, fault)
        log.error("Gave up telling the webhook of %s in run %s.", type_of(event), event.run_id)

    async def _post(self, message_id: str, body: bytes) -> str | None:
        import aiohttp

        session = await http.session()
        try:
            async with asyncio.timeout(_SECONDS), self._webhook.endpoint.post(session, message_id, body) as response:
                return None if 200 <= response.status < 300 else f"HTTP {response.status}"
        except (aiohttp.ClientError, OSError) as error:
            return type(error).__name__

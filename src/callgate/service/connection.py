"""A time limit on the part of a request that Uvicorn reads before the app sees it. Uvicorn has none."""

import asyncio
from typing import Any

import h11
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.h11_impl import H11Protocol

from callgate.jsontext import dumps
from callgate.service import problems

HEADER_SECONDS = 10


class Connection(H11Protocol):
    """Closes a connection whose headers are late, or that still sends the body of a request that was refused."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._set_timer(is_waiting=True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._set_timer(is_waiting=self._has_part_of_request())

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._set_timer(is_waiting=self._has_part_of_request())

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_timer(is_waiting=False)
        super().connection_lost(exc)

    def _has_part_of_request(self) -> bool:
        """Tell whether we wait for the client, with neither the app nor the keep-alive time-out to bound that."""
        if self.conn.their_state is h11.IDLE:
            return self.timeout_keep_alive_task is None or bool(self.conn.trailing_data[0])
        return self.conn.their_state is h11.SEND_BODY and self.conn.our_state is h11.DONE

    def _set_timer(self, *, is_waiting: bool) -> None:
        if is_waiting:  # More bytes don't start it anew, or one a second would hold the connection for good.
            self._timer = self._timer or self.loop.call_later(HEADER_SECONDS, self._give_up)
        elif self._timer:
            self._timer.cancel()
            self._timer = None

    def _give_up(self) -> None:
        if self.conn.our_state is h11.IDLE and self.conn.trailing_data[0] and not self.transport.is_closing():
            late = HTTPException(408, f"The request's headers took more than {HEADER_SECONDS} s to arrive.")
            body = dumps(problems.describe(late)).encode()
            headers = {"content-type": problems.MEDIA_TYPE, "content-length": str(len(body)), "connection": "close"}
            start = h11.Response(status_code=408, reason="Request Timeout", headers=list(headers.items()))
            for event in (start, h11.Data(data=body), h11.EndOfMessage()):
                self.transport.write(self.conn.send(event) or b"")
        self.transport.close()

"""The app on a socket, under Uvicorn."""

import logging
import os
import socket
from collections.abc import Awaitable, Callable
from ipaddress import ip_address
from typing import Any

from callgate import logtext
from callgate.blocking import in_thread
from callgate.errors import ConfigError, needs_extra

with needs_extra("serve"):
    import uvicorn

    from callgate.service.connection import Connection

_BACKLOG = 2048
_RESPONSE_SECONDS = 10
"""How long a shutdown waits for clients to take their responses, once the work has stopped."""


def listen(host: str, port: int) -> socket.socket:
    """Bound before the server starts, so that its address is known and a taken port is one clear line."""
    try:
        # An empty host would mean every address, which nobody should get from an unset variable.
        family, *_, address = socket.getaddrinfo(host or "127.0.0.1", port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(f"Can't listen on {host}:{port}: {cause}. Choose another with --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own.
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def reachable_url_of(listener: socket.socket) -> str:
    """Return the listener's URL, with this machine's name in place of an address that stands for all."""
    host, port = listener.getsockname()[:2]
    return f"http://{socket.gethostname()}:{port}" if ip_address(host).is_unspecified else url_of(listener)


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def run(
    app: Any,
    listener: socket.socket,
    root_path: str = "",
    stop_work: Callable[[], Awaitable[None]] | None = None,
    close: Callable[[], object] = bool,
) -> None:
    """Serve until a signal comes, and then until `stop_work` has returned. A second signal ends the process.

    `close` comes last. Uvicorn ends the process with the SIGTERM that it got, so our caller can't do that itself.
    """
    config = uvicorn.Config(
        app,
        root_path=root_path.rstrip("/"),
        proxy_headers=False,  # The service decides whom to believe.
        server_header=False,
        access_log=False,
        log_config=None,
        http=Connection,
        ws="none",
        timeout_keep_alive=75,  # Longer than a proxy's own, or it would send into a closing connection.
        timeout_graceful_shutdown=_RESPONSE_SECONDS,
    )
    logging.getLogger("uvicorn.error").addFilter(logtext.clean_record)  # It logs a handler's exception itself.
    _Server(config, stop_work, close).run([listener])


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, stop_work: Callable[[], Awaitable[None]] | None, close: Callable[[], object]
    ) -> None:
        super().__init__(config)
        self._stop_work, self._close = stop_work, close

    def handle_exit(self, sig: int, frame: Any) -> None:
        if self.should_exit:  # An exception would not do: unwinding waits for the writes too.
            os._exit(128 + sig)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop the work before the requests, so that each of those can still say what became of its write."""
        for server in self.servers:
            server.close()
        if self._stop_work:
            await self._stop_work()
        await super().shutdown(sockets)
        await in_thread(self._close)

"""What the API and the console share."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Any

from starlette.requests import Request

from callgate.durations import Duration
from callgate.errors import ConfigError
from callgate.files import MAX_FILE_BYTES
from callgate.notices import Webhook
from callgate.service.applications import Applications, Served
from callgate.service.limits import RateLimiter
from callgate.service.oauth import OAuth
from callgate.service.resource_server import ResourceServer
from callgate.service.worker import Worker


class Service:
    def __init__(
        self,
        app: Served,
        *,
        identify: Callable[[Request], Any] | None,
        user_header: str | None,
        roles_header: str | None,
        tenant_header: str | None,
        trusted_proxies: Iterable[str],
        oauth: OAuth | None,
        mcp_hold: Duration | None,
        notify: str | Iterable[str],
        webhook: Webhook | None,
        public_url: str | None,
        max_body: int,
        max_upload: int,
        rate_limit: int,
    ) -> None:
        self.apps = Applications(app)
        # The first application's. `/mcp` offers this gate, and any work that needs no tool or policy may use it.
        self.agent = next(iter(self.apps.agents.values()), None)
        self.gate, self.runtime = self.apps.gates[0], self.apps.runtimes[0]
        self.ledger = self.runtime.ledger
        self.identify, self.mcp_hold = identify, mcp_hold
        self.user_header, self.roles_header, self.tenant_header = user_header, roles_header, tenant_header
        listed = [trusted_proxies] if isinstance(trusted_proxies, str) else trusted_proxies
        self.trusted_proxies = [_network(text) for text in listed]
        if user_header and not self.trusted_proxies:
            raise ConfigError("Anyone can send a user header. Name the proxy that sets it as a trusted proxy.")
        if (roles_header or tenant_header) and not user_header:
            raise ConfigError("A roles or tenant header needs a user header too.")
        for name, value in (("max_body", max_body), ("rate_limit", rate_limit)):
            if type(value) is not int or value < 1:
                raise ConfigError(f"{name} must be a whole number above 0, not {value!r}.")
        if type(max_upload) is not int or not 0 <= max_upload <= MAX_FILE_BYTES:
            raise ConfigError(f"max_upload must be a whole number from 0 to {MAX_FILE_BYTES:,}, not {max_upload!r}.")
        self.audience = self.apps.audience.including(notify, webhook, public_url)
        self.resource_server = None if oauth is None else ResourceServer(oauth, self.audience.public_url)
        self.audience.register(self.ledger)
        self.max_body, self.max_upload = max_body, max_upload
        self.limiter = RateLimiter(rate_limit)
        self.worker = Worker(self.apps, self.audience)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Do the background work for the app's lifespan, and at its end let the running writes finish."""
        self.worker.is_stopping = False
        self.worker.start()
        try:
            yield
        finally:
            await self.worker.stop()

    def go_on(self, run_id: str) -> None:
        """Continue a run in the background, if an answer has made it due. Safe from any thread."""
        self.worker.wake()

    def from_trusted_proxy(self, request: Request) -> bool:
        return self._is_trusted(_address(request.client.host if request.client else ""))

    def client_ip(self, request: Request) -> str | None:
        """The nearest address that is no trusted proxy's. Whatever stands before it, the client wrote."""
        nearest = _address(request.client.host if request.client else "")
        hops = ",".join(request.headers.getlist("x-forwarded-for")).split(",")
        while hops and self._is_trusted(nearest) and (hop := _address(hops.pop())):
            nearest = hop
        return str(nearest) if nearest else None

    def _is_trusted(self, address: IPv4Address | IPv6Address | None) -> bool:
        return address is not None and any(address in network for network in self.trusted_proxies)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def _network(text: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(text.strip(), strict=False)
    except ValueError:
        raise ConfigError(f"A trusted proxy is an address or a network such as 10.0.0.0/8, not {text!r}.") from None


def _address(text: str) -> IPv4Address | IPv6Address | None:
    host = text.strip()
    if host.startswith("["):  # Some proxies add the port.
        host = host[1:].partition("]")[0]
    elif host.count(":") == 1:
        host = host.partition(":")[0]
    try:
        address = ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address

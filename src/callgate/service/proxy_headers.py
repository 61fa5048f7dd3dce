"""The user whom a trusted proxy names in a request's headers. The console and `/mcp` both ask here."""

from typing import TYPE_CHECKING

from starlette.requests import Request

from callgate.errors import ConfigError, NotPermitted
from callgate.user import User

if TYPE_CHECKING:
    from callgate.service.state import Service


def named_by_proxy(service: "Service", request: Request) -> User | None:
    """Return the user in the headers, or None if they name nobody or don't come from a trusted proxy."""
    if not (service.user_header and service.from_trusted_proxy(request)):
        return None
    if not (name := _header(request, service.user_header)):
        return None
    roles = filter(None, map(str.strip, _header(request, service.roles_header).split(",")))
    return User(name, roles, _header(request, service.tenant_header) or None)


def _header(request: Request, name: str | None) -> str:
    values = request.headers.getlist(name) if name else []
    if len(values) > 1:
        raise NotPermitted(f"The header {name} came more than once. The proxy must replace it, not add to it.")
    try:
        return "".join(values).encode("latin-1").decode().strip()
    except UnicodeError:
        raise ConfigError(f"The proxy must send the header {name} in UTF-8.") from None

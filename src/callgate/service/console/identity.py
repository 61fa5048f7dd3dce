"""Who is looking: the host application's word, a trusted proxy's headers, or a session begun with a key."""

import hmac
import re
import secrets
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from starlette.requests import Request

from callgate.errors import NotPermitted
from callgate.ledger import Transaction, access
from callgate.service.proxy_headers import named_by_proxy
from callgate.user import User
from callgate.user_code import call_hook

if TYPE_CHECKING:
    from callgate.service.applications import Applications
    from callgate.service.state import Service

COOKIE = "callgate_console"
AUDITOR = "auditor"
"""The role that stands for the `audit` scope, for people who sign in without a key."""


@dataclass(frozen=True, slots=True)
class Viewer:
    user: User
    scopes: frozenset[str]
    has_session: bool = False
    sees_all_tenants: bool = False
    """Whether they are staff, or have an audit key with no tenant. Whose calls they may answer is the policy's word."""
    may_pause: bool = False

    @property
    def tenant(self) -> str:
        return self.user.tenant or ""

    @property
    def only_tenant(self) -> str | None:
        """The tenant to which their lists are confined, or None."""
        return None if self.sees_all_tenants else self.tenant

    def sees(self, tenant: str) -> bool:
        return self.only_tenant in (None, tenant)


def new_secret() -> str:
    return secrets.token_hex(32)


def secret_of(request: Request) -> str | None:
    """The browser's secret. It always backs the CSRF token, and after signing in with a key it names the session."""
    secret = request.cookies.get(COOKIE, "")
    return secret if re.fullmatch("[0-9a-f]{64}", secret) else None


def csrf_token(secret: str) -> str:
    return hmac.digest(secret.encode(), b"callgate csrf", "sha256").hex()


def check_csrf(service: "Service", request: Request, token: str) -> None:
    secret = secret_of(request)
    if not (secret and token.isascii() and hmac.compare_digest(token, csrf_token(secret))):
        raise NotPermitted("This form is out of date, or the browser blocks cookies. Reload the page and try again.")
    # A sibling subdomain can plant a cookie of its own, and so know the token. It can't forge these headers.
    if not _same_origin(service, request):
        raise NotPermitted("This form was sent from another site, so nothing was done.")


def _same_origin(service: "Service", request: Request) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    if (origin := request.headers.get("origin")) is None:
        return True
    hosts = [request.headers.get("host")]
    if service.from_trusted_proxy(request):
        hosts.append(request.headers.get("x-forwarded-host"))
    return origin.partition("://")[2] in filter(None, hosts)


async def viewer_of(service: "Service", request: Request) -> Viewer | None:
    if user := await _named_by_host(service, request) or named_by_proxy(service, request):
        scopes = frozenset(["approve", "audit"] if AUDITOR in user.roles else ["approve"])
        return _viewer(service.apps, user, scopes)
    if secret := secret_of(request):
        return await service.ledger.read(lambda tx: _in_session(tx, secret, service.apps))
    return None


def _in_session(tx: Transaction, secret: str, apps: "Applications") -> Viewer | None:
    # The key is looked up every time, so revoking it ends its sessions on every instance.
    key_id = access.session_key_id(tx, secret)
    key = access.active_key(tx, key_id) if key_id else None
    if key is None:
        return None
    viewer = _viewer(apps, key.user, scopes_in_console(key))
    audits_all = key.tenant is None and "audit" in key.scopes
    return replace(viewer, has_session=True, sees_all_tenants=viewer.sees_all_tenants or audits_all)


def _viewer(apps: "Applications", user: User, scopes: frozenset[str]) -> Viewer:
    # An auditor's pages mix all agents, whereas any other page asks the policy of each call's own gate.
    is_staff = (all if "audit" in scopes else any)(policy.is_staff(user) for policy in apps.policies)
    may_pause = "approve" in scopes and any(policy.is_operator(user) for policy in apps.policies)
    return Viewer(user, scopes, sees_all_tenants=is_staff, may_pause=may_pause)


def scopes_in_console(key: access.KeyRow) -> frozenset[str]:
    """Return what a key may do in the console. With nothing, it can't sign in.

    The holder of a `console` key is like someone whom the proxy names: the policy says what their roles may answer.
    """
    return frozenset("approve" if scope == "console" else scope for scope in key.scopes) & {"approve", "audit"}


async def _named_by_host(service: "Service", request: Request) -> User | None:
    if service.identify is None:
        return None
    user = await call_hook(service.identify, request)
    if user is not None and not isinstance(user, User | str):
        raise TypeError(f"identify must give a User or None, not a {type(user).__name__}.")
    return User.of(user) if user else None

"""The identity provider whose access tokens `/mcp` accepts, and how a token's claims describe a user."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from ipaddress import ip_address
from typing import Any
from urllib.parse import SplitResult

from callgate.errors import ConfigError
from callgate.urls import split_http_url
from callgate.user import User

_SCOPES = re.compile(r" *[!#-\[\]-~][ !#-\[\]-~]*")
"""What RFC 6749 allows in scopes, which also keeps them whole inside a quoted header."""
_SCOPE_CLAIMS = ("scope", "scp")
_NOT_FROM_CLAIMS = ("id", "roles", "tenant", "ip", "request_id")


@dataclass(frozen=True, slots=True)
class OAuth:
    """The identity provider whose access tokens `/mcp` accepts.

    A claim's name may lead into an object, as `realm_access.roles` does, and may itself hold dots and slashes.

    Args:
        issuer: The provider's URL, exactly as its tokens have it in `iss`.
        audience: What a token must have in `aud`. By default, the public URL of `/mcp`.
        scope: The scopes that a token must have, with spaces between them. Clients are told to ask for them.
        user_claim: The claim with the user's id.
        roles_claim: The claim with their roles.
        tenant_claim: The claim with their tenant. Without it, they have none.
        attribute_claims: Claims that become attributes of the user besides `email`, named by their last part.
    """

    issuer: str
    _: KW_ONLY
    audience: str | None = None
    scope: str | None = None
    user_claim: str = "sub"
    roles_claim: str = "roles"
    tenant_claim: str | None = None
    attribute_claims: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_issuer(self.issuer)
        for name in ("audience", "scope", "user_claim", "roles_claim", "tenant_claim"):
            if (value := getattr(self, name)) is not None or name in ("user_claim", "roles_claim"):
                _check_text(name.replace("_", " "), value)
        if self.scope and not _SCOPES.fullmatch(self.scope):
            raise ConfigError(f"An OAuth scope is visible ASCII with no quote or backslash, not {self.scope!r:.80}.")
        if not isinstance(self.attribute_claims, list | tuple):
            raise ConfigError('attribute_claims must be a list of the claims\' names, such as ["department"].')
        for claim in self.attribute_claims:
            _check_text("attribute claim", claim)
            if not (name := _attribute_name(claim)) or name in _NOT_FROM_CLAIMS:
                raise ConfigError(f"The claim {claim!r:.80} can't be an attribute: `user.{name}` is not free.")

    @property
    def scopes(self) -> list[str]:
        return (self.scope or "").split()


class InvalidToken(Exception):
    """An access token is refused. The message says why, and holds no part of the token."""


def split_secure_url(url: object) -> SplitResult | None:
    """Split a URL that is https, or http on loopback. Return None for any other, and for one with a password."""
    parts = split_http_url(url) if isinstance(url, str) and re.fullmatch(r"[!#-\[\]-~]+", url) else None
    if parts is None or "@" in parts.netloc:
        return None
    return parts if parts.scheme == "https" or _is_loopback(parts.hostname or "") else None


def user_from(oauth: OAuth, claims: Mapping[str, Any]) -> User:
    """Return the user that a verified token's claims describe, or raise `InvalidToken`."""
    # Providers say this of an address that the user merely typed in. Cognito says it as a string.
    if claims.get("email_verified") in (False, "false"):
        if oauth.user_claim == "email":
            raise InvalidToken("The token's email address is not verified, so it can't name the user.")
        claims = {name: value for name, value in claims.items() if name != "email"}
    user_id, roles = _one_name(claims, oauth.user_claim, "user"), _roles(claims, oauth.roles_claim)
    tenant = _one_name(claims, oauth.tenant_claim, "tenant") if oauth.tenant_claim else None
    found = ((_attribute_name(name), _claim(claims, name)) for name in ("email", *oauth.attribute_claims))
    try:
        return User(user_id, roles, tenant, **{name: value for name, value in found if value is not None})
    except ConfigError:
        raise InvalidToken("A claim about the user is too long, or holds a control character.") from None


def missing_scopes(oauth: OAuth, claims: Mapping[str, Any]) -> list[str]:
    """Return the required scopes that a token lacks."""
    granted = {name: _words(claims.get(name)) for name in _SCOPE_CLAIMS}

    def is_granted(scope: str) -> bool:
        # Entra is asked for api://APP/NAME, and then writes only NAME in scp. The audience has said which app.
        short = scope.rpartition("/")[2] if "://" in scope else scope
        return scope in granted["scope"] or scope in granted["scp"] or short in granted["scp"]

    return [scope for scope in oauth.scopes if not is_granted(scope)]


def _claim(claims: Any, name: str) -> Any:
    """Return a claim, or None. Each dot in its name either leads into an object or is part of a key."""
    if not isinstance(claims, Mapping):
        return None
    if name in claims:
        return claims[name]
    inner = (_claim(claims.get(name[: dot.start()]), name[dot.end() :]) for dot in re.finditer(r"\.", name))
    return next((value for value in inner if value is not None), None)


def _one_name(claims: Mapping[str, Any], claim: str, of: str) -> str:
    value = _claim(claims, claim)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if type(value) not in (str, int) or not str(value).strip():
        raise InvalidToken(f"The token must name one {of} in the claim {claim!r}.")
    return str(value)


def _roles(claims: Mapping[str, Any], claim: str) -> list[str]:
    value = _claim(claims, claim)
    if value is None:
        # Taking this for no roles would switch off each rule that denies by a role.
        if _claim(claims.get("_claim_names"), claim) or (claim == "groups" and claims.get("hasgroups")):
            raise InvalidToken(f"The provider left the claim {claim!r} out of the token, since it was too long.")
        return []
    if isinstance(value, str):  # It is not split, or the group "Former Admins" would give the role "Admins".
        value = value.split() if claim in _SCOPE_CLAIMS else [value]
    if not isinstance(value, list) or not all(isinstance(role, str) for role in value):
        raise InvalidToken(f"The token's claim {claim!r} must be a list of roles.")
    return list(dict.fromkeys(filter(None, value)))


def _words(value: Any) -> list[Any]:
    return value.split() if isinstance(value, str) else value if isinstance(value, list) else []


def _attribute_name(claim: str) -> str:
    return re.split("[./:]", claim)[-1]


def _check_issuer(issuer: str) -> None:
    if split_secure_url(issuer) is None or re.search("[?#]", issuer):
        raise ConfigError(
            "The OAuth issuer must be an https URL with no query, password or space, such as "
            "https://login.example.com/realms/staff. Plain http is only for loopback."
        )
    if "/.well-known/" in issuer:
        raise ConfigError("The OAuth issuer is not the address of the provider's metadata. Give the `issuer` in it.")


def _check_text(what: str, value: object) -> None:
    if not (isinstance(value, str) and value and value.isprintable() and value == value.strip()):
        raise ConfigError(f"The OAuth {what} must be text with no space around it, not {value!r:.80}.")


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False

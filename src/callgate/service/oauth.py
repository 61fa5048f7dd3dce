"""Access tokens from a company's identity provider."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True, slots=True)
class OAuth:
    """The identity provider whose access tokens `/mcp` accepts."""

    issuer: str
    _: KW_ONLY
    audience: str | None = None
    scope: str | None = None
    user_claim: str = "sub"
    roles_claim: str = "roles"
    tenant_claim: str | None = None

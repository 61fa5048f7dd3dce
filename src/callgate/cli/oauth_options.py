"""The options of `callgate serve` that name an identity provider."""

from typing import Annotated, Any

import typer

from callgate.service.oauth import OAuth


def _option(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel="OAuth at /mcp", show_default=False)


Issuer = Annotated[str | None, _option("--oauth-issuer", "URL", "Accept this identity provider's access tokens.")]
Audience = Annotated[str | None, _option("--oauth-audience", "TEXT", "A token's aud. Else the public URL of /mcp.")]
Scope = Annotated[str | None, _option("--oauth-scope", "SCOPE", "A scope that a token must have.")]
UserClaim = Annotated[str | None, _option("--oauth-user-claim", "NAME", "The claim with the user's id. Else sub.")]
RolesClaim = Annotated[str | None, _option("--oauth-roles-claim", "NAME", "The claim with their roles. Else roles.")]
TenantClaim = Annotated[str | None, _option("--oauth-tenant-claim", "NAME", "The claim with their tenant.")]


def oauth_from(issuer: str | None, **options: str | None) -> OAuth | None:
    return OAuth(issuer, **{name: value for name, value in options.items() if value}) if issuer else None

"""`/mcp` as an OAuth resource server: its metadata (RFC 9728), its challenges (RFC 6750) and its check of a token."""

import re
import time
from contextlib import suppress
from typing import Any

import jwt
from starlette.exceptions import HTTPException

from callgate.errors import ConfigError
from callgate.service.issuer_keys import ALGORITHMS, IssuerKeys, ProviderUnavailable
from callgate.service.oauth import InvalidToken, OAuth, missing_scopes, split_secure_url, user_from
from callgate.user import User

WELL_KNOWN = "/.well-known/oauth-protected-resource"
_MAX_TOKEN = 32_000
_CLOCK_SKEW = 30
"""By how many seconds the provider's clock may be ahead of ours."""
_ACCESS_TOKEN_TYPES = ("jwt", "at+jwt")
_OTHER_TOKEN_KINDS = ("id", "refresh", "offline", "logout")
"""What Keycloak has in the claim `typ`, and Cognito in `token_use`, of tokens that are not for an API."""


class ResourceServer:
    def __init__(self, oauth: OAuth, public_url: str | None) -> None:
        if not isinstance(oauth, OAuth):
            raise ConfigError("oauth must be an OAuth(issuer), from callgate.service.")
        # The address never comes from a request, whose sender could name a server for which they do have a token.
        if (parts := split_secure_url(public_url)) is None:
            raise ConfigError(
                "OAuth needs the address at which clients reach this service, with any prefix. Give it as --public-url "
                "or public_url, such as https://gate.example.com. Plain http is only for loopback."
            )
        host = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
        base = f"{parts.scheme}://{host}{parts.path}"
        self.resource = f"{base}/mcp"
        self.metadata_paths = {WELL_KNOWN, f"{WELL_KNOWN}/mcp", f"{WELL_KNOWN}{parts.path}/mcp"}
        # Under a prefix, the address that RFC 9728 derives lies outside it, and may lead to another application.
        self._metadata_url = f"{base}{WELL_KNOWN}/mcp"
        self._audiences = [oauth.audience] if oauth.audience else [self.resource, f"{self.resource}/"]
        self._oauth, self._keys = oauth, IssuerKeys(oauth.issuer)

    def metadata(self) -> dict[str, Any]:
        return {
            "resource": self.resource,
            "authorization_servers": [self._oauth.issuer],
            "bearer_methods_supported": ["header"],
            **({"scopes_supported": self._oauth.scopes} if self._oauth.scopes else {}),
        }

    def challenge(self, error: str | None = None, description: str = "") -> dict[str, str]:
        """Return the header that tells a client where to get a token, and what was wrong with the one that it sent."""
        parameters = {
            "error": error,
            "resource_metadata": self._metadata_url,
            "scope": " ".join(self._oauth.scopes),
            # It comes last, since clients search the header for `scope=` without minding quotes.
            "error_description": re.sub(r"[^ !#-\[\]-~]", "?", description),
        }
        listed = ", ".join(f'{name}="{value}"' for name, value in parameters.items() if value)
        return {"WWW-Authenticate": f"Bearer {listed}"}

    async def user_of(self, token: str) -> User:
        """Return the user that an access token names, or raise the HTTP error to answer with."""
        try:
            claims = await self._verified_claims(token)
            user = user_from(self._oauth, claims)
        except InvalidToken as error:
            raise HTTPException(401, str(error), self.challenge("invalid_token", str(error))) from None
        except ProviderUnavailable:
            # On a 401 a client would drop a token that may be good, and send its user to a provider that is down.
            detail = "The identity provider's keys can't be fetched, so the token was not checked. Try again shortly."
            raise HTTPException(503, detail, {"Retry-After": "15"}) from None
        if missing := missing_scopes(self._oauth, claims):
            detail = f"The token lacks the scope {' and '.join(missing)}."
            raise HTTPException(403, detail, self.challenge("insufficient_scope", detail))
        return user

    async def _verified_claims(self, token: str) -> dict[str, Any]:
        key_id, algorithm = self._read_header(token)
        for refresh in (False, True):  # A provider may replace a key and keep its id, or give its keys no ids.
            if not (keys := await self._keys.matching(key_id, algorithm, refresh=refresh)):
                break
            for key in keys:
                with suppress(jwt.InvalidSignatureError):
                    return self._decode(token, key)
        raise InvalidToken("The token is not signed with a key that the issuer publishes.")

    def _read_header(self, token: str) -> tuple[str | None, str]:
        """Return a token's key id and algorithm. What can be refused without the provider's keys is refused here."""
        if len(token) > _MAX_TOKEN:
            raise InvalidToken(f"The token has more than {_MAX_TOKEN:,} characters.")
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except jwt.PyJWTError:
            raise InvalidToken("This is neither a key of callgate's nor an access token that is a JWT.") from None
        header, claims = unverified["header"], unverified["payload"]
        if header.get("alg") not in ALGORITHMS:
            raise InvalidToken("The token must be signed with an asymmetric algorithm, such as RS256 or ES256.")
        if claims.get("iss") != self._oauth.issuer:
            raise InvalidToken(f"The token's iss must be {self._oauth.issuer}, to the last slash.")
        is_access_token = str(header.get("typ", "jwt")).lower().removeprefix("application/") in _ACCESS_TOKEN_TYPES
        if not is_access_token or str(claims.get("typ", claims.get("token_use"))).lower() in _OTHER_TOKEN_KINDS:
            raise InvalidToken("The token is no access token.")
        if "cnf" in claims:
            raise InvalidToken("The token is bound to a key of its client's. Only bearer tokens are accepted.")
        return header.get("kid"), header["alg"]

    def _decode(self, token: str, key: jwt.PyJWK) -> dict[str, Any]:
        """Return a token's claims. Raise `jwt.InvalidSignatureError` if another key signed it."""
        try:
            claims = jwt.decode(
                token,
                key,
                [key.algorithm_name],
                {"require": ["exp", "iss", "aud"], "enforce_minimum_key_length": True},
                audience=self._audiences,
                issuer=self._oauth.issuer,
                leeway=_CLOCK_SKEW,
            )
            if int(claims["exp"]) <= time.time():  # The leeway is for a new token. An old one can be renewed.
                raise jwt.ExpiredSignatureError
        except jwt.InvalidSignatureError:
            raise
        except jwt.PyJWTError as error:
            raise InvalidToken(self._explain(error)) from None
        return claims

    def _explain(self, error: jwt.PyJWTError) -> str:
        """Say why PyJWT refused a token. Its own messages may quote the token."""
        match error:
            case jwt.ExpiredSignatureError():
                return "The token has expired."
            case jwt.ImmatureSignatureError():
                return "The token is not valid yet. Check the clocks of this service and of the issuer."
            case jwt.InvalidAudienceError() | jwt.MissingRequiredClaimError(claim="aud"):
                return f"The token is not meant for this server: its aud must hold {self._audiences[0]}."
            case jwt.MissingRequiredClaimError():
                return f"The token lacks the claim {error.claim!r}."
            case jwt.InvalidKeyError():
                return "The issuer's key is too weak. An RSA key needs 2048 bits."
        return "One of the token's standard claims has the wrong type."

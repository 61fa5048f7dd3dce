"""Find an identity provider's public keys through its metadata, and keep them fresh."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import jiter
from jwt import PyJWK, PyJWTError

from callgate import http
from callgate.blocking import in_thread
from callgate.service.limits import RateLimiter
from callgate.service.oauth import split_secure_url

log = logging.getLogger("callgate")
_ALGORITHMS_OF_KEY = {
    ("RSA", None): ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    ("EC", "P-256"): ("ES256",),
    ("EC", "P-384"): ("ES384",),
    ("EC", "P-521"): ("ES512",),
    ("OKP", "Ed25519"): ("EdDSA",),
    ("OKP", "Ed448"): ("EdDSA",),
}
ALGORITHMS = tuple(dict.fromkeys(name for names in _ALGORITHMS_OF_KEY.values() for name in names))
"""All are asymmetric. With any other, whoever can check a token could also make one."""
_FRESH_SECONDS = 300
"""After this long the keys are fetched again, so that one which the provider has withdrawn stops working."""
_USABLE_SECONDS = 3600
"""Keys go on working for this long while they can't be fetched."""
_FETCHES_A_MINUTE = 5
_FETCH_SECONDS = 8
_MAX_BYTES = 1_000_000
_MAX_KEYS = 200


class ProviderUnavailable(Exception):
    """The provider's keys can't be had, so a token can be neither accepted nor refused."""


class IssuerKeys:
    """One provider's keys. Requests share one fetch, and no tokens can cause more than a few fetches a minute."""

    def __init__(self, issuer: str) -> None:
        self._issuer = issuer
        self._keys: list[PyJWK] = []
        self._fetched_at = float("-inf")
        self._has_failed = False
        self._fetching: asyncio.Task[None] | None = None
        self._limiter = RateLimiter(_FETCHES_A_MINUTE)

    async def matching(self, key_id: str | None, algorithm: str, *, refresh: bool = False) -> list[PyJWK]:
        """Return the keys that may have signed a token. With `refresh`, first look whether the provider has new ones.

        Raises `ProviderUnavailable` if there is none and the provider can't be asked.
        """
        known = self._usable(key_id, algorithm)
        if refresh or not known or monotonic() - self._fetched_at > _FRESH_SECONDS:
            fetching = self._start_fetch()
            # During an outage, a token whose key is known doesn't wait for each new try.
            if fetching and not (known and self._has_failed):
                await asyncio.shield(fetching)
                known = self._usable(key_id, algorithm)
        if not known and self._has_failed:
            raise ProviderUnavailable
        return known

    def _usable(self, key_id: str | None, algorithm: str) -> list[PyJWK]:
        if monotonic() - self._fetched_at > _USABLE_SECONDS:
            return []
        return [key for key in self._keys if key.algorithm_name == algorithm and key_id in (None, key.key_id)]

    def _start_fetch(self) -> "asyncio.Task[None] | None":
        """Return the fetch that is under way, or a new one, or None if there have been too many."""
        if self._fetching is None or self._fetching.done():
            self._fetching = None if self._limiter.wait("fetch") else asyncio.create_task(self._fetch())
        return self._fetching

    async def _fetch(self) -> None:
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                url = await _find_keys_url(self._issuer)
                self._keys = await in_thread(_read_keys, url, await _get_object(url))
        except (ProviderUnavailable, TimeoutError) as error:
            self._has_failed = True
            why = str(error) or f"It gave no answer in {_FETCH_SECONDS} s."
            log.error("The keys of the OAuth issuer %s can't be fetched. %s", self._issuer, why)
        else:
            self._fetched_at, self._has_failed = monotonic(), False


async def _find_keys_url(issuer: str) -> str:
    """Return the `jwks_uri` of the issuer's metadata, found by RFC 8414 or by OpenID Connect's discovery."""
    parts, failures = urlsplit(issuer), []
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    candidates = (
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    )
    for url in dict.fromkeys(candidates):
        try:
            return _keys_url_in(await _get_object(url), url, issuer)
        except ProviderUnavailable as error:
            failures.append(str(error))
    raise ProviderUnavailable(" ".join(failures))


def _keys_url_in(metadata: dict[str, Any], url: str, issuer: str) -> str:
    if metadata.get("issuer") != issuer:
        named = f"{metadata.get('issuer')!r:.200}"
        raise ProviderUnavailable(f"{url} names the issuer {named}. Yours must be the same, to the last slash.")
    parts = split_secure_url(metadata.get("jwks_uri"))
    if parts is None or parts.scheme not in ("https", urlsplit(issuer).scheme):
        raise ProviderUnavailable(f"{url} has no jwks_uri that is an https URL.")
    return parts.geturl()


async def _get_object(url: str) -> dict[str, Any]:
    from aiohttp import ClientError

    session, proxy, body = await http.session(), await in_thread(http.proxy_for, url), bytearray()
    try:
        # A redirect could lead to plain http.
        async with session.get(url, headers={"Accept": "application/json"}, proxy=proxy, allow_redirects=False) as got:
            if got.status != 200:
                raise ProviderUnavailable(f"{url} answered with HTTP {got.status}.")
            async for chunk in got.content.iter_any():
                body += chunk
                if len(body) > _MAX_BYTES:
                    raise ProviderUnavailable(f"{url} gave more than {_MAX_BYTES:,} bytes.")
    except (ClientError, OSError, UnicodeError) as error:
        # Only its kind is told: the text of a proxy's error holds the proxy's password.
        raise ProviderUnavailable(f"{url} can't be reached ({type(error).__name__}).") from None
    with suppress(ValueError):
        if isinstance(found := jiter.from_json(bytes(body.removeprefix(b"\xef\xbb\xbf"))), dict):
            return found
    raise ProviderUnavailable(f"{url} gave no JSON object.")


def _read_keys(url: str, key_set: dict[str, Any]) -> list[PyJWK]:
    listed = key_set.get("keys")
    if not isinstance(listed, list) or len(listed) > _MAX_KEYS:
        raise ProviderUnavailable(f"{url} gave no list of at most {_MAX_KEYS} keys.")
    return [key for entry in listed if isinstance(entry, dict) for key in _signing_keys(entry)]


def _signing_keys(entry: dict[str, Any]) -> Iterator[PyJWK]:
    """Yield a key once for each algorithm that it may be used with. Yield nothing for one that is unfit."""
    is_secret_known = "d" in entry
    if is_secret_known or entry.get("use", "sig") != "sig":
        return
    for kind, algorithms in _ALGORITHMS_OF_KEY.items():
        for algorithm in algorithms if kind == (entry.get("kty"), entry.get("crv")) else ():
            if entry.get("alg", algorithm) == algorithm:
                with suppress(PyJWTError):
                    yield PyJWK(entry, algorithm)

"""A fixed URL in the user's own service, and posts to it that are signed as Standard Webhooks."""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from callgate import http
from callgate.errors import ConfigError
from callgate.urls import split_http_url

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

_LEAST_SECRET_BYTES = 16


class Endpoint:
    """`secret` is `whsec_` and base64. During a rotation it is several, parted by spaces, and each signs."""

    def __init__(self, url: str, secret: str) -> None:
        self._url = _checked(url)
        self._keys = _keys(secret)
        self._proxy = http.proxy_for(url)

    def post(
        self,
        session: "ClientSession",
        message_id: str,
        body: bytes,
        headers: Mapping[str, str] | None = None,
        connect_seconds: float | None = None,
    ) -> AbstractAsyncContextManager["ClientResponse"]:
        from aiohttp import ClientTimeout

        timestamp = str(int(time.time()))
        signed = f"{message_id}.{timestamp}.".encode() + body
        signatures = [base64.b64encode(hmac.digest(key, signed, hashlib.sha256)).decode() for key in self._keys]
        sent = {
            **(headers or {}),
            "Content-Type": "application/json",
            # A kept connection may close just as we write to it, and then nobody knows what arrived.
            "Connection": "close",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
        }
        timeout = ClientTimeout(connect=connect_seconds)
        return session.post(
            self._url, data=body, headers=sent, allow_redirects=False, proxy=self._proxy, timeout=timeout
        )


def _checked(url: str) -> str:
    # These messages don't quote the URL, because it may hold a token.
    if not isinstance(url, str) or re.search(r"[\s\x00-\x1f]", url) or split_http_url(url) is None:
        raise ConfigError("The URL must be whole and hold no space, as in https://example.com/tools/get_post.")
    if re.search("[{}]", url):
        raise ConfigError("The URL is fixed and takes no {placeholder}. The arguments arrive in the body.")
    return url


def _keys(secret: str) -> list[bytes]:
    words = secret.split() if isinstance(secret, str) else []
    try:
        keys = [base64.b64decode(_padded(word.removeprefix("whsec_")), validate=True) for word in words]
    except ValueError:
        keys = []
    if not keys or min(map(len, keys)) < _LEAST_SECRET_BYTES:
        raise ConfigError(
            f"A signing secret is whsec_ and at least {_LEAST_SECRET_BYTES} random bytes in base64. "
            "`callgate keys secret` makes one."
        )
    return keys


def _padded(text: str) -> str:
    return text + "=" * (-len(text) % 4)

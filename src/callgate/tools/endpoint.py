"""Post to a fixed URL in the user's own service, with a Standard Webhooks signature."""

import base64
import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from standardwebhooks import Webhook

from callgate import http
from callgate.errors import ConfigError
from callgate.urls import split_http_url

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

_MIN_SECRET_BYTES = 16


class Endpoint:
    """A URL and the secret that signs each request to it.

    `secret` is `whsec_` followed by base64. To rotate it, give several secrets separated by spaces: each one signs.
    """

    def __init__(self, url: str, secret: str) -> None:
        _check_url(url)
        self.url = url
        self._signers = [Webhook(key) for key in _decode_keys(secret)]
        self._proxy = http.proxy_for(url)

    def post(
        self,
        session: "ClientSession",
        message_id: str,
        body: bytes,
        headers: Mapping[str, str] | None = None,
        connect_seconds: float | None = None,
    ) -> AbstractAsyncContextManager["ClientResponse"]:
        """Sign a JSON body and post it. Redirects are not followed."""
        from aiohttp import ClientTimeout

        now = datetime.now(UTC)
        all_headers = {
            **(headers or {}),
            "Content-Type": "application/json",
            # A reused connection may close just as we write to it, and then nobody knows whether the request arrived.
            "Connection": "close",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signer.sign(message_id, now, body) for signer in self._signers),
        }
        timeout = ClientTimeout(connect=connect_seconds)
        return session.post(
            self.url, data=body, headers=all_headers, allow_redirects=False, proxy=self._proxy, timeout=timeout
        )


def _check_url(url: str) -> None:
    # These messages don't quote the URL, because it may hold a token.
    if not isinstance(url, str) or re.search(r"[\s\x00-\x1f]", url) or split_http_url(url) is None:
        raise ConfigError("The URL must be whole and hold no space, as in https://example.com/tools/get_post.")
    if re.search("[{}]", url):
        raise ConfigError("The URL is fixed and takes no {placeholder}. The arguments arrive in the body.")


def _decode_keys(secret: str) -> list[bytes]:
    """Decode each signing key. `standardwebhooks` alone would accept a short key, and skip mistyped characters."""
    words = secret.split() if isinstance(secret, str) else []
    try:
        keys = [base64.b64decode(_pad_base64(word.removeprefix("whsec_")), validate=True) for word in words]
    except ValueError:
        keys = []
    if not keys or min(map(len, keys)) < _MIN_SECRET_BYTES:
        raise ConfigError(
            f"A signing secret is whsec_ and at least {_MIN_SECRET_BYTES} random bytes in base64. "
            "`callgate keys secret` makes one."
        )
    return keys


def _pad_base64(text: str) -> str:
    return text + "=" * (-len(text) % 4)

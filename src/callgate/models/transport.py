"""Send a request's bytes to a provider over HTTP."""

import os
from collections.abc import AsyncGenerator, Mapping
from io import BytesIO
from typing import Protocol
from urllib.parse import urlsplit

from callgate import http
from callgate.errors import ConfigError
from callgate.models.error_body import MAX_ERROR_BYTES
from callgate.models.failures import http_failure
from callgate.models.wire import Api, ModelError
from callgate.urls import split_http_url

_PATHS = {"responses": "/responses", "chat": "/chat/completions", "anthropic": "/v1/messages"}
_DEFAULT_URLS = {"OPENAI": "https://api.openai.com/v1", "ANTHROPIC": "https://api.anthropic.com"}
_ANTHROPIC_VERSION = "2026-10-21"
_KEY_WITHHELD = "The environment's API key is not sent to another server. Pass api_key= beside base_url=."


class Transport(Protocol):
    """Carries requests to one provider."""

    address: str
    """The provider's URL without credentials, for messages and traces."""

    @property
    def secrets(self) -> list[str]:
        """Return the credentials that must be redacted from error messages."""

    def post(self, body: bytes, beta: str = "") -> AsyncGenerator[bytes, None]:
        """Send a request and yield the response's bytes, or raise `ModelError`. `beta` names an Anthropic beta."""


def redact_url(url: str) -> str:
    """Remove the credentials and the query from a URL."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def beta_header(headers: Mapping[str, object], beta: str) -> dict[str, str]:
    """Build the `anthropic-beta` header that adds `beta` to any that the user's headers name."""
    if not beta:
        return {}
    given = [value for name, value in headers.items() if name.lower() == "anthropic-beta" and isinstance(value, str)]
    names = [name.strip() for value in [*given, beta] for name in value.split(",")]
    return {"anthropic-beta": ",".join(dict.fromkeys(names))}


class HttpTransport:
    def __init__(
        self,
        api: Api,
        base_url: str | None,
        api_key: str | None,
        headers: dict[str, str],
        connect_timeout: float,
    ) -> None:
        vendor = "ANTHROPIC" if api == "anthropic" else "OPENAI"
        if api == "chat" and base_url is None and not _getenv("OPENAI_BASE_URL"):
            raise ConfigError(
                "A chat:NAME model needs its server's address. Set OPENAI_BASE_URL or pass base_url=, such as "
                f"http://localhost:11434/v1. For OpenAI itself, use openai:NAME or give {_DEFAULT_URLS[vendor]}."
            )
        usual_base = _getenv(f"{vendor}_BASE_URL") or _DEFAULT_URLS[vendor]
        base = (usual_base if base_url is None else base_url).strip().rstrip("/")
        self._url = _endpoint_url(base, api, vendor)
        # The environment's key and account are meant for the environment's server, which by default is the vendor's.
        is_usual = _origin(base) == _origin(usual_base)
        key = _find_api_key(vendor, api_key) if is_usual or api_key is not None else ""
        if not key and not headers and is_usual and base == _DEFAULT_URLS[vendor]:
            raise ConfigError(
                f"{vendor}_API_KEY is not set. Set it to your key, or set {vendor}_BASE_URL to a server that "
                "needs none."
            )
        defaults = _default_headers(vendor, key) | (_account_headers(vendor) if is_usual else {})
        self._headers = {name.lower(): value for name, value in (defaults | headers).items()}
        self._lacks_key = not is_usual and api_key is None
        if password := urlsplit(base).password:
            self._headers.pop("authorization", None)
        self._proxy = http.proxy_for(self._url)
        self._connect_timeout = connect_timeout
        self.address = redact_url(self._url)
        self.secrets = [key, password or "", *(value.rpartition(" ")[2] for value in headers.values())]

    async def post(self, body: bytes, beta: str = "") -> AsyncGenerator[bytes, None]:
        import aiohttp  # It is slow to import, and a program with only a gate never needs it.

        session = await http.session()
        try:
            async with session.post(
                self._url,
                data=body if len(body) < 2**20 else BytesIO(body),  # aiohttp warns about a large `bytes`.
                headers=self._headers | beta_header(self._headers, beta),
                proxy=self._proxy,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=None, connect=self._connect_timeout),
            ) as response:
                if response.status >= 300:
                    data = b""
                    while len(data) < MAX_ERROR_BYTES and (chunk := await response.content.readany()):
                        data += chunk
                    failure = http_failure(response.status, response.headers, data)
                    if response.status in (401, 403) and self._lacks_key:
                        raise failure.reworded(f"{_KEY_WITHHELD} {failure}")
                    raise failure
                while chunk := await response.content.readany():
                    yield chunk
        except (aiohttp.ClientSSLError, ValueError) as error:
            raise ModelError(f"Can't connect ({type(error).__name__}). Check the URL and its certificate.") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            through = f" through the proxy {redact_url(self._proxy)}" if self._proxy else ""
            cause = type(getattr(error, "os_error", error)).__name__
            message = f"Can't connect{through} ({cause}). Is the server running, and the base URL right?"
            raise ModelError(message, "transient") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # Only the error's type is shown, because its message can quote the request's headers.
            raise ModelError(f"The connection broke ({type(error).__name__}).", "transient") from None


def _getenv(name: str) -> str:
    return os.environ.get(name, "").strip()


def _find_api_key(vendor: str, given: str | None) -> str:
    key = _getenv(f"{vendor}_API_KEY") if given is None else given.strip()
    if not key and given is None and vendor == "ANTHROPIC":
        key = _getenv("ANTHROPIC_AUTH_TOKEN")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"The API key has a character that no key has. Copy it into {vendor}_API_KEY again.")
    return key


def _endpoint_url(base: str, api: Api, vendor: str) -> str:
    parts = split_http_url(base)
    if parts is None:
        raise ConfigError(f"{vendor}_BASE_URL (or base_url) must be a URL such as http://localhost:8080/v1.")
    path = parts.path.rstrip("/")
    if api == "anthropic":
        path = path.removesuffix("/v1")
    return parts._replace(path=path + _PATHS[api]).geturl()


def _default_headers(vendor: str, key: str) -> dict[str, str]:
    headers = {"content-type": "application/json", "authorization": key and f"Bearer {key}"}
    if vendor == "ANTHROPIC":
        headers["anthropic-version"] = _ANTHROPIC_VERSION
    return {name: value for name, value in headers.items() if value}


def _account_headers(vendor: str) -> dict[str, str]:
    variables = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
    return {name: _getenv(each) for name, each in variables.items() if vendor == "OPENAI" and _getenv(each)}


def _origin(url: str) -> tuple[str, str | None, int | None] | None:
    parts = split_http_url(url)
    return parts and (parts.scheme, parts.hostname, parts.port)

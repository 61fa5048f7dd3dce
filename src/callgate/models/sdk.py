"""Send a request through the user's own SDK client, which knows how to address and sign it for their cloud."""

import inspect
from collections.abc import AsyncGenerator, Callable
from operator import attrgetter
from typing import Any

from callgate.blocking import in_thread
from callgate.errors import ConfigError
from callgate.models.failures import body_failure, http_failure
from callgate.models.payload import load
from callgate.models.transport import beta_header, redact_url
from callgate.models.wire import Api, ModelError

_RESOURCES = {"responses": "responses", "chat": "chat.completions", "anthropic": "messages"}
_KEYWORD_FIELDS = ("model", "stream", "max_tokens", "messages", "input")


class SdkTransport:
    def __init__(self, api: Api, client: Any, headers: dict[str, str], timeout: float) -> None:
        try:
            # The SDK's retries are switched off, because they would also retry a spent quota.
            resource = attrgetter(_RESOURCES[api])(client.with_options(max_retries=0))
            self._create = resource.with_streaming_response.create
        except AttributeError:
            needed = "an Anthropic" if api == "anthropic" else "an OpenAI"
            raise ConfigError(f"This model needs {needed} SDK client, not {type(client).__name__}.") from None
        self._is_async = inspect.iscoroutinefunction(client.post)
        self._headers, self._timeout = headers, timeout
        self._client = client
        self.address = redact_url(str(client.base_url))

    @property
    def secrets(self) -> list[str]:
        names = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")
        return [value for name in names if isinstance(value := getattr(self._client, name, None), str)]

    async def post(self, body: bytes, beta: str = "") -> AsyncGenerator[bytes, None]:
        fields = load(body)
        # Cloud clients move the model and `stream` into the URL, but only if they come as keyword arguments.
        keywords = {key: fields.pop(key) for key in _KEYWORD_FIELDS if key in fields}
        headers = self._headers | beta_header({**self._client.default_headers, **self._headers} if beta else {}, beta)
        try:
            manager = self._create(**keywords, extra_body=fields, extra_headers=headers, timeout=self._timeout)
            response = await (manager.__aenter__() if self._is_async else self._run(manager.__enter__))
            try:
                is_aws_stream = "amazon.eventstream" in response.headers.get("content-type", "")
                chunks = await self._run(response.parse) if is_aws_stream else response.iter_bytes()
                while (chunk := await self._next_chunk(chunks)) is not None:
                    yield b"data: %b\n\n" % chunk.to_json(indent=None).encode() if is_aws_stream else chunk
            finally:
                await self._run(response.close)
        except Exception as error:
            raise _to_model_error(error) from None

    async def _run(self, step: Callable[[], Any]) -> Any:
        """Call a method of the client. A sync client runs in a thread."""
        return await (step() if self._is_async else in_thread(step))

    async def _next_chunk(self, chunks: Any) -> Any:
        return await self._run(lambda: anext(chunks, None) if self._is_async else next(chunks, None))


def _to_model_error(error: Exception) -> ModelError:
    if isinstance(error, UnicodeError):
        return ModelError("The SDK client can't encode a character in the history.", "stale")
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if response is not None and status:
        if status >= 300:
            return http_failure(status, response.headers, response.content)
        if isinstance(body := getattr(error, "body", None), dict):
            return body_failure(body)
    ancestors = {kind.__name__ for kind in type(error).__mro__}
    if ancestors & {"APIConnectionError", "TransportError", "OSError"}:
        message = f"The connection failed ({type(error).__name__}). Is the server running, and the base URL right?"
        return ModelError(message, "transient")
    return ModelError(f"The SDK client failed ({type(error).__name__}): {error}")

"""A named model: its settings, and one request to it with time-outs and retries."""

import asyncio
import logging
import os
import re
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import cached_property
from typing import Any

import stamina

from callgate import telemetry
from callgate.errors import ConfigError, did_you_mean
from callgate.jsontext import dumps, storable
from callgate.models.providers import CODECS
from callgate.models.providers.anthropic import INLINE_TOOLS
from callgate.models.reader import Reader
from callgate.models.sdk import SdkTransport
from callgate.models.transport import HttpTransport, Transport
from callgate.models.wire import Api, Codec, Item, ModelError, Reply, Request

_PREFIXES: dict[str, Api] = {"openai": "responses", "chat": "chat", "anthropic": "anthropic"}
_FORMS = '"openai:NAME" (Responses), "chat:NAME" (Chat Completions at OPENAI_BASE_URL) or "anthropic:NAME"'
_OURS = ("model", "input", "messages", "instructions", "system", "tools", "tool_choice", "stream")
_CAPS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_OWN_ENDPOINTS = ("https://api.openai.com/", "https://api.anthropic.com/")
_ANTHROPIC_CAP = 8192  # its API has no default
_LONGEST_WAIT = 120.0
_MAX_MESSAGE = 600
_KEY_LIKE = re.compile(r"\bsk-[\w*.-]{6,}")

# Else an application with no logging set up gets a bare "stamina.retry_scheduled" on its terminal.
logging.getLogger("stamina").addHandler(logging.NullHandler())


class Model:
    """A model at a provider. The environment is read at first use, so making one needs no key.

    Args:
        spec: "openai:NAME", "chat:NAME" or "anthropic:NAME"; else `CALLGATE_MODEL`, else `OPENAI_MODEL`.
        client: Your own OpenAI or Anthropic SDK client, in place of `base_url` and `api_key`.
        max_tokens: The cap on one reply.
        context: The model's context window, in tokens.
        timeout: Seconds for one attempt, from connecting to the last byte.
        retries: Further attempts after a failure that may pass.
        store: Whether OpenAI may keep the responses.
        append_tools: Whether a router's later tools go among the messages, which keeps the request's prefix.
            By default they do at OpenAI's and Anthropic's own addresses. Chat Completions has no such way.
        headers: More HTTP headers.
        extra: More request fields. None takes out a field that would be sent.
    """

    def __init__(
        self,
        spec: str | None = None,
        *,
        client: Any = None,
        base_url: str | None = None,
        api_key: str | None = None,
        max_tokens: int | None = None,
        context: int | None = None,
        timeout: float = 300.0,
        connect_timeout: float = 5.0,
        retries: int = 2,
        store: bool | None = None,
        append_tools: bool | None = None,
        headers: dict[str, str] | None = None,
        extra: dict[str, Any] | None = None,
    ) -> None:
        if client is not None and (base_url or api_key):
            raise ConfigError("A client has its own base_url and api_key. Set them there, or pass no client.")
        positive = {"max_tokens": max_tokens, "context": context, "timeout": timeout}
        for option, value in {**positive, "connect_timeout": connect_timeout}.items():
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise ConfigError(f"{option} must be a number above 0, not {value!r}.")
        if not isinstance(retries, int) or retries < 0:
            raise ConfigError(f"retries must be a whole number from 0 up, not {retries!r}.")
        if taken := [key for key in extra or {} if key in _OURS]:
            raise ConfigError(f"callgate writes the request's {taken[0]!r} itself. Take it out of `extra`.")
        self._given = None if spec is None else _parsed(spec, "The model")
        self._client = client
        self._base_url = base_url
        self._api_key = api_key
        self._connect_timeout = connect_timeout
        self._store = store
        self._append_tools = append_tools
        self._headers = dict(headers or {})
        self._extra = dict(extra or {})
        self.max_tokens = max_tokens
        self.context = context
        self.timeout = timeout
        self.retries = retries

    def __repr__(self) -> str:
        if self._given is None:
            return f"{type(self).__name__}()"
        prefix = "openai" if self.api == "responses" else self.api
        return f"{type(self).__name__}({f'{prefix}:{self.name}'!r})"

    @property
    def api(self) -> Api:
        return self._spec[0]

    @property
    def name(self) -> str:
        return self._spec[1]

    @property
    def codec(self) -> Codec:
        return CODECS[self.api]

    @property
    def appends_tools(self) -> bool:
        """Never a guess, since a compatible server may ignore added tools without a word."""
        if self._append_tools is None:
            return self.api != "chat" and f"{self._transport.where}/".startswith(_OWN_ENDPOINTS)
        return self.api != "chat" and self._append_tools

    def check(self) -> None:
        """Raise `ConfigError` if no request could be sent, as for want of a key. Sends nothing."""
        self._members  # noqa: B018

    async def request(self, request: Request, on_text: Callable[[str], None] | None = None) -> Reply:
        """One reply, streamed to `on_text` if that is given. Raises `ModelError`."""
        with telemetry.request_span(self.api, self.name, self._transport.where, self._cap, bool(on_text)) as describe:
            reply = await self._request_with_retries(request, on_text)
            if describe:
                describe(reply)
            return reply

    async def _request_with_retries(self, request: Request, on_text: Callable[[str], None] | None) -> Reply:
        body = self.codec.body(self._members[on_text is not None], request)
        beta = INLINE_TOOLS if request.adds_tools and self.api == "anthropic" else ""
        attempts = stamina.retry_context(
            _backoff, attempts=self.retries + 1, timeout=None, wait_initial=0.5, wait_max=8, wait_jitter=0.25
        )
        with suppress(_Retry):
            async for attempt in attempts:
                with attempt:
                    reader = Reader(self.api, on_text)
                    outcome = await self._attempt(body, beta, reader)
                    # Text that the user has seen can't be taken back, and a second reply would differ from it.
                    if isinstance(outcome, ModelError) and outcome.kind == "transient" and not reader.spoke:
                        raise _Retry(outcome.retry_after)
        if isinstance(outcome, ModelError):
            raise outcome
        if on_text and outcome.text and not reader.spoke:  # The server didn't stream.
            on_text(outcome.text)
        return outcome

    async def _attempt(self, body: bytes, beta: str, reader: Reader) -> Reply | ModelError:
        """Send the request once. A failure is returned, so that the unredacted error is never chained to it."""
        try:
            async with asyncio.timeout(self.timeout), aclosing(self._transport.post(body, beta)) as chunks:
                async for chunk in chunks:
                    reader.feed(chunk)
            return self.codec.decode(reader.body(), self._cap)
        except TimeoutError:
            message = f"No whole reply within {self.timeout:g} s (the model's `timeout`)."
            return ModelError(self._redacted(message), "transient")
        except ModelError as error:
            message = self._redacted(str(error))
            return ModelError(message, error.kind, retry_after=error.retry_after, status=error.status)

    def _redacted(self, message: str) -> str:
        if where := self._transport.where:
            message = f"{self.name} at {where}: {message}"
        for secret in self._transport.secrets:
            if len(secret) >= 4:  # anything shorter is a placeholder, and a part of many words
                message = message.replace(secret, "[key]")
        message = storable(_KEY_LIKE.sub("[key]", message))
        return message if len(message) <= _MAX_MESSAGE else f"{message[:_MAX_MESSAGE]}…"

    @cached_property
    def _spec(self) -> tuple[Api, str]:
        if self._given:
            return self._given
        if spec := os.environ.get("CALLGATE_MODEL", "").strip():
            return _parsed(spec, "CALLGATE_MODEL")
        if spec := os.environ.get("OPENAI_MODEL", "").strip():
            prefixed = spec.partition(":")[0].lower() in _PREFIXES
            return _parsed(spec if prefixed else f"openai:{spec}", "OPENAI_MODEL")
        raise ConfigError(f"No model is named. Pass one, or set CALLGATE_MODEL to {_FORMS}.")

    @cached_property
    def _transport(self) -> Transport:
        if self._client is not None:
            return SdkTransport(self.api, self._client, self._headers, self.timeout)
        return HttpTransport(self.api, self._base_url, self._api_key, self._headers, self._connect_timeout)

    @cached_property
    def _fields(self) -> Item:
        where = self._transport.where
        openai = where.startswith("https://api.openai.com/") or ".azure.com/" in where
        fields: Item = {"model": self.name}
        if not any(self._extra.get(key) for key in _CAPS):
            if self.api == "anthropic":
                fields["max_tokens"] = self.max_tokens or _ANTHROPIC_CAP
            elif self.api == "responses":
                fields["max_output_tokens"] = self.max_tokens
            else:  # OpenAI refuses the older name, and Ollama ignores the newer
                fields["max_completion_tokens" if openai else "max_tokens"] = self.max_tokens
        if self.api == "responses" or (self.api == "chat" and (openai or self._store is not None)):
            fields["store"] = bool(self._store)
        if self.api == "chat":  # without it a stream has no usage, and a token budget would never end
            fields["stream_options"] = {"include_usage": True}
        return {key: value for key, value in (fields | self._extra).items() if value is not None}

    @cached_property
    def _members(self) -> tuple[bytes, bytes]:
        """The request's own fields as JSON members: unstreamed, and streamed."""
        plain = {key: value for key, value in self._fields.items() if key != "stream_options"}
        return dumps(plain).encode()[1:-1], dumps({**self._fields, "stream": True}).encode()[1:-1]

    @cached_property
    def _cap(self) -> int | None:
        return next((cap for key in _CAPS if isinstance(cap := self._fields.get(key), int)), None)


def _parsed(spec: str, source: str) -> tuple[Api, str]:
    if not isinstance(spec, str):
        raise ConfigError(f"{source} must be {_FORMS}, not a {type(spec).__name__}. An SDK client goes in `client=`.")
    prefix, _, name = (part.strip() for part in spec.partition(":"))
    if prefix.lower() not in _PREFIXES or not name:
        hint = did_you_mean(prefix, _PREFIXES) if name else ""
        raise ConfigError(f"{source} must be {_FORMS}, not {spec!r}.{hint}")
    return _PREFIXES[prefix.lower()], name


class _Retry(Exception):
    """Asks stamina for another attempt. stamina logs this exception, so it holds none of the provider's text."""

    def __init__(self, retry_after: float | None) -> None:
        self.retry_after = retry_after


def _backoff(error: BaseException) -> bool | float:
    """Tell stamina how long to wait: a number of seconds, True for its own backoff, or False to give up."""
    if not isinstance(error, _Retry):
        return False
    if error.retry_after is None:
        return True
    if error.retry_after > _LONGEST_WAIT:
        return False
    return max(error.retry_after, 0.001)  # stamina would read 0 as False.

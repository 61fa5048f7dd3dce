"""A model that answers from a script, with no socket."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from callgate.errors import ConfigError
from callgate.models import CODECS, Model
from callgate.models.failures import http_failure
from callgate.models.wire import Api
from callgate.testing.stand_in import StandIn


def spec_for(api: Api, name: str) -> str:
    if api not in CODECS:
        raise ConfigError(f'api must be "responses", "chat" or "anthropic", not {api!r}.')
    return f"{'openai' if api == 'responses' else api}:{name}"


class ScriptedModel(Model):
    """Gives `replies` in order, through the real codec, and refuses a history as a provider would.

    A reply is text, a `call(...)`, a list of those, a provider's whole body, a `ModelError`, or a function
    that takes an `Asked` and gives one. With `repeat`, the last reply is given for ever. `options` are
    those of `Model`, but nothing is retried unless `retries` says so.
    """

    def __init__(
        self, *replies: Any, api: Api = "chat", repeat: bool = False, reasoning: bool = False, **options: Any
    ) -> None:
        super().__init__(spec_for(api, "scripted"), **{"retries": 0, **options})
        self._stand_in = StandIn(replies, repeat, reasoning, context=None)
        self._transport = _Direct(api, self._stand_in)
        self.requests = self._stand_in.requests
        """The body of each request."""
        self.refused = self._stand_in.refused
        """The reason for each request that a provider would have refused."""

    def add(self, *replies: Any) -> None:
        self._stand_in.script.add(replies)


class _Direct:
    def __init__(self, api: Api, stand_in: StandIn) -> None:
        self.address = ""
        self.secrets: list[str] = []
        self._api = api
        self._stand_in = stand_in

    async def post(self, body: bytes, beta: str = "") -> AsyncGenerator[bytes, None]:
        answer = self._stand_in.answer(self._api, body, beta)
        await asyncio.sleep(answer.seconds)
        if answer.scripted_error:
            raise answer.scripted_error
        if answer.status >= 300:
            raise http_failure(answer.status, answer.headers, b"".join(answer.chunks))
        for number, chunk in enumerate(answer.chunks):
            if number:
                await asyncio.sleep(0)  # as on a socket, other tasks run between events
            yield chunk

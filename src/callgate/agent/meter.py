"""Send a run's requests to models: each is checked against the quotas first, and its tokens are counted."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable

from callgate.agent.fallback import Attempt
from callgate.gate import quotas
from callgate.gate.runs import Tokens
from callgate.gate.runtime import Runtime
from callgate.models import Model, ModelError, Usage
from callgate.models.wire import Reply, Request
from callgate.user import User

_STREAM = re.compile(r"\bstream", re.IGNORECASE)
_BYTES_A_TOKEN = 4
_MOST_TOKENS_A_MESSAGE = 10_000
"""A file's bytes say little about its tokens, so a message's share of an estimate ends here."""


class QuotaSpent(Exception):
    """No further request may be sent for this user. The message is the run's reason."""


class Meter:
    def __init__(self, runtime: Runtime, user: User, save: Callable[[], Awaitable[object]]) -> None:
        self._runtime, self._user, self._save = runtime, user, save
        self.unsaved: list[Tokens] = []
        """The run's next transaction stores these. A step's own count is stored with its reply."""
        self.has_streamed = False
        """Whether the user has seen text of the latest request that can't be taken back."""

    async def ask_for_step(self, attempt: Attempt, request: Request) -> Reply:
        """Send a request, or raise `QuotaSpent`."""
        if self.unsaved:
            await self._save()
        try:
            return await self._ask(attempt, request)
        except ModelError as error:
            if not (speaker := attempt.speaker) or speaker.is_final or not _is_due_to_streaming(error, attempt):
                raise
        speaker.begin()
        return await self._ask(attempt._replace(speaker=None), request)

    async def ask_for_summary(self, attempt: Attempt, request: Request) -> Reply:
        return self.count(await self.ask_for_step(attempt._replace(speaker=None), request))

    async def ask_for_router(self, model: Model, request: Request) -> Reply | None:
        """Send the router's request, unless a quota is spent. It may come from a tool, so it saves nothing itself."""
        try:
            return self.count(await self._ask(Attempt(model), request))
        except QuotaSpent:
            return None

    def count(self, reply: Reply) -> Reply:
        """Count the tokens of a reply that won't be stored as a step."""
        self.unsaved.append(Tokens(reply.model, reply.usage))
        return reply

    async def _ask(self, attempt: Attempt, request: Request) -> Reply:
        """Where the provider gives no count, record an estimate, or a quota would never be spent."""
        if reason := await quotas.why_spent(self._runtime, self._user):
            raise QuotaSpent(reason)
        (model, speaker, give_up_at), streamed = attempt, 0
        if speaker:
            speaker.begin()
        limit = asyncio.timeout(give_up_at and give_up_at - time.monotonic())

        def count_and_pass_on(text: str) -> None:
            nonlocal streamed
            if not streamed and not limit.expired():
                limit.reschedule(None)  # This model is answering, so it gets all of the run's time.
            streamed += len(text)
            assert speaker
            speaker.say(text)

        try:
            async with limit:
                reply = await model.request(request, count_and_pass_on if speaker else None)
        except BaseException as error:
            if streamed:  # The count comes at the end of a stream, and this one broke or was left.
                self.unsaved.append(_estimate(model, request, streamed))
            if isinstance(error, TimeoutError) and limit.expired():
                raise ModelError(f"{model.name}: No reply in half of the time that the run had.", "transient") from None
            raise
        finally:
            self.has_streamed = speaker is not None and speaker.has_final_text
        if not reply.usage.total_tokens:
            self.unsaved.append(_estimate(model, request, len(str(reply.items))))
        return reply._replace(model=model.name)


def _is_due_to_streaming(error: ModelError, attempt: Attempt) -> bool:
    """Tell whether a request that was not streamed would have got further, as it would under `Agent.run`."""
    if attempt.speaker and attempt.speaker.has_text:  # A model makes no second try after text.
        return error.kind == "transient" and attempt.model.retries > 0
    return error.kind == "rejected" and _STREAM.search(str(error)) is not None


def _estimate(model: Model, request: Request, output_bytes: int) -> Tokens:
    history = sum(min(len(part) // _BYTES_A_TOKEN, _MOST_TOKENS_A_MESSAGE) for part in request.history)
    prefix = (len(request.instructions or "") + len(request.tools)) // _BYTES_A_TOKEN
    return Tokens(model.name, Usage(prefix + history, output_bytes // _BYTES_A_TOKEN + 1), is_estimate=True)

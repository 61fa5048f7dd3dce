"""Failing a run of the Agents SDK whose Chat Completions reply was cut off, as the SDK itself does under Responses.

The SDK drops that format's stop reason before any hook, so the method that fetches a reply is wrapped. Skipping the
calls would not do: the SDK pauses at broken arguments without asking the tool, and keeps them in the session.
"""

import inspect
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import wraps
from typing import Any

from callgate.adapters import stop_reasons
from callgate.errors import needs_extra

with needs_extra("openai-agents"):
    from agents import ModelBehaviorError, OpenAIChatCompletionsModel

_CUT_OFF = "The model's reply was cut off or filtered, so none of its calls ran. Try again, or raise max_tokens."


def refuse_cut_off_replies(is_gated: Callable[[Any], bool]) -> None:
    """From now on, check each reply that has calls, if its request offered a gate's tool."""
    fetch: Any = OpenAIChatCompletionsModel._fetch_response
    signature = inspect.signature(fetch)

    @wraps(fetch)
    async def fetch_and_check(*args: Any, **options: Any) -> Any:
        fetched = await fetch(*args, **options)
        if not any(map(is_gated, signature.bind(*args, **options).arguments["tools"])):
            return fetched
        if isinstance(fetched, tuple):
            return fetched[0], _CheckedStream(fetched[1])
        for choice in (fetched.choices or [])[:1]:
            if choice.message and choice.message.tool_calls and stop_reasons.is_whole(dict(choice)) is False:
                raise ModelBehaviorError(_CUT_OFF)
        return fetched

    OpenAIChatCompletionsModel._fetch_response = fetch_and_check  # type: ignore[method-assign]


class _CheckedStream:
    """Passes a stream on. If it has no stop reason, the arguments of all its calls must be complete."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aiter__(self) -> AsyncIterator[Any]:
        verdicts, arguments = set(), defaultdict[int, list[str]](list)
        async for chunk in self._stream:
            for choice in (each for each in chunk.choices or () if not each.index):
                verdicts.add(stop_reasons.is_whole(dict(choice)))
                for call in (choice.delta and choice.delta.tool_calls) or ():
                    arguments[call.index].append((call.function and call.function.arguments) or "")
            yield chunk
        has_ended = True in verdicts or all(stop_reasons.is_json("".join(texts)) for texts in arguments.values())
        if arguments and (False in verdicts or not has_ended):
            raise ModelBehaviorError(_CUT_OFF)

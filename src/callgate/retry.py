"""Trying again with backoff. A first try that works pays nothing for it, not even the import."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class _Again(Exception):
    """Stands in for the real failure, whose text stamina would log, secrets and all."""


async def retrying(name: str, step: Callable[[], Awaitable[T]], again: Callable[[T], bool], attempts: int) -> T:
    """The first result of `step` that `again` doesn't object to, or the last."""
    result = await step()
    if not again(result):
        return result
    import stamina

    tries = stamina.retry_context(_Again, attempts, None, wait_initial=0.1, wait_max=5, wait_jitter=0.1, name=name)
    with suppress(_Again):
        async for attempt in tries:
            with attempt:
                if attempt.num > 1:
                    result = await step()
                if again(result):
                    raise _Again
    return result

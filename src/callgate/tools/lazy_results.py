"""Run the parts of a result that do their work only as they are read, and tell whether all of that work ran.

These are iterators, coroutines, futures and async iterators. A result is read on a thread, and whatever must be awaited
is handed to one task on the tool's event loop, since an async generator must stay in the task in which it began.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import AsyncContextDecorator, ContextDecorator, suppress
from functools import lru_cache, partial
from types import AsyncGeneratorType, BuiltinFunctionType, FunctionType, GeneratorType, MethodType
from typing import Any

from callgate.protected_tasks import start_task
from callgate.user_code import resolve

_END = object()
_Job = tuple[Callable[[], Awaitable[Any]], Future[Any]]


class NotRead(Exception):
    """A lazy part was not read, because its time has passed."""


@lru_cache(maxsize=1024)
def is_lazy(kind: Any) -> bool:
    is_only_async = issubclass(kind, AsyncIterable) and not issubclass(kind, Iterable)
    return is_only_async or issubclass(kind, Iterator | Awaitable | Future)


def is_unstarted(value: Any) -> bool:
    """Tell whether a value is work that its caller must start: a function, or what a `@contextmanager` gives."""
    # Other context managers, such as a response or a connection, are often the result of work that is done.
    kinds = FunctionType, BuiltinFunctionType, MethodType, partial, ContextDecorator, AsyncContextDecorator
    return issubclass(type(value), kinds)


class LazyParts:
    """The lazy parts of one result. Without a loop, none of them is run."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self.error: BaseException | None = None
        """What one of them raised, or why else the value is no result."""
        self.has_given_items = False
        self.is_late = False
        self.may_start = loop is not None
        self._loop = loop
        self._met: dict[int, tuple[Any, Any]] = {}
        """By id: each part, and what stands for it. A result may be walked twice, but its work runs once."""
        self._open: dict[int, Any] = {}
        self._jobs: asyncio.Queue[_Job] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self._answer: Future[Any] = Future()

    @property
    def is_unfinished(self) -> bool:
        """Tell whether a part was found and has not come to its end."""
        return bool(self._open)

    def read(self, part: Any) -> Any:
        """Return the value of a part that can be awaited, or an iterator over the items of any other."""
        if id(part) not in self._met:
            self._open[id(part)] = part
            if not self.may_start:
                raise NotRead
            is_awaited = isinstance(part, Awaitable | Future)
            self._met[id(part)] = part, self._value_of(part) if is_awaited else self._items_of(part)
        return self._met[id(part)][1]

    def close(self) -> None:
        """Close the generators that were cut off, which may hold a cursor or a file. This blocks."""
        for part in list(self._open.values()):
            with suppress(Exception):
                if isinstance(part, GeneratorType):
                    part.close()
                elif isinstance(part, AsyncGeneratorType):
                    self._on_loop(part.aclose)

    def stop(self) -> None:
        """Start nothing more, and cancel what is being awaited. Call this on the loop."""
        self.is_late = True
        self._answer.cancel()
        if self._task:
            self._task.cancel()

    def _value_of(self, part: Any) -> Any:
        try:
            value = self._on_loop(partial(resolve, part))
        except BaseException as error:
            self._note(error)
            raise
        del self._open[id(part)]
        return value

    def _items_of(self, part: Any) -> Iterator[Any]:
        try:
            for item in part if isinstance(part, Iterable) else self._async_items(aiter(part)):
                self.has_given_items = True
                yield item
        except GeneratorExit:
            raise
        except BaseException as error:
            self._note(error)
            raise
        del self._open[id(part)]

    def _async_items(self, items: AsyncIterator[Any]) -> Iterator[Any]:
        while (item := self._on_loop(lambda: anext(items, _END))) is not _END:
            yield item

    def _note(self, error: BaseException) -> None:
        if not self.is_late:
            self.error = self.error or error

    def _on_loop(self, job: Callable[[], Awaitable[Any]]) -> Any:
        answer = self._answer = Future()
        if self._loop is None or self.is_late:  # Checked after the line above, so that `stop` misses no answer.
            raise NotRead
        self._loop.call_soon_threadsafe(self._submit, (job, answer))
        return answer.result()

    def _submit(self, job: _Job) -> None:
        if not self.is_late:
            self._jobs.put_nowait(job)
            self._task = self._task or start_task(self._serve())

    async def _serve(self) -> None:
        while not self.is_late:
            job, answer = await self._jobs.get()
            try:
                settle = partial(answer.set_result, await job())
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:  # A part's own CancelledError or SystemExit must not end the run.
                settle = partial(answer.set_exception, error)
            with suppress(InvalidStateError):
                settle()

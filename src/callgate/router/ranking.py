"""The router: words, then meaning if it has embeddings, then a model's choice if it has one."""

import heapq
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from callgate.errors import ConfigError
from callgate.models import Model
from callgate.router.picker import choose
from callgate.router.words import WordIndex
from callgate.tools import Tool
from callgate.user_code import call_hook

if TYPE_CHECKING:
    from callgate.router.meaning import MeaningIndex

_log = logging.getLogger("callgate.router")

_MAX_QUERY = 4_000
_MIN_SHORTLIST = 30


class Router:
    """Ranks a catalogue's tools for a request. It saves tokens, and is never the security boundary.

    Args:
        tools: The catalogue.
        embeddings: Adds meaning to words. The name of an ONNX model on Hugging Face, a folder that holds
            one, or a function from a list of texts to a vector for each.
        model: A cheap language model that `pick` lets choose from the best-ranked tools.
    """

    def __init__(
        self,
        tools: Iterable[Tool],
        embeddings: str | os.PathLike[str] | Callable[[list[str]], Any] | None = None,
        model: str | Model | None = None,
    ) -> None:
        if not isinstance(model, str | Model | None):
            raise ConfigError('model= takes a name such as "openai:NAME", or a Model.')
        self.tools = _catalogue(tools)
        self._positions = {tool.name: position for position, tool in enumerate(self.tools)}
        self._model = Model(model) if isinstance(model, str) else model
        self._words = WordIndex(self.tools)
        self._meaning = None if embeddings is None else _meaning_index(self.tools, embeddings)

    def search(self, query: str, k: int = 10) -> list[Tool]:
        """The `k` best tools, best first, however few of them match. Ties keep the catalogue's order."""
        return self._rank(_shorten(query), _count(k), range(len(self.tools)), self._meaning)

    async def pick(self, query: str, k: int = 10, among: Iterable[str] | None = None) -> list[Tool]:
        """Like `search`, over the tools that `among` names, and narrowed by the model if there is one."""
        query, k = _shorten(query), _count(k)
        allowed = self._positions.keys() if among is None else self._positions.keys() & set(among)
        positions = sorted(self._positions[name] for name in allowed)
        if self._model is None or k == 0 or len(positions) < 2:
            return await self._rank_off_loop(query, k, positions)
        shortlist = await self._rank_off_loop(query, max(_MIN_SHORTLIST, 3 * k), positions)
        return await choose(self._model, query, shortlist, k) or shortlist[:k]

    async def _rank_off_loop(self, query: str, k: int, positions: list[int]) -> list[Tool]:
        if self._meaning is not None:
            try:
                ranked: list[Tool] = await call_hook(self._rank, query, k, positions, self._meaning)
                return ranked
            except Exception as error:
                # An embedding service that is down must not take the run with it.
                _log.warning("Embedding failed (%s), so tools are ranked by words.", type(error).__name__)
        return self._rank(query, k, positions, None)

    def _rank(self, query: str, k: int, positions: Iterable[int], meaning: "MeaningIndex | None") -> list[Tool]:
        scores = self._words.scores(query)
        if meaning is not None and query and scores:
            scores = meaning.fuse(query, scores)
        if query in self._positions:
            scores[self._positions[query]] = float("inf")
        return [self.tools[position] for position in heapq.nlargest(k, positions, key=scores.__getitem__)]


def _catalogue(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    catalogue = tuple(tools)
    for tool in catalogue:
        if not isinstance(tool, Tool):
            raise ConfigError(f"Router takes tools, not a {type(tool).__name__}. Use @tool or Tool.from_schema.")
    for name, count in Counter(tool.name for tool in catalogue).items():
        if count > 1:
            raise ConfigError(f"{count} tools are named {name!r}. Give each a name of its own.")
    return catalogue


def _meaning_index(tools: tuple[Tool, ...], embeddings: Any) -> "MeaningIndex":
    if not (embeddings and (callable(embeddings) or isinstance(embeddings, str | os.PathLike))):
        raise ConfigError('embeddings= takes a name such as "Xenova/all-MiniLM-L6-v2", a folder or a function.')
    from callgate.router.meaning import MeaningIndex

    return MeaningIndex(tools, embeddings)


def _shorten(query: str) -> str:
    """People put their request before or after what they paste, so the middle goes."""
    if len(query) > _MAX_QUERY:
        query = f"{query[: _MAX_QUERY // 2]} {query[-_MAX_QUERY // 2 :]}"
    return query.strip()


def _count(k: int) -> int:
    if k < 0:
        raise ConfigError(f"k is a number of tools, so it can't be {k}.")
    return k

"""Ranking by meaning, and its fusion with the ranking by words."""

import os
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

from callgate.errors import ConfigError, needs_extra
from callgate.jsontext import digest, storable
from callgate.router.cache import VectorCache
from callgate.router.text import mostly_cjk, schema_text, spaced
from callgate.tools import Tool

with needs_extra("router"):
    import numpy as np
    from numpy.typing import NDArray

Embed = Callable[[list[str]], Any]
_Vectors = NDArray[np.float32]

_WORDS_SHARE = 0.3
_WORDS_SHARE_CJK = 0.7  # an English model's vectors are mostly noise there, and must not bury a match
_MAX_TEXT = 4_000
_BATCH = 64  # within what hosted embedding APIs take in one request
_PROBES = ["A lighthouse keeper counts eleven herons.", "Die Geige liegt unter dem Apfelbaum."]


class MeaningIndex:
    def __init__(self, tools: Sequence[Tool], embeddings: str | os.PathLike[str] | Embed) -> None:
        self._function: Embed
        if callable(embeddings):
            self._function = embeddings
            identity = self._recognise_function()
        else:
            from callgate.router.encoder import Encoder

            self._function = encoder = Encoder(embeddings)
            identity = encoder.identity
        texts = [_describe(tool) for tool in tools]
        self._vectors = self._load(texts, VectorCache(identity) if identity else None)

    def fuse(self, query: str, word_scores: list[float]) -> list[float]:
        """Mix standard scores. Mixing ranks would forget how far ahead a tool is, and recalls less."""
        (asked,) = self._embed([storable(query)])
        similarity = np.einsum("ij,j->i", self._vectors, asked)  # `@` would wake BLAS's threads
        share = _WORDS_SHARE_CJK if mostly_cjk(query) else _WORDS_SHARE
        fused = (1 - share) * _standardise(similarity) + share * _standardise(np.array(word_scores))
        return list(fused.tolist())

    def _load(self, texts: list[str], cache: VectorCache | None) -> _Vectors:
        stored = {text: cache.get(text) if cache else None for text in texts}
        known = {text: vector for text, vector in stored.items() if vector}
        missing = [text for text in stored if text not in known]
        for start in range(0, len(missing), _BATCH):
            batch = missing[start : start + _BATCH]
            fresh = {text: vector.tobytes() for text, vector in zip(batch, self._embed(batch), strict=True)}
            known |= fresh
            if cache:
                cache.put(fresh)
        if len({len(vector) for vector in known.values()}) > 1:
            raise ConfigError("embeddings= must give vectors that all have the same length.")
        return np.array([np.frombuffer(known[text], np.float32) for text in texts])

    def _embed(self, texts: list[str]) -> _Vectors:
        """A vector of length one for each text."""
        given = self._function(texts)
        problem = "embeddings= must give one vector of finite numbers for each text, all of the same length."
        try:
            vectors = np.array(list(islice(given, len(texts) + 1)), np.float32)
        except (TypeError, ValueError) as error:
            raise ConfigError(problem) from error
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size:
            raise ConfigError(problem)
        if not np.isfinite(vectors).all():
            raise ConfigError(problem)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def _recognise_function(self) -> str | None:
        """A function's name doesn't say which model is behind it, but its answers do.

        They are read coarsely, since hosted models vary in the last digits. None when they tell nothing.
        """
        probes = self._embed(_PROBES)
        if np.array_equal(probes[0], probes[1]):
            return None
        name = getattr(self._function, "__qualname__", type(self._function).__qualname__)
        largest = np.argsort(-probes, kind="stable")[:, :4]
        return digest([name, largest.tolist(), np.rint(probes * 5).astype(int).tolist()])


def _describe(tool: Tool) -> str:
    parts = chain([f"{spaced(tool.name)}:", tool.description], schema_text(tool.parameters))
    return storable(" ".join(parts)[:_MAX_TEXT])


def _standardise(scores: NDArray[Any]) -> NDArray[Any]:
    standard: NDArray[Any] = (scores - scores.mean()) / max(scores.std(), 1e-6)
    return standard

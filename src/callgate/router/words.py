"""Ranking by shared words: BM25F over a tool's name, description and parameters."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from callgate.router.text import Terms, schema_text, terms
from callgate.tools import Tool

_SATURATION = 0.9  # BM25's k1
_LENGTH_PENALTY = 0.4  # BM25's b, at the low end of the usual: a long definition is thorough, not padded
_FIELD_WEIGHTS = (2.0, 1.0, 0.5)  # name, description, parameters
_FRAGMENT_WEIGHT = 0.1  # a word has about five fragments, which together count half as much as it does
_COMMON_FRAGMENT = 100  # one that more tools have says little, and would take most of a search's time

_Postings = dict[str, list[tuple[int, float]]]
"""For each term, the positions of the tools that have it, and what it adds to their scores."""


class WordIndex:
    def __init__(self, tools: Sequence[Tool]) -> None:
        fields = [_fields(tool) for tool in tools]
        self._size = len(tools)
        self._words = _postings([[field.words for field in tool] for tool in fields], 1.0)
        fragments = _postings([[field.fragments for field in tool] for tool in fields], _FRAGMENT_WEIGHT)
        self._fragments = {term: found for term, found in fragments.items() if len(found) <= _COMMON_FRAGMENT}

    def scores(self, query: str) -> list[float]:
        """One score for each tool, in the catalogue's order."""
        scores = [0.0] * self._size
        asked = terms(query, keep_stop_words=True)
        for wanted, postings in ((asked.words, self._words), (asked.fragments, self._fragments)):
            # Not a set: its order, and so the rounding of the sums, would differ between processes.
            for term in dict.fromkeys(wanted):
                for position, score in postings.get(term, ()):
                    scores[position] += score
        return scores


def _fields(tool: Tool) -> list[Terms]:
    return [
        terms(tool.name, keep_stop_words=True),  # `who_am_i` has nothing else
        terms(tool.description, keep_stop_words=False),
        terms(" ".join(schema_text(tool.parameters)), keep_stop_words=False),
    ]


def _postings(tools: list[list[list[str]]], scale: float) -> _Postings:
    postings: _Postings = {}
    for term, frequencies in _frequencies(tools).items():
        rarity = math.log(1 + (len(tools) - len(frequencies) + 0.5) / (len(frequencies) + 0.5))
        postings[term] = [
            (position, scale * rarity * frequency / (frequency + _SATURATION))
            for position, frequency in frequencies.items()
        ]
    return postings


def _frequencies(tools: list[list[list[str]]]) -> dict[str, dict[int, float]]:
    """How often each tool has each term, weighted by the field that holds it and by that field's length."""
    frequencies: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for field, weight in enumerate(_FIELD_WEIGHTS):
        filled = {position: tool[field] for position, tool in enumerate(tools) if tool[field]}
        total = sum(map(len, filled.values()))
        for position, found in filled.items():
            relative_length = len(found) * len(filled) / total
            each = weight / (1 - _LENGTH_PENALTY + _LENGTH_PENALTY * relative_length)
            for term, count in Counter(found).items():
                frequencies[term][position] += count * each
    return frequencies

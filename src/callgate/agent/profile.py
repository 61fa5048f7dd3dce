"""Telling apart agents that have no name: by their instructions, their tools and the file that makes them."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from zlib import crc32

from callgate.jsontext import digest, dumps, loads, storable
from callgate.tools import Tool

_SAMPLE = 32
"""A run stores this many words and tool names. The lowest hashes are a fair sample of all."""


class Source(NamedTuple):
    """Digests of the name and the path of the file that makes an agent."""

    name: str
    path: str

    @classmethod
    def of(cls, path: str) -> "Source":
        return cls(_short(os.path.basename(path)), _short(path))


class Likeness(NamedTuple):
    same_instructions: bool
    same_tools: bool
    keeps_wording: bool

    def is_closer_than(self, other: "Likeness") -> bool:
        return self != other and all(ours >= theirs for ours, theirs in zip(self, other, strict=True))


class Profile(NamedTuple):
    """Digests of what an agent is made of. The model is not among them, since any deploy may change it."""

    instructions: str
    tools: str
    words: frozenset[int]
    tool_names: frozenset[int]
    source: Source | None
    has_servers: bool = False
    """Whether its tools can change by themselves, as an MCP server's do."""

    @classmethod
    def of(cls, instructions: Any, tools: Iterable[Tool], source: Source) -> "Profile":
        text = _text_of(instructions)
        words = re.findall(r"\w+", (text or "").lower())
        described = sorted((tool.name, tool.description) for tool in tools)
        return cls(_short(text), _short(described), _hashes(words), _hashes(name for name, _ in described), source)

    @classmethod
    def of_traces(cls, instructions_digest: str, called_tools: Iterable[str]) -> "Profile":
        """Return what a run with no stored profile shows of its agent."""
        return cls(instructions_digest[:8], "", frozenset(), _hashes(called_tools), None)

    @classmethod
    def read(cls, stored: str) -> "Profile":
        instructions, tools, words, tool_names, *source = loads(stored)
        return cls(instructions, tools, frozenset(words), frozenset(tool_names), Source(*source))

    def as_stored(self) -> str:
        samples = sorted(self.words)[:_SAMPLE], sorted(self.tool_names)[:_SAMPLE]
        return dumps([self.instructions, self.tools, *samples, *(self.source or ())])

    def is_same_as(self, other: "Profile") -> bool:
        return (self.instructions, self.tools) == (other.instructions, other.tools)

    def likeness_to(self, earlier: "Profile") -> Likeness:
        keeps_wording = _keeps_wording(self.words, earlier.words)
        return Likeness(self.instructions == earlier.instructions, self.tools == earlier.tools, keeps_wording)

    def keeps_most_tools_of(self, earlier: "Profile") -> bool:
        """Tell whether it keeps most tools, or else is the very same code, to which a server now offers others."""
        is_same_code = (self.instructions, self.source) == (earlier.instructions, earlier.source)
        return _keeps_most(self.tool_names, earlier.tool_names) or (self.has_servers and is_same_code)

    def may_follow(self, earlier: "Profile") -> bool:
        """Tell whether this may be the earlier agent, as it was or after a deploy."""
        if self.is_same_as(earlier):
            return True
        if not self.keeps_most_tools_of(earlier):
            return False
        if self.source is None or earlier.source is None:
            return True
        return self.source.name == earlier.source.name and _keeps_wording(self.words, earlier.words)


def _keeps_wording(now: frozenset[int], before: frozenset[int]) -> bool:
    """Tell whether nine in ten words are still there. A few words are found in anything, so they may only double."""
    return 10 * len(now & before) >= 9 * len(before) and (len(before) >= _SAMPLE or len(now) <= 2 * len(before))


def _keeps_most(now: frozenset[int], before: frozenset[int]) -> bool:
    """Tell whether more than half of the smaller set is in the other. Adding to a set always keeps it."""
    return not before or 2 * len(now & before) > min(len(now), len(before))


def _text_of(instructions: Any) -> str | None:
    """Return the instructions. A function's answer depends on the user, so take the texts that it is written with."""
    if not callable(instructions):
        return instructions and storable(instructions)
    values: list[Any] = []
    if isinstance(instructions, partial):
        values, instructions = [*instructions.args, *instructions.keywords.values()], instructions.func
    if code := getattr(instructions, "__code__", None):
        values += [
            *code.co_consts,
            *(instructions.__defaults__ or ()),
            *map(instructions.__globals__.get, code.co_names),
        ]
        for cell in instructions.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                values.append(cell.cell_contents)
    texts = [value for value in values if isinstance(value, str)]
    return storable(" ".join(texts) or getattr(instructions, "__qualname__", type(instructions).__qualname__))


def _hashes(texts: Iterable[str]) -> frozenset[int]:
    return frozenset(crc32(storable(text).encode()) % 1_000_000 for text in texts)


def _short(value: Any) -> str:
    return digest(value)[:8]

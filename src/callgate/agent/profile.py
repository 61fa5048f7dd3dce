"""Telling apart agents that have no name: by their instructions, their tools and the file that makes them."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from callgate.jsontext import digest, dumps, loads, storable
from callgate.tools import Tool

_SAMPLE = 16
"""A run stores this many phrases and tool names. The lowest hashes are a fair sample of all."""


class Source(NamedTuple):
    """Digests of the file that makes an agent."""

    name: str
    path: str
    content: str

    @classmethod
    def of(cls, path: str) -> "Source":
        content = ""
        with suppress(OSError):  # Code that is typed at a prompt has no file.
            content = _content_digest(path, os.stat(path).st_mtime_ns)
        return cls(_short(os.path.basename(path)), _short(path), content)


class Likeness(NamedTuple):
    same_instructions: bool
    same_tools: bool
    keeps_most_phrases: bool

    def is_closer_than(self, other: "Likeness") -> bool:
        return self != other and all(ours >= theirs for ours, theirs in zip(self, other, strict=True))


class Profile(NamedTuple):
    """Digests of what an agent is made of. The model is not among them, since any deploy may change it."""

    instructions: str
    tools: str
    phrases: frozenset[int]
    tool_names: frozenset[int]
    source: Source | None
    has_servers: bool = False
    """Whether its tools can change by themselves, as an MCP server's do."""

    @classmethod
    def of(cls, instructions: Any, tools: Iterable[Tool], source: Source) -> "Profile":
        text = _text_of(instructions)
        words = re.findall(r"\w+", (text or "").lower())
        phrases = [" ".join(pair) for pair in pairwise(words)] or words
        described = sorted((tool.name, tool.description) for tool in tools)
        return cls(_short(text), _short(described), _hashes(phrases), _hashes(name for name, _ in described), source)

    @classmethod
    def of_traces(cls, instructions_digest: str, called_tools: Iterable[str]) -> "Profile":
        """Return what a run with no stored profile shows of its agent."""
        return cls(instructions_digest[:8], "", frozenset(), _hashes(called_tools), None)

    @classmethod
    def read(cls, stored: str) -> "Profile":
        instructions, tools, phrases, tool_names, *source = loads(stored)
        return cls(instructions, tools, frozenset(phrases), frozenset(tool_names), Source(*source))

    def as_stored(self) -> str:
        samples = sorted(self.phrases)[:_SAMPLE], sorted(self.tool_names)[:_SAMPLE]
        return dumps([self.instructions, self.tools, *samples, *(self.source or ())])

    def is_same_as(self, other: "Profile") -> bool:
        return (self.instructions, self.tools) == (other.instructions, other.tools)

    def likeness_to(self, earlier: "Profile") -> Likeness:
        keeps_phrases = _keeps_most(self.phrases, earlier.phrases)
        return Likeness(self.instructions == earlier.instructions, self.tools == earlier.tools, keeps_phrases)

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
        # One unchanged file that gives quite different instructions is making several agents from its settings.
        was_edited = self.source.path == earlier.source.path and self.source.content != earlier.source.content
        return was_edited or (self.source.name == earlier.source.name and _keeps_most(self.phrases, earlier.phrases))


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


@lru_cache(maxsize=64)
def _content_digest(path: str, modified: int) -> str:
    return f"{crc32(Path(path).read_bytes()):x}"

"""The tools that a gate has now, under their own names and the names that providers accept."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from types import MethodType
from typing import Any, cast

from callgate.errors import ConfigError
from callgate.forks import cached_property
from callgate.ledger import Ledger
from callgate.models import wire_names
from callgate.models.wire import Definition
from callgate.policy.faults import KnownTools
from callgate.tools import Tool
from callgate.tools.function import FunctionTool
from callgate.tools.secrets import Secrets


class Toolset(ABC):
    """Tools that can change while the gate runs, such as those of MCP servers."""

    @abstractmethod
    def current(self) -> Sequence[Tool]:
        """Return the tools, as the same object while nothing has changed. Every call asks, so do no I/O here."""

    def may_offer(self, pattern: str) -> bool:
        """Tell whether a tool that is absent now may come to match this name or glob of the policy's."""
        return False

    def awaits(self, pattern: str) -> bool:
        """Tell whether such a tool may yet turn up, unlike one that the application has excluded."""
        return self.may_offer(pattern)

    def use_ledger(self, ledger: Ledger) -> None:  # noqa: B027
        """Take the gate's ledger, for what must outlast the process. The tools may change as a result."""

    def close(self) -> None:  # noqa: B027
        """Release what the tools hold. The gate calls this when it closes."""

    def __iter__(self) -> Iterator[Tool]:
        return iter(self.current())


class Snapshot:
    """The catalogue at one moment."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools: dict[str, Tool] = {}
        for tool in tools:
            if tool.name in self.tools:
                raise ConfigError(f"Two tools are named {tool.name!r}. Give one another with name=.")
            self.tools[tool.name] = tool
        self.wire_names = wire_names(self.tools)
        self._names = {wire: name for name, wire in self.wire_names.items()}

    def plus(self, tool: Tool) -> "Snapshot":
        """Return a copy with one more tool, whose name every provider must accept as it is."""
        extended = copy.copy(self)
        extended.tools = self.tools | {tool.name: tool}
        extended.wire_names = self.wire_names | {tool.name: tool.name}
        return extended

    def own_name(self, wire_name: str) -> str:
        return self._names.get(wire_name, wire_name)

    def definitions(self, names: Iterable[str]) -> list[Definition]:
        tools = [self.tools[name] for name in names]
        return [Definition(self.wire_names[tool.name], tool.description, tool.offered_parameters) for tool in tools]

    @cached_property
    def secrets(self) -> Secrets:
        """Whatever any tool declares secret. It is masked in a call whose tool's name is wrong."""
        return Secrets(frozenset(name for tool in self.tools.values() for name in tool.schema.secrets.declared))


class Catalogue:
    def __init__(self, tools: Iterable[Tool | Iterable[Tool]]) -> None:
        found = list(_flatten(tools))
        self._fixed = [item for item in found if isinstance(item, Tool)]
        self.toolsets = [item for item in found if isinstance(item, Toolset)]
        self._take_snapshot()

    def use_ledger(self, ledger: Ledger) -> None:
        """Give each toolset the ledger. A tool that was picked out of its set is dropped if the set then drops it."""
        picked = {tool: toolset for tool in self._fixed if (toolset := getattr(tool, "toolset", None))}
        if toolsets := dict.fromkeys([*self.toolsets, *picked.values()]):
            for toolset in toolsets:
                toolset.use_ledger(ledger)
            offered = {tool.digest for toolset in set(picked.values()) for tool in toolset}
            self._fixed = [tool for tool in self._fixed if tool not in picked or tool.digest in offered]
            self._take_snapshot()

    def _take_snapshot(self) -> None:
        parts = [toolset.current() for toolset in self.toolsets]
        self._latest = parts, Snapshot([*self._fixed, *(tool for part in parts for tool in part)])

    def now(self) -> Snapshot:
        seen, snapshot = self._latest
        if not seen:
            return snapshot
        parts = [toolset.current() for toolset in self.toolsets]
        if any(part is not old for part, old in zip(parts, seen, strict=True)):
            # A name stays with its source: a tool that turns up later can't take over another's, in any spelling.
            tools = {wire_name(tool.name): tool for tool in self._fixed}
            for part, old in zip(parts, seen, strict=True):
                own = {tool.name for tool in old if snapshot.tools.get(tool.name) is tool}
                taken = {wire for name, wire in snapshot.wire_names.items() if name not in own}
                for tool in part:
                    if (wire := wire_name(tool.name)) not in taken:
                        tools.setdefault(wire, tool)
            snapshot = Snapshot(tools.values())
            self._latest = parts, snapshot
        return snapshot

    def __contains__(self, name: object) -> bool:
        return name in self.now().tools

    def may_offer(self, pattern: str) -> bool:
        return any(toolset.may_offer(pattern) for toolset in self.toolsets)

    def awaits(self, pattern: str) -> bool:
        return any(toolset.awaits(pattern) for toolset in self.toolsets)

    def known(self) -> KnownTools:
        """Return what a policy is checked against."""
        return KnownTools(self.now().tools, self.may_offer, self.awaits)


def wire_name(name: str) -> str:
    return wire_names([name])[name]


def _flatten(item: Any) -> Iterator[Tool | Toolset]:
    # From Python 3.13 on, `@classmethod` over `@tool` doesn't bind the tool.
    if isinstance(item, MethodType) and isinstance(item.__func__, FunctionTool):
        item = item.__func__.__get__(None, cast(type, item.__self__))
    if getattr(item, "needs_instance", False):
        raise ConfigError(f"Tool {item.name!r} is a method. Pass it from an instance, not from the class.")
    if isinstance(item, Tool | Toolset):
        yield item
    elif isinstance(item, Iterable) and not isinstance(item, str | bytes | dict):
        for inner in item:
            yield from _flatten(inner)
    else:
        name = getattr(item, "__name__", None) or repr(item)[:60]
        raise ConfigError(f"{name} is not a tool. Decorate it with @tool, or use Tool.from_schema.")

"""Whose a run is. An agent goes by its name, or if it has none by its profile."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from callgate.agent.profile import Profile, Source
from callgate.agent.window import Prefix
from callgate.gate.catalogue import Snapshot
from callgate.ledger.rows import CallRow, ConversationRow, RunRow

if TYPE_CHECKING:
    from callgate.agent.agent import Agent

log = logging.getLogger("callgate")
DEFAULT_NAME = "agent"
_OTHER = "was started by an agent with no name, and with other instructions or tools"
_FIX = 'Give each agent its own name=. The one with name="agent" takes over all runs that were started with no name.'
_HAD_NO_NAME = 'That is the name of an agent that was given none. To finish its runs, use one with name="agent".'
_unnamed: WeakValueDictionary[int, "Agent"] = WeakValueDictionary()
"""The agents of this process that have no name."""


class Identity:
    """What an agent knows of itself besides its name."""

    def __init__(self, path: str, *, is_named: bool) -> None:
        self.source, self.is_named = Source.of(path), is_named
        self._latest: tuple[Any, Snapshot, Source, Profile] | None = None
        self.warned_of: set[str | None] = set()

    def profile(self, instructions: Any, catalogue: Snapshot) -> Profile:
        """Return the profile as it is now, since an MCP server can change the tools."""
        latest, parts = self._latest, (instructions, catalogue, self.source)
        if latest is None or latest[:3] != parts:
            latest = self._latest = (*parts, Profile.of(instructions, catalogue.tools.values(), self.source))
        return latest[3]


def register(agent: "Agent") -> None:
    """Make an agent with no name known to the others in this process."""
    if not agent._identity.is_named:
        _unnamed[id(agent)] = agent


def stored_profile(agent: "Agent") -> str | None:
    """Return what a new run keeps of its agent. A name of its own is enough."""
    return _profile(agent).as_stored() if agent.name == DEFAULT_NAME else None


def why_not_own(
    agent: "Agent", run: RunRow, conversation: ConversationRow, calls: Iterable[CallRow], *, was_given: bool = False
) -> str | None:
    """Say why this agent may not go on with a run, or return None if it may.

    With `was_given`, the application has handed this agent the run's id, which counts for more than its wording.
    """
    if run.agent != agent.name:
        refusal = f"Run {run.id!r} belongs to the agent named {run.agent!r}, not to {agent.name!r}."
        return f"{refusal} {_HAD_NO_NAME}" if run.agent == DEFAULT_NAME else refusal
    if agent._identity.is_named:
        return None
    if run.agent_profile:
        started_by = Profile.read(run.agent_profile)
    else:
        prefix = Prefix.read(conversation.prefix)
        started_by = Profile.of_traces(prefix.instructions if prefix else "", (c.tool for c in calls if c.effect))
    if _is_best_match(agent, started_by, was_given=was_given):
        return None
    return f"Run {run.id!r} {_OTHER}. {_FIX}"


def warn_of_left_run(agent: "Agent", run: RunRow) -> None:
    """Log that a due run is left, once for each agent that started such runs. Perhaps nobody else will take it."""
    if run.agent_profile not in agent._identity.warned_of:
        agent._identity.warned_of.add(run.agent_profile)
        log.warning("Run %r %s, so this agent leaves it. %s", run.id, _OTHER, _FIX)


def _is_best_match(agent: "Agent", started_by: Profile, *, was_given: bool) -> bool:
    own = _profile(agent)
    if own.is_same_as(started_by):
        return True
    rivals = [rival for rival in map(_profile, _others_on_ledger(agent)) if not rival.is_same_as(own)]
    fits = own.keeps_most_tools_of(started_by) if was_given else own.may_follow(started_by)
    return fits and all(
        own.likeness_to(started_by).is_closer_than(rival.likeness_to(started_by))
        for rival in rivals
        if rival.may_follow(started_by)
    )


def _others_on_ledger(agent: "Agent") -> list["Agent"]:
    ledger = agent.gate._runtime.ledger.database.name
    others = [other for reference in _unnamed.valuerefs() if (other := reference()) and other is not agent]
    return [
        other
        for other in others
        if not other.gate._runtime.is_closed and other.gate._runtime.ledger.database.name == ledger
    ]


def _profile(agent: "Agent") -> Profile:
    catalogue = agent.gate._runtime.catalogue
    return agent._identity.profile(agent.instructions, catalogue.now())._replace(has_servers=bool(catalogue.toolsets))

"""The agents that one service has, and which of their gates a request, a run or a call belongs to."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from callgate.agent import Agent
from callgate.agent.identity import DEFAULT_NAME
from callgate.errors import ConfigError, NotPermitted, did_you_mean
from callgate.gate import Gate, pauses
from callgate.gate.gate import runtime_of
from callgate.gate.runtime import Runtime
from callgate.gate.states import Door
from callgate.ledger import Transaction, queries
from callgate.ledger.rows import CallRow, RunRow
from callgate.notices import Audience
from callgate.policy import Policy
from callgate.user import User

Served = Agent | Gate | Sequence[Agent | Gate]


class Applications:
    """One gate, or agents with different names on one ledger."""

    def __init__(self, served: Served) -> None:
        listed = _checked(list(served) if isinstance(served, list | tuple) else [served])
        self.agents = {app.name: app for app in listed if isinstance(app, Agent)}
        gates = [app.gate if isinstance(app, Agent) else app for app in listed]
        self._runtimes = {gate: runtime_of(gate) for gate in gates}
        self.gates, self.runtimes = list(self._runtimes), list(self._runtimes.values())
        for name, agent in self.agents.items():
            _check_same_ledger(next(iter(self.agents.values())), agent)
            runtime = self._runtimes[agent.gate]
            for other in self.runtimes:
                if other is not runtime:  # A call that comes through no agent must still find its gate again.
                    runtime.agent_name, other.other_gates[name] = runtime.agent_name or name, runtime

    def agent_named(self, name: str | None) -> Agent:
        """Return the agent that a request names. It may name none where there is only one."""
        if name in self.agents or (name is None and len(self.agents) == 1):
            return self.agents[name or next(iter(self.agents))]
        names = ", ".join(map(repr, self.agents))
        if name is None:
            raise ConfigError(f"This service has several agents. Name one in `agent`: {names}.")
        has = f"This service has {names}." if names else "This service has only a gate, so leave `agent` out."
        raise ConfigError(f"There is no agent {name!r:.80}.{did_you_mean(name, self.agents)} {has}")

    def gate_named(self, agent: str | None) -> Gate:
        """Return the gate of the agent that a request names. It may name none where there is only one gate."""
        return self.gates[0] if agent is None and len(self.gates) == 1 else self.agent_named(agent).gate

    def agent_of(self, run: RunRow) -> Agent | None:
        """Return the agent that drives a run, if it is one of ours."""
        return self.agents.get(run.agent or "") if run.door == Door.AGENT else None

    def gate_of(self, run: RunRow) -> Gate:
        """Return the gate of a run. For one that another application has made, that is the first."""
        return agent.gate if (agent := self.agents.get(run.agent or "")) else self.gates[0]

    def gate_for(self, tx: Transaction, call: CallRow) -> Gate:
        """Return the gate of a call. For one that another application has made, that is the first with its tool."""
        if len(self.gates) == 1:
            return self.gates[0]
        if agent := self.agents.get(queries.run(tx, call.run_id).agent or ""):
            return agent.gate
        tools = {gate: tool for gate in self.gates if (tool := gate.tools.get(call.tool))}
        return next(iter([*(gate for gate in tools if tools[gate].meaning == call.definition), *tools, *self.gates]))

    def runtime_for(self, tx: Transaction, call: CallRow) -> Runtime:
        return self._runtimes[self.gate_for(tx, call)]

    def policy_for(self, tx: Transaction, call: CallRow) -> Policy:
        return self.runtime_for(tx, call).policy

    def policy_of(self, run: RunRow) -> Policy:
        return self._runtimes[self.gate_of(run)].policy

    @property
    def policies(self) -> list[Policy]:
        return [runtime.policy for runtime in self.runtimes]

    @property
    def audience(self) -> Audience:
        """The receivers of all gates. As always on one ledger, each gets the notices of every gate."""
        audiences = [runtime.audience for runtime in self.runtimes]
        receivers = {receiver.id: receiver for each in audiences for receiver in each.receivers}
        return Audience(tuple(receivers.values()), next(filter(None, (each.public_url for each in audiences)), None))

    @property
    def tool_names(self) -> list[str]:
        return sorted({name for runtime in self.runtimes for name in runtime.catalogue.now().tools})

    def is_staff_anywhere(self, person: User) -> bool:
        return any(policy.is_staff(person) for policy in self.policies)

    def is_staff_for(self, person: User, tools: Sequence[str]) -> bool:
        """Tell whether a person is staff by the policy of each gate that has one of these tools."""
        return all(policy.is_staff(person) for policy in self._policies_for(tools))

    async def pause(self, tools: Sequence[str], by: User, reason: str | None) -> None:
        """Do as `Gate.pause`. A pause goes by a tool's name, so it holds for each gate that has such a tool."""
        everywhere, catalogues = self._pauses_everywhere(by, tools), [each.catalogue for each in self.runtimes]
        await pauses.pause(self.runtimes[0], tools, by, reason, everywhere=everywhere, catalogues=catalogues)

    async def unpause(self, tools: Sequence[str], by: User) -> None:
        everywhere, catalogues = self._pauses_everywhere(by, tools), [each.catalogue for each in self.runtimes]
        await pauses.unpause(self.runtimes[0], tools, by, everywhere=everywhere, catalogues=catalogues)

    def _pauses_everywhere(self, by: User, tools: Sequence[str]) -> bool:
        """Tell whether a person's pause is for all tenants. Refuse one that some gate's policy doesn't let them set."""
        policies = self._policies_for(tools)
        if not all(policy.is_operator(by) for policy in policies):
            raise NotPermitted(f"{by.id!r} has no role with which people answer for the calls of others.")
        if len({policy.is_staff(by) for policy in policies}) > 1:
            raise NotPermitted(f"{by.id!r} is staff for only some of the agents with these tools. Name fewer tools.")
        return self.is_staff_for(by, tools)

    def _policies_for(self, patterns: Sequence[str]) -> list[Policy]:
        def has_one(runtime: Runtime) -> bool:
            names = runtime.catalogue.now().tools
            is_there = any(fnmatchcase(name, pattern) for pattern in patterns for name in names)
            return is_there or any(map(runtime.catalogue.may_offer, patterns))

        return [runtime.policy for runtime in self.runtimes if has_one(runtime)] or self.policies[:1]


def _checked(listed: Sequence[object]) -> list[Agent | Gate]:
    apps = [app for app in listed if isinstance(app, Agent | Gate)]
    if not listed or len(apps) < len(listed):
        given = next((f"a {type(app).__name__}" for app in listed if app not in apps), "an empty list")
        raise ConfigError(f"The service takes an Agent, a Gate or a list of agents, not {given}.")
    names = [app.name for app in apps if isinstance(app, Agent)]
    if len(apps) > max(len(names), 1):
        raise ConfigError(
            "Requests choose among several applications by an agent's name, and a Gate has none. "
            'Wrap it as Agent(gate=gate, name="..."), or put name = "..." at the top of its TOML file.'
        )
    for name in names:
        if names.count(name) > 1:
            note = ", the name of an agent that was given none" if name == DEFAULT_NAME else ""
            raise ConfigError(f"Two agents are named {name!r}{note}. Give each its own name=.")
    return apps


def _check_same_ledger(first: Agent, other: Agent) -> None:
    one, another = (runtime_of(agent.gate).ledger for agent in (first, other))
    if one.place != another.place:
        raise ConfigError(
            f"The agents {first.name!r} and {other.name!r} have different ledgers ({one.database.name} and "
            f"{another.database.name}), and a service has one. Give their gates the same file or URL, "
            "or set CALLGATE_LEDGER."
        )

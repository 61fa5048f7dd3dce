"""A copy of the application for one trial: a ledger of its own, and stand-ins for the tools that must not run."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from callgate.agent import Agent
from callgate.errors import ConfigError
from callgate.evals.cases import Case
from callgate.gate import Gate
from callgate.gate.catalogue import Catalogue
from callgate.gate.gate import runtime_of
from callgate.models import Model
from callgate.tools import Deferred, Tool

App = Agent | Callable[..., Agent]
"""An agent, or `build(ledger=..., data=...)`, which makes one with fresh data in the folder `data`."""
STAND_IN = {"ok": True, "stand_in": "This is an evaluation. The real tool was not run."}


class Stage(NamedTuple):
    agent: Agent
    data: Path | None
    """None where all trials share the application's data."""
    stand_ins: frozenset[str]
    writes_are_real: bool


@contextmanager
def staged(app: App, model: Model | None, case: Case | None, real_writes: bool) -> Iterator[Stage]:
    results, ends = (case.results, case.ends) if case else ({}, set())
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="callgate-eval-", ignore_cleanup_errors=True)))
        if isinstance(app, Agent):
            agent, data = app, None
        else:
            (data := folder / "data").mkdir()
            agent = _built(app, folder / "unused.db", data)
            stack.callback(agent.gate.close)
        real = runtime_of(agent.gate)
        tools = dict(real.catalogue.now().tools)
        writes = [name for name, tool in tools.items() if tool.effect == "write"]
        replaced = {name: Deferred() if name in ends else STAND_IN for name in writes if not real_writes} | results
        tools |= {name: _stand_in(tools[name], result) for name, result in replaced.items()}
        # Without `on_alert`: a poor model must not page anyone.
        shared = {"deps": real.deps, "deps_factory": real.deps_factory, "load_user": real.load_user}
        gate = stack.enter_context(Gate([], ledger=folder / "ledger.db", **shared))
        runtime = runtime_of(gate)
        runtime.catalogue, runtime.policy = Catalogue(tools.values()), real.policy
        understudy = copy.copy(agent)
        understudy.gate, understudy.model = gate, model or agent.model
        all_real = real_writes and replaced.keys().isdisjoint(writes)
        yield Stage(understudy, data, frozenset(replaced), all_real)


def _built(build: Callable[..., Agent], ledger: Path, data: Path) -> Agent:
    agent = build(ledger=ledger, data=data)
    if not isinstance(agent, Agent):
        raise ConfigError(f"build(ledger=..., data=...) must give an Agent, not a {type(agent).__name__}.")
    return agent


def _stand_in(tool: Tool, result: Any) -> Tool:
    other = copy.copy(tool)
    other.handler, other.is_async, other.verify = lambda *_: result, False, None
    if result is STAND_IN:
        # Later calls must meet the policy as they would after the real result.
        other.trusted, other.trusted_fields = tool.trusts(None) or () in tool.trusted_fields, ()
    return other

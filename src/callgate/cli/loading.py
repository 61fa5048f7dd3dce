"""From the APP of a command line to its agent or gate, and from `--ledger` to a ledger that exists."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module, util
from pathlib import Path
from typing import Any, NamedTuple

from callgate import databases, examples
from callgate.agent import Agent
from callgate.cli import exits
from callgate.envfile import LEDGER_VARIABLE
from callgate.errors import ConfigError, LedgerError, did_you_mean
from callgate.gate import Gate
from callgate.gate.gate import runtime_of
from callgate.ledger.ledger import Ledger
from callgate.ledger.location import (
    STAND_IN,
    NoLedger,
    choose_ledger,
    if_missing,
    named_by_dotenv,
    refuse_new_default_above_another,
)
from callgate.user import User

EXAMPLES = examples.NAMES
_NAMED = re.compile(r"(.+):([^\W\d][\w-]*)(?:\(\))?")


class Loaded(NamedTuple):
    app: Agent | Gate
    user: User | None
    """The module's `user`: who acts when the command line names nobody."""


def load(spec: str, ledger: str | None = None) -> Loaded:
    """Import APP. `ledger` is the value of `--ledger`."""
    apps, user = _load(spec, ledger)
    return Loaded(_only_one(apps, spec), user)


def load_all(specs: list[str], ledger: str | None = None) -> list[Agent | Gate]:
    """Import each APP, any of which may be a list of agents. No file runs twice, so agents keep their shared gate."""
    before, apps = dict(sys.modules), []
    for spec in specs:
        new = [module for name, module in list(sys.modules.items()) if before.get(name) is not module]
        imported = {str(inspect.getattr_static(module, "__file__", "")): module for module in new}
        apps += _load(spec, ledger, prefers_list=True, imported=imported)[0]
    return apps


def _load(
    spec: str, ledger: str | None, *, prefers_list: bool = False, imported: Mapping[str, Any] = {}
) -> tuple[list[Agent | Gate], User | None]:
    named = _NAMED.fullmatch(spec)
    place, name = (named[1], named[2]) if named else (spec, None)
    if ledger is not None:
        os.environ[LEDGER_VARIABLE] = ledger = ledger_for(ledger)
    with named_by_dotenv(None) if ledger else nullcontext(), _running_users_code():
        source = _source(place, imported)
        if prefers_list and not hasattr(source, "agent") and _is_list_of_agents(getattr(source, "agents", None)):
            name = name or "agents"  # Even beside a `gate` that they share.
        apps = _apps_in(source, place, name)
    if ledger and not all(uses_ledger(gate, ledger) or has_stand_in(gate) for gate in map(gate_of, apps)):
        _close(apps)
        raise ConfigError(
            f"--ledger can't apply: {place} names its own ledger. Drop the flag, or take `ledger` out of the app."
        )
    user = getattr(source, "user", None)
    return apps, user if isinstance(user, User) else None


def _only_one(apps: list[Agent | Gate], spec: str) -> Agent | Gate:
    if len(apps) > 1:
        _close(apps)
        names = [app.name for app in apps if isinstance(app, Agent)]
        raise ConfigError(f"{spec} has several agents ({', '.join(names)}). Name one, as in FILE:{names[0]}")
    return apps[0]


def _close(apps: list[Agent | Gate]) -> None:
    for gate in set(map(gate_of, apps)):
        gate.close()


def load_builder(spec: str) -> tuple[Agent | Callable[..., Agent], User | None]:
    """The module's `build(ledger=..., data=...)` where it has one, which gives fresh data each time; else its agent."""
    named = _NAMED.fullmatch(spec)
    place, name = (named[1], named[2]) if named else (spec, None)
    with _running_users_code():
        source = _source(place)
        user = user if isinstance(user := getattr(source, "user", None), User) else None
        build = getattr(source, name or "build", None)
        if callable(build) and {"ledger", "data"} <= inspect.signature(build).parameters.keys():
            return build, user
        apps = _apps_in(source, place, name)
    return agent_of(_only_one(apps, spec)), user


@contextmanager
def no_ledger() -> Iterator[None]:
    """Keep the ledger of an app that is loaded meanwhile in memory, unless it names one that exists."""
    before = os.environ.get(LEDGER_VARIABLE)
    os.environ[LEDGER_VARIABLE] = ":memory:"
    try:
        with named_by_dotenv(None), if_missing("stand in"):
            yield
    finally:
        del os.environ[LEDGER_VARIABLE]
        if before is not None:
            os.environ[LEDGER_VARIABLE] = before


@contextmanager
def existing_ledger() -> Iterator[None]:
    """Refuse to create a ledger meanwhile, for a command that starts no work."""
    try:
        with if_missing("refuse"):
            yield
    except NoLedger as error:
        raise LedgerError(f"{error} Name one with --ledger, --app or CALLGATE_LEDGER.") from None


def ledger_for(flag: str | None, config: str | None = None) -> str:
    """Return the ledger that `--ledger` names, or else that of a configuration file or of the working folder."""
    if flag is None and config and Path(config).is_file():  # A pipe has no folder.
        return choose_ledger(None, Path(config).resolve().parent)
    return choose_ledger(flag, Path.cwd())


def load_app(spec: str, ledger: str | None = None) -> Agent | Gate:
    return load(spec, ledger).app


def load_agent(spec: str, ledger: str | None = None, models: list[str] | None = None) -> Agent:
    return agent_of(load_app(spec, ledger), models)


def agent_of(app: Agent | Gate, models: list[str] | None = None) -> Agent:
    """Return the app as an agent. `models` are the values of `--model`, which replace all of its own."""
    if not isinstance(app, Agent):
        app.close()
        raise ConfigError(
            'This command needs an Agent, and the app has only a Gate. Add: agent = Agent("openai:NAME", gate)'
        )
    if chosen := list(filter(None, models or ())):  # A script may pass a variable that is not set.
        app.model = chosen
    return app


def gate_of(app: Agent | Gate) -> Gate:
    return app.gate if isinstance(app, Agent) else app


def is_mcp_file(app: str) -> bool:
    return app.lower().endswith(".json") and Path(app).is_file()


def open_gate(ledger: str | None = None, app: str | None = None, *, create: bool = False) -> Gate:
    """Return a gate for listing, answering and auditing: the app's, or one with no tools."""
    if create and ledger is None and app is None:
        refuse_new_default_above_another()
    with nullcontext() if create else existing_ledger():
        if app and not is_mcp_file(app):
            return _gate_for_answers(_load(app, ledger)[0])
        return Gate([], ledger=ledger_for(ledger, app))  # An MCP file's servers needn't start for this.


def _gate_for_answers(apps: list[Agent | Gate]) -> Gate:
    """Return the apps' gate. Of several, one's tools and policy would be wrong for another's calls, so use none."""
    first, *others = dict.fromkeys(map(gate_of, apps))
    if not others:
        return first
    url = runtime_of(first).ledger.url
    _close(apps)
    return Gate([], ledger=url)


@contextmanager
def open_ledger(ledger: str | None, app: str | None) -> Iterator[Ledger]:
    """Open the ledger that `open_gate` would, for a command that needs nothing else."""
    with open_gate(ledger, app) as gate:
        yield runtime_of(gate).ledger


def uses_ledger(gate: Gate, url: str) -> bool:
    return databases.locate(runtime_of(gate).ledger.url) == databases.locate(url)


def has_stand_in(gate: Gate) -> bool:
    return runtime_of(gate).ledger.url == STAND_IN


class _NoApp(ConfigError):
    """APP names nothing, which is no fault of the user's code."""


@contextmanager
def _running_users_code() -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # Stdout is for the command's result.
            yield
    except LedgerError:
        raise
    except _NoApp as error:
        raise ConfigError(str(error)) from None
    except (Exception, SystemExit) as error:
        raise ConfigError(exits.describe(error)) from error


def _source(place: str, imported: Mapping[str, Any] = {}) -> Any:
    _make_importable(Path.cwd())
    path = Path(place).expanduser()
    if (path / "app.py").is_file():
        path /= "app.py"
    if path.is_file() and path.suffix.lower() == ".toml":
        return import_module("callgate.service.config").load(path)
    if path.is_file() and path.suffix.lower() == ".py":
        return imported.get(str(path.resolve())) or _import_file(path)
    if place in EXAMPLES and not Path(f"{place}.py").is_file():
        return import_module(f"callgate.examples.{place}.app")
    if path.suffix.lower() in (".py", ".toml") or not all(part.isidentifier() for part in place.split(".")):
        raise _not_found(place)
    try:
        return import_module(place)
    except ModuleNotFoundError as error:
        if f"{place}.".startswith(f"{error.name}."):
            raise _not_found(place) from None
        raise


def _not_found(place: str) -> _NoApp:
    hint = did_you_mean(place, [*EXAMPLES, *(path.name for path in Path().glob("*.py"))])
    return _NoApp(
        f"There is no app at {place!r:.200}.{hint} APP is a .py or .toml file, a module, "
        f"a folder with app.py, or an example ({', '.join(EXAMPLES)})."
    )


def _import_file(path: Path) -> Any:
    """As Python would run it, its neighbours being importable; and inside its package, if it has one."""
    path = path.resolve()
    root, name = path.parent, path.stem
    _make_importable(root)
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, name = root.parent, f"{root.name}.{name}"
    if str(root) not in sys.path:
        sys.path.append(str(root))
    if name in sys.modules or name in sys.stdlib_module_names:
        name += "_as_app"
    spec = util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise _not_found(str(path))
    sys.modules[name] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _apps_in(source: Any, place: str, name: str | None) -> list[Agent | Gate]:
    if isinstance(source, Agent | Gate):
        return [source]
    name = name or _usual_name(source, place)
    if not hasattr(source, name):
        listed = (agent for member in vars(source).values() if _is_list_of_agents(member) for agent in member)
        if agent := next((agent for agent in listed if agent.name == name), None):
            return [agent]
        raise _NoApp(f"{place} has no {name!r}.{did_you_mean(name, dir(source))}")
    found = getattr(source, name)
    if callable(found):
        found = found()
    if _is_list_of_agents(found):
        return list(found)
    if not isinstance(found, Agent | Gate):
        raise _NoApp(f"{place}:{name} gives a {type(found).__name__}, not an Agent or a Gate, or a list of agents.")
    return [found]


def _is_list_of_agents(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(each, Agent) for each in value)


def _usual_name(source: Any, place: str) -> str:
    members = {name: getattr(source, name, None) for name in dir(source) if not name.startswith("__")}
    lists = [name for name, member in members.items() if _is_list_of_agents(member)]
    for name in ("agent", "gate"):
        if name in lists:
            return name
        if isinstance(member := members.get(name), Agent | Gate) or callable(member):
            # An agent under another name still comes before its own gate.
            agents = [key for key, value in members.items() if isinstance(value, Agent) and value.gate is member]
            return agents[0] if len(agents) == 1 else name
    for kind in (Agent, Gate):
        found = list({id(value): key for key, value in members.items() if isinstance(value, kind)}.values())
        if kind is Agent and len(found) != 1 and len(lists) == 1:
            return lists[0]
        if len(found) > 1:
            raise _NoApp(f"{place} has several apps ({', '.join(found)}). Name one, as in {place}:{found[0]}")
        if found:
            return found[0]
    raise _NoApp(f"{place} has no Agent or Gate. Define `agent` or `gate`, or name a function: {place}:NAME")

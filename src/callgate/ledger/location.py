"""Decide which ledger is meant, and whether it may be created.

A program that opens a new ledger by mistake has forgotten every write, and would run each again. So the working folder
never decides silently: where two ledgers could be meant, both are named and neither is opened.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from callgate import databases
from callgate.envfile import LEDGER_VARIABLE, ledger_named_in
from callgate.errors import ConfigError, LedgerError
from callgate.ledger.address import parse_address, without_password
from callgate.ledger.application import Application, application_in, find_application

T = TypeVar("T")
Place = Path | str | None
IfMissing = Literal["create", "refuse", "stand in"]
STAND_IN = "sqlite:///:memory:"
"""The URL of the empty ledger that takes the place of a missing one."""
_DEFAULT = "callgate.db"
_NAME_IT = f"set {LEDGER_VARIABLE} to its absolute path or URL, or pass it as Gate(ledger=...)"
_if_missing: ContextVar[IfMissing] = ContextVar("if_missing", default="create")
_from_dotenv: ContextVar[str | None] = ContextVar("from_dotenv", default=None)


class NoLedger(LedgerError):
    """There is no ledger at this address, and none was to be created."""


class Location(NamedTuple):
    url: str
    may_create: bool


def if_missing(action: IfMissing) -> AbstractContextManager[None]:
    """Say what happens, within this block, where a file or a database holds no ledger yet."""
    return _setting(_if_missing, action)


def named_by_dotenv(value: str | None) -> AbstractContextManager[None]:
    """Say that CALLGATE_LEDGER has this value only because the working folder's `.env` was loaded."""
    return _setting(_from_dotenv, value)


def locate_ledger(url: str | os.PathLike[str] | None) -> Location:
    """Return where the ledger is, given what the application said."""
    url, may_create = choose_ledger(url), _if_missing.get() == "create"
    if not may_create and isinstance(path := databases.locate(url), Path) and not path.exists():
        return Location(stand_in_for(f"There is no ledger at {path}."), True)
    return Location(url, may_create or databases.locate(url) is None)


def stand_in_for(refusal: str) -> str:
    """Return the URL to open in place of a missing ledger, or raise the refusal."""
    if _if_missing.get() != "stand in":
        raise NoLedger(refusal)
    return STAND_IN


def choose_ledger(given: str | os.PathLike[str] | None = None, folder: Path | None = None) -> str:
    """Return a URL or an absolute path: `given`, else CALLGATE_LEDGER, else callgate.db in the application's folder.

    `folder` is that folder, for an application that isn't a Python file.
    """
    text = os.environ.get(LEDGER_VARIABLE) if given is None else _as_text(given)
    place = Path(_DEFAULT) if text is None else parse_address(text, LEDGER_VARIABLE if given is None else "The ledger")
    is_from_dotenv = given is None and text is not None and text == _from_dotenv.get()
    if text and not is_from_dotenv and not (isinstance(place, Path) and not place.is_absolute()):
        return text
    app = application_in(folder) if folder else find_application()
    if is_from_dotenv:
        return _loaded_from_dotenv(place, app)
    assert isinstance(place, Path)
    if given is not None:
        return _given_by_application(place, app)
    return _relative_variable(place, text, app) if text else _default(app)


def refuse_new_default_above_another() -> None:
    """Refuse to create the default ledger here, with no application to ask, if a folder below has one."""
    if LEDGER_VARIABLE not in os.environ and not (chosen := Path(_DEFAULT).absolute()).exists():
        below = (file for depth in (1, 2) for file in chosen.parent.glob("*/" * depth + _DEFAULT))
        _refuse_other_file(chosen, below, "name it with --ledger, or its application with --app")


def _default(app: Application) -> str:
    chosen = app.require_folder() / _DEFAULT
    _refuse_other_dotenv(chosen, app)
    folders = [Path.cwd(), *(() if chosen.exists() else (*app.others, *app.releases))]
    _refuse_other_file(chosen, [folder / _DEFAULT for folder in folders], _NAME_IT)
    return str(chosen)


def _relative_variable(path: Path, text: str, app: Application) -> str:
    # The application may have loaded a `.env` itself. Its paths start from its folder, as they do for the CLI.
    sources = [file.parent for file in _dotenv_files(app) if ledger_named_in(file) == text]
    chosen = (sources[0] if sources else app.require_folder()) / path
    folders = [Path.cwd(), *(() if chosen.exists() else app.releases)]
    _refuse_other_file(chosen, [folder / path for folder in folders], _NAME_IT)
    return str(chosen)


def _loaded_from_dotenv(place: Place, app: Application) -> str:
    chosen = place.absolute() if isinstance(place, Path) else place
    _refuse_other_dotenv(chosen, app)
    if app.folder and app.folder != Path.cwd() and ledger_named_in(app.folder / ".env") is None:
        _refuse_other_file(chosen, [app.folder / _DEFAULT], _NAME_IT)
    return str(chosen or ":memory:")


def _given_by_application(path: Path, app: Application) -> str:
    """Start a relative path from the working folder, as Python does with any other."""
    if app.folder:
        _refuse_other_file(path.absolute(), [app.folder / path], "give its absolute path")
    return str(path.absolute())


def _refuse_other_file(chosen: Place, others: Iterable[Path], fix: str) -> None:
    for other in others:
        if os.path.isfile(other) and not _is_same(chosen, other):
            raise ConfigError(
                f"Two ledgers could be meant: {_describe(chosen)} and {other}. A new or a wrong one would let writes "
                f"run again. Earlier versions used the one in the working folder. To choose one, {fix}."
            )


def _refuse_other_dotenv(chosen: Place, app: Application) -> None:
    for file in _dotenv_files(app):
        if (text := ledger_named_in(file)) is not None:
            place = parse_address(text, f"{LEDGER_VARIABLE} in {file}")
            if not _is_same(chosen, other := file.parent / place if isinstance(place, Path) else place):
                raise ConfigError(
                    f"Two ledgers could be meant: {_describe(chosen)} and {_describe(other)}, which {file} names. "
                    f"Only the `callgate` command loads .env, and only from its working folder. To choose one, "
                    f"{_NAME_IT}. A program can also call dotenv.load_dotenv() before it makes its Gate."
                )


def _dotenv_files(app: Application) -> list[Path]:
    return [folder / ".env" for folder in dict.fromkeys([app.folder, *app.others, Path.cwd()]) if folder]


def _is_same(one: Place, other: Place) -> bool:
    return one.resolve() == other.resolve() if isinstance(one, Path) and isinstance(other, Path) else one == other


def _describe(place: Place) -> str:
    return without_password(place) if isinstance(place, str) else str(place or "one in memory")


def _as_text(given: object) -> str:
    if not isinstance(given, str | os.PathLike):
        raise ConfigError(f"The ledger must be a path or a URL, not a {type(given).__name__}.")
    return os.fsdecode(given)


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

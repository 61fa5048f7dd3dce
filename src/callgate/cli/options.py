"""Arguments and options that several commands share. Use one as an annotation: `as_json: options.Json = False`."""

import getpass
import json
import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from callgate.cli import terminal
from callgate.durations import duration
from callgate.errors import ConfigError
from callgate.spelling import is_same_person
from callgate.user import APPROVER, User

_DEFAULT_USER = "cli-user"
_APP = "A Python file, a module, either with :NAME, a folder with app.py, a .toml file, or an example's name."
_MODEL = "Use this model: openai:NAME, chat:NAME or anthropic:NAME."
_TIME = "A date, a time (UTC unless it has an offset) or an age such as 24h."
_WHO = "Acting user"


def _use_json(wanted: bool) -> bool:
    if wanted:
        terminal.use_json()
    return wanted


def option(flag: str, metavar: str, help: str, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel, **more)


def _text(flag: str, metavar: str, help: str, panel: str | None = None) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel, show_default=False)


App = Annotated[str, typer.Argument(metavar="APP", help=_APP, show_default=False)]
OptionalApp = Annotated[str | None, typer.Argument(metavar="[APP]", help="The same as --app.", show_default=False)]
AppAndRun = Annotated[list[str], typer.Argument(metavar="[APP] RUN", help="The run's id, after an APP if you like.")]
AppAndCall = Annotated[list[str], typer.Argument(metavar="[APP] CALL", help="The call's id, after an APP if you like.")]
Json = Annotated[bool, typer.Option("--json", callback=_use_json, is_eager=True, help="Print only JSON on stdout.")]
Ledger = Annotated[str | None, _text("--ledger", "URL", "A file or database URL. Else the app's, or this folder's.")]
LedgerApp = Annotated[str | None, _text("--app", "APP", "Use this application's ledger.")]
Model = Annotated[str | None, _text("--model", "SPEC", _MODEL)]
Models = Annotated[list[str] | None, _text("--model", "SPEC", f"{_MODEL} Repeat it for fallback models.")]
Conversation = Annotated[str | None, _text("--conversation", "ID", "Go on with this conversation, or start it.")]

UserId = Annotated[str | None, _text("--user", "ID", f"Their id. Else the app's `user`, or {_DEFAULT_USER}.", _WHO)]
Roles = Annotated[list[str] | None, _text("--role", "ROLE", "A role that they have. Repeat it for more.", _WHO)]
Tenant = Annotated[str | None, _text("--tenant", "NAME", "Their tenant.", _WHO)]
Email = Annotated[str | None, _text("--email", "ADDRESS", "Their email address.", _WHO)]
Attributes = Annotated[list[str] | None, _text("--attr", "K=V", "Another attribute. V is JSON, or else text.", _WHO)]

By = Annotated[str | None, _text("--by", "NAME", "Who answers. Else your login name. A user confirms with their id.")]
ApproverRoles = Annotated[list[str] | None, _text("--role", "ROLE", "A role that you have. Repeat it for more.")]
ApproverTenant = Annotated[str | None, _text("--tenant", "NAME", "Your tenant. Else the call's.")]
Reason = Annotated[str | None, _text("--reason", "TEXT", "Why. It goes on record.")]

OnlyUser = Annotated[str | None, _text("--user", "ID", "Only this user's.")]
OnlyTenant = Annotated[str | None, _text("--tenant", "NAME", "Only this tenant's.")]
Since = Annotated[str | None, _text("--since", "TIME", f"From then on. {_TIME}")]
Until = Annotated[str | None, _text("--until", "TIME", "Before then.")]


def one_app(argument: str | None, option: str | None) -> str | None:
    if argument and option and argument != option:
        raise ConfigError(f"Name one app, not both {argument!r} and {option!r}.")
    return argument or option


def app_and_id(words: list[str], app: str | None) -> tuple[str | None, str]:
    if len(words) > 2:
        raise ConfigError(f"Give one id, after an APP if you like, not {len(words)} arguments.")
    return one_app(words[0] if len(words) == 2 else None, app), words[-1]


def moment(flag: str, given: str | None) -> float | None:
    """Read the value of `--since` or `--until`, as seconds since 1970."""
    if given is None:
        return None
    if not re.match(r"\s*\d{4}(?:[-/.W]|\d{4})", given):  # What doesn't start as a date is an age.
        return time.time() - duration(flag, given)
    try:
        read = datetime.fromisoformat(given.strip())
    except ValueError:
        raise ConfigError(f"{flag} takes 2026-03-01, 2026-03-01T09:30+09:00 or 24h, not {given!r}.") from None
    return read.replace(tzinfo=read.tzinfo or UTC).timestamp()


def acting_user(
    default: User | None = None,
    user: str | None = None,
    roles: list[str] | None = None,
    tenant: str | None = None,
    email: str | None = None,
    attributes: list[str] | None = None,
) -> User:
    """The user that the options describe. They amend the app's `default`, unless `--user` names someone else."""
    default = default or User(_DEFAULT_USER)
    if user is None:
        # Whoever is at the terminal answers for the user's calls, so by default they are two people.
        user = f"{default.id}-user" if is_same_person(default.id, _login()) else default.id
    elif user != default.id:
        default = User(user)
    given = dict(map(_attribute, attributes or ())) | ({} if email is None else {"email": email})
    return User(
        user,
        default.roles if roles is None else split_roles(roles),
        default.tenant if tenant is None else tenant,
        **(default.attributes | given),
    )


def approver(by: str | None, roles: list[str] | None, tenant: str | None) -> User:
    """The person at the terminal."""
    return User(_login() if by is None else by, dict.fromkeys([*split_roles(roles), APPROVER]), tenant)


def split_roles(roles: Iterable[str] | None) -> list[str]:
    return [role.strip() for given in roles or () for role in given.split(",") if role.strip()]


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "operator"


def _attribute(pair: str) -> tuple[str, Any]:
    name, equals, value = pair.partition("=")
    if not (name and equals):
        raise ConfigError(f"--attr takes NAME=VALUE, not {pair!r}.")
    if name in ("id", "roles", "tenant", "self"):
        raise ConfigError(f"--attr can't set {name!r}. Use --user, --role and --tenant.")
    try:
        # NaN and Infinity aren't JSON, so they stay text.
        return name, json.loads(value, parse_constant=str)
    except ValueError:
        return name, value

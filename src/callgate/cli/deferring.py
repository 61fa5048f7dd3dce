"""`deferred`, `complete` and `fail`: finding the calls that were handed over, and saying how they ended."""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any

import jiter
import typer

from callgate.blocking import run_blocking
from callgate.characters import describe_lookalike
from callgate.cli import cards, display, loading, options, outcome, stdin, terminal
from callgate.cli.hints import Hints
from callgate.cli.terminal import text, visible
from callgate.errors import ConfigError, NotFound
from callgate.gate import Call, Gate
from callgate.gate.conversation_secrets import conversation_scrubber, scrubbed_call
from callgate.gate.gate import runtime_of
from callgate.gate.recovery import sweep
from callgate.gate.states import UNDER_WAY, State
from callgate.gate.views import call_view
from callgate.jsontext import storable
from callgate.ledger import Transaction, queries
from callgate.ledger.deferred_queries import DeferredFilter
from callgate.user import User

if TYPE_CHECKING:
    from rich.table import Table

_SHOWN = 40
_DASH = "One that starts with a dash comes after --."
_Reporter = Annotated[str | None, typer.Option("--by", metavar="NAME", help="Who says so. Else your login name.")]


def register(app: typer.Typer) -> None:
    for command in (deferred, complete, fail):
        app.command(rich_help_panel="Answer")(command)


def deferred(
    named: options.OptionalApp = None,
    reference: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Find the calls with this reference, in any state.")
    ] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, max=100_000, metavar="N", help="At most N calls.")] = 50,
    after: Annotated[str | None, typer.Option(metavar="CALL", help="Go on after this call of the list.")] = None,
    tool: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tool's.")] = None,
    user: options.OnlyUser = None,
    tenant: options.OnlyTenant = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """List the calls that an outside system has yet to end, those with the least time left first."""
    app, matching = options.one_app(named, app), DeferredFilter(tenant, user, tool)
    if reference is not None and after is not None:
        raise ConfigError("Choose one of --reference and --after.")

    def load(tx: Transaction) -> list[Call]:
        if reference is None:
            rows = matching.page(tx, limit + 1, None if after is None else queries.call(tx, after))
        else:
            rows = matching.with_reference(tx, reference, limit + 1)
        scrubber_of = cache(partial(conversation_scrubber, tx))
        return [scrubbed_call(call_view(row), scrubber_of(row.tenant, row.conversation)) for row in rows]

    with loading.open_gate(ledger, app) as gate:
        run_blocking(sweep(runtime_of(gate)))
        found = runtime_of(gate).ledger.read_blocking(load)
        calls = found[:limit]
        if reference is not None and not calls:
            raise NotFound(f"No call has the reference {reference!r:.80}. It must match exactly.")
        if as_json:
            terminal.print_json([call.as_dict() for call in calls])
        elif reference is not None:
            for call in calls:
                outcome.show_open(call, Hints(gate, app, ledger))
        elif calls:
            terminal.show(_table(calls))
        else:
            terminal.say(("No deferred calls.", "dim"))
    if len(found) > limit:
        more = f"--after {calls[-1].id}" if reference is None else "a higher -n"
        terminal.note((f"There are more. To see them, add {more}.", "dim"))


def complete(
    words: Annotated[
        list[str],
        typer.Argument(metavar="[APP] CALL RESULT", help=f"RESULT is JSON, or else text, or - for stdin. {_DASH}"),
    ],
    by: _Reporter = None,
    tenant: options.ApproverTenant = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Give a deferred call its result. The first answer stands, and the same again is harmless."""
    result = _read_result(_last_word(words, "RESULT"))

    def answer(gate: Gate, call: Call, person: User) -> Call:
        row = runtime_of(gate).ledger.read_blocking(partial(queries.call, call_id=call.id))
        if row.has_verify and call.tool not in gate.tools and not row.completion_digest:
            raise ConfigError(
                f"The tool {call.tool} has a verify, which must check this result. "
                "Name its Python file, module or app.toml with --app APP."
            )
        return gate.complete_sync(call.id, result, person)

    _end(words[:-1], app, ledger, options.approver(by, None, tenant), answer)


def fail(
    words: Annotated[
        list[str],
        typer.Argument(metavar="[APP] CALL REASON", help=f"The model is told REASON. With -, stdin has it. {_DASH}"),
    ],
    by: _Reporter = None,
    tenant: options.ApproverTenant = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Say that a deferred call did not happen. Its business key is then free again."""
    reason = _last_word(words, "REASON")
    _end(words[:-1], app, ledger, options.approver(by, None, tenant), lambda g, c, u: g.fail_sync(c.id, reason, u))


def _last_word(words: list[str], name: str) -> str:
    """Return the result or the reason. Nothing doubtful passes, since a first answer can't be taken back."""
    if len(words) not in (2, 3) or (words[-1].startswith("call_") and not words[-2].startswith("call_")):
        raise ConfigError(f"Give CALL and then {name}, after an APP if you like. Put a {name} with blanks in quotes.")
    if len(words) == 3 and words[0].startswith("call_") and not words[1].startswith("call_"):
        raise ConfigError(f"Put a {name} with blanks in quotes.")
    if words[-1] == name:  # A command that was offered has been pasted as it was.
        raise ConfigError(f"Write the call's {name.lower()} in place of {name}.")
    given = stdin.read(stdin.open_stream().read) if words[-1] == "-" else words[-1]
    if storable(given) != given:
        raise ConfigError(f"{name} has bytes that are not text in this locale. Pipe it in as UTF-8, with -.")
    if not (given := given.removeprefix("\ufeff").strip()):
        raise ConfigError(f"{name} is empty." + " For a call with no result, give null." * (name == "RESULT"))
    return given


def _read_result(given: str) -> Any:
    try:
        return jiter.from_json(given.encode(), allow_inf_nan=False, catch_duplicate_keys=True)
    except ValueError as error:
        if not given.startswith(("{", "[")):
            return given
        raise ConfigError(
            f"RESULT starts like JSON, but can't be read: {str(error)[:160]}.{describe_lookalike(given)} "
            """For a text that starts with a bracket, give a JSON string, such as '"[ok] paid"'."""
        ) from None


def _end(
    words: list[str], app: str | None, ledger: str | None, by: User, answer: Callable[[Gate, Call, User], Call]
) -> None:
    app, call_id = options.app_and_id(words, app)
    with loading.open_gate(ledger, app) as gate:
        call = gate.get_call_sync(call_id)
        call = answer(gate, call, User(by.id, tenant=by.tenant or call.tenant))
        if terminal.wants_json():
            terminal.print_json(call.as_dict())
            return
        hints = Hints(gate, app, ledger)
        if call.state == State.UNKNOWN:
            terminal.say("Your answer is recorded, but the tool's own check did not confirm it.")
            outcome.show_open(call, hints)
            return
        cards.card(gate, call)
        if call.state in UNDER_WAY:
            terminal.say("Its tool has not returned yet. Your answer is kept, and ends the call when the tool does.")
        else:
            outcome.offer_to_go_on(call, hints)


def _table(calls: list[Call]) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for name in ("call", "tool", "user", "reference", "proposed", "left", "progress"):
        table.add_column(name, no_wrap=name in ("call", "proposed", "left"), overflow="fold")
    for call in calls:
        table.add_row(
            *map(text, (visible(call.id), visible(call.tool), display.who(call), visible(call.reference or ""))),
            text(display.ago(call.created_at)),
            text(display.until(call.expires_at) if call.expires_at else ""),
            text(display.describe_progress(call.progress, _SHOWN)),
        )
    return table

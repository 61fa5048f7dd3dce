"""`check`, `explain` and `replay`: looking at an application without running a tool."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from callgate.characters import describe_lookalike
from callgate.cli import display, exits, loading, options, terminal
from callgate.cli.terminal import visible
from callgate.errors import ConfigError
from callgate.ledger.location import if_missing
from callgate.policy.policy import Mismatch
from callgate.tomlfile import read_toml

if TYPE_CHECKING:
    from callgate.review import Change, Finding, Replay
    from callgate.review.explaining import Line

_PLACES_SHOWN = 3
_CAUSES_SHOWN = 20
_STYLES = {
    **dict.fromkeys(("error", "deny", "invalid", "exceeded", "failed", "expired", "untrusted"), "bold red"),
    **dict.fromkeys(("warning", "ask", "waiting", "repeat", "skipped", "held", "model"), "yellow"),
    **dict.fromkeys(("allow", "valid", "approved", "would run"), "green"),
    **dict.fromkeys(("not reached", "not matched", "not needed", "not set"), "dim"),
}

OtherPolicy = Annotated[str | None, typer.Option("--policy", metavar="FILE", help="Use this policy, not the app's.")]


def register(app: typer.Typer) -> None:
    for command in (check, explain, replay):
        app.command(rich_help_panel="Test and debug")(command)


def check(
    app: options.App,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="CODE[:PLACE]", help="Silence these warnings and notes. Globs work.")
    ] = None,
    fail_on: Annotated[
        Literal["error", "warning", "note"], typer.Option(help="The mildest finding that gives exit code 1.")
    ] = "error",
    every: Annotated[bool, typer.Option("--all", help="List every place of a finding that repeats.")] = False,
    as_json: options.Json = False,
) -> None:
    """Review the tools as contracts for a model, and the policy against them."""
    from callgate import review
    from callgate.review.checking import Subject
    from callgate.review.contracts import tokens
    from callgate.review.findings import SEVERITIES

    loaded: Any
    try:
        with loading.no_ledger():
            loaded = loading.load_app(app)
    except ConfigError as error:
        if (loaded := Mismatch.behind(error)) is None:
            raise
    try:
        findings = review.check(loaded, ignore=[*_ignored_by_project(), *(ignore or ())])
        tools = list(Subject.of(loaded).tools.values())
    finally:
        if not isinstance(loaded, Mismatch):
            loading.gate_of(loaded).close()
    counts = {severity: sum(found.severity == severity for found in findings) for severity in SEVERITIES}
    if as_json:
        listed = [{**asdict(found), "severity": found.severity, "fix": found.fix} for found in findings]
        terminal.print_json({"tools": len(tools), "tokens": tokens(tools), "findings": listed})
    else:
        for _, alike in groupby(findings, lambda found: found.code):
            _show_findings(list(alike), every)
        found = ", ".join(_counted(count, severity) for severity, count in counts.items() if count) or "No findings"
        terminal.say(f"{found} in {_counted(len(tools), 'tool')}, of about {tokens(tools):,} tokens.")
    if any(counts[severity] for severity in SEVERITIES[: SEVERITIES.index(fail_on) + 1]):
        raise typer.Exit(exits.FAILED)


def _ignored_by_project() -> list[str]:
    found: Any = read_toml("pyproject.toml", "file") if Path("pyproject.toml").is_file() else {}
    for key in ("tool", "callgate", "check", "ignore"):
        found = found.get(key, []) if isinstance(found, dict) else []
    if not isinstance(found, list) or not all(isinstance(entry, str) for entry in found):
        raise ConfigError("In pyproject.toml, tool.callgate.check.ignore must be a list of strings.")
    return found


def _show_findings(alike: "Sequence[Finding]", every: bool) -> None:
    first = alike[0]
    terminal.say((first.severity, _STYLES.get(first.severity, "cyan")), " ", (first.code, "bold"))
    shown = alike if every or first.severity == "error" or len(alike) <= _PLACES_SHOWN + 1 else alike[:_PLACES_SHOWN]
    for found in shown:
        terminal.say(f"  {visible(found.place)}: {visible(found.message)}")
    if len(shown) < len(alike):
        terminal.say((f"  and {len(alike) - len(shown)} more (--all lists them)", "dim"))
    terminal.say(("  fix: ", "green"), first.fix)


def explain(
    app: options.App,
    tool: Annotated[str, typer.Argument(metavar="TOOL")],
    arguments: Annotated[str, typer.Argument(metavar="ARGS", help="A JSON object.")] = "{}",
    user: options.UserId = None,
    role: options.Roles = None,
    tenant: options.Tenant = None,
    email: options.Email = None,
    attr: options.Attributes = None,
    conversation: Annotated[str | None, typer.Option(metavar="ID", help="As in this conversation.")] = None,
    untrusted: Annotated[bool, typer.Option("--untrusted", help="As if the model had read untrusted text.")] = False,
    facts: Annotated[str | None, typer.Option(metavar="JSON", help="Use these facts, and fetch none.")] = None,
    now: Annotated[str | None, typer.Option(metavar="TIME", help="The rules' time: 2026-03-01T09:00+09:00.")] = None,
    policy: OtherPolicy = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Show each stage's verdict on a call, and each rule's. No tool runs, and nothing is recorded."""
    from callgate import review

    supposed: dict[str, Any] = {"untrusted": untrusted, "facts": _facts(facts), "now": _time(now)}
    with if_missing("stand in"):
        loaded = loading.load(app, ledger)
    with loading.gate_of(loaded.app) as gate:
        if loading.has_stand_in(gate) and not as_json:
            terminal.note(("There is no ledger yet, so this is judged as the first call.", "dim"))
        acting = options.acting_user(loaded.user, user, role, tenant, email, attr)
        found = review.explain(gate, tool, arguments, user=acting, conversation=conversation, policy=policy, **supposed)
    if as_json:
        terminal.print_json(asdict(found))
        return
    terminal.say(_styled(found.decision), f": {_call(found.tool, found.arguments)} by {visible(acting.id)}")
    if found.summary:
        terminal.say(f"  {visible(found.summary)}")
    for change in found.changes:
        terminal.say((f"  {display.describe_change(change)}", "yellow"))
    for title, lines in (("Stages", found.stages), ("Rules", found.rules), ("Limits", found.limits)):
        _show_lines(title, lines)
    _show_lines("Origins", found.origins)
    if found.facts:
        terminal.say(("\nFacts\n", "bold"), f"  {visible(json.dumps(found.facts, ensure_ascii=False))}")
    if found.output:
        terminal.say(("\nThe model would be told\n", "bold"), f"  {visible(found.output)}")
    if found.advice:
        terminal.say(("\nAdvice", "bold"))
    for advice in found.advice:
        terminal.say(f"  {visible(advice)}")


def _facts(text: str | None) -> dict[str, Any] | None:
    try:
        facts = None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"--facts is not valid JSON: {error}.{describe_lookalike(text or '')}") from None
    if text is not None and not isinstance(facts, dict):
        raise ConfigError("""--facts must be a JSON object, such as '{"status": "returned"}'.""")
    return facts


def _time(text: str | None) -> datetime | None:
    try:
        return None if text is None else datetime.fromisoformat(text.strip())
    except ValueError:
        raise ConfigError(f"--now must be a time such as 2026-03-01T09:00+09:00, not {text!r:.80}.") from None


def _show_lines(title: str, lines: "Sequence[Line]") -> None:
    if lines:
        terminal.say((f"\n{title}", "bold"))
    width = max((len(visible(line.name)) for line in lines), default=0)
    for line in lines:
        detail = " " * (13 - len(line.verdict)) + visible(line.detail) if line.detail else ""
        terminal.say(f"  {visible(line.name):<{width}}  ", _styled(line.verdict), detail)


def replay(
    app: options.App,
    policy: OtherPolicy = None,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 1 if any decision would change.")] = False,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """List the recorded calls that a policy would decide differently, and why calls would ask. Nothing is changed."""
    from callgate.review import Replay

    changes: Counter[str] = Counter()
    with loading.existing_ledger():
        loaded = loading.load_app(app, ledger)
    with loading.gate_of(loaded) as gate:
        replayed = Replay(gate, policy)
        for change in replayed:
            changes[f"{change.was} to {change.now}"] += 1
            if as_json:
                terminal.print_json({**asdict(change), "time": change.time.isoformat(timespec="milliseconds")})
            else:
                _show_change(change)
    if as_json:
        causes = [{**asdict(cause), "calls": calls} for cause, calls in replayed.causes.most_common()]
        counts = {"changed": changes.total(), "judged": replayed.judged, "unjudged": replayed.unjudged}
        terminal.print_json({**counts, "asked": replayed.asked, "causes": causes})
    else:
        terminal.say(f"{changes.total():,} of {_counted(replayed.judged, 'call')} would change{_parts(changes)}.")
        if replayed.unjudged:
            terminal.say(f"{_counted(replayed.unjudged.total(), 'call')} not judged{_parts(replayed.unjudged)}.")
        _show_causes(replayed)
    if exit_code and changes:
        raise typer.Exit(exits.FAILED)


def _show_causes(replayed: "Replay") -> None:
    if replayed.asked:
        terminal.say(f"{replayed.asked:,} of {_counted(replayed.judged, 'call')} would ask a person:")
    for cause, calls in replayed.causes.most_common(_CAUSES_SHOWN):
        terminal.say(f"{calls:>7,}  ", (visible(cause.tool), "bold"), f": {visible(cause.why)}")
        if cause.fix:
            terminal.say((f"{'':9}{visible(cause.fix)}", "dim"))
    if (others := len(replayed.causes) - _CAUSES_SHOWN) > 0:
        terminal.say((f"{'':9}and {_counted(others, 'rarer cause')} (--json lists them)", "dim"))


def _show_change(change: "Change") -> None:
    who = visible(f"{change.tenant}/{change.user}" if change.tenant else change.user)
    terminal.say(
        _styled(change.was), f" {terminal.sign('→')} ", _styled(change.now), f"  {_call(change.tool, change.arguments)}"
    )
    why = visible(f"{change.rule}: {change.reason}" if change.reason else f"by {change.rule}")
    terminal.say((f"  {change.time:%Y-%m-%d %H:%M:%S} UTC  {who}  {change.call_id}  {why}", "dim"))


def _call(tool: str, arguments: Any) -> str:
    return visible(tool if arguments is None else f"{tool} {json.dumps(arguments, ensure_ascii=False)}")


def _styled(word: str) -> terminal.Part:
    return word, _STYLES.get(word, "")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _parts(counts: Counter[str]) -> str:
    return f" ({', '.join(f'{visible(name)}: {count:,}' for name, count in counts.most_common())})" if counts else ""

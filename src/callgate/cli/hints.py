"""The commands to type next, exactly as they have to be typed."""

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from callgate.cli import terminal
from callgate.cli.cards import still_needed
from callgate.cli.loading import ledger_for, uses_ledger
from callgate.errors import ConfigError
from callgate.gate import Call, Gate
from callgate.ledger.address import without_password
from callgate.policy import Ask
from callgate.user import APPROVER


@dataclass(frozen=True, slots=True)
class Hints:
    """Made from what this command was given."""

    gate: Gate
    app: str | None = None
    ledger: str | None = None
    models: Sequence[str] | None = None

    def answer(self, call: Call, by: str | None = None) -> list[str]:
        """Return the ways to answer for a waiting or an unknown call. `by` is who would answer, if not the login."""
        where, person = self._where(), ["--by", by] if by else []
        if call.state == "unknown":
            rest = [call.id, *role_flags(call.asks), *person, *where]
            return [_command("resolve", *rest, finding) for finding in ("--happened", "--not-happened")]
        asks = [ask for ask, _ in still_needed(self.gate, call)]
        people = [["--by", call.user]] if any(ask.confirm for ask in asks) else []
        if not all(ask.confirm for ask in asks):
            people.append([*role_flags(asks), *(person if by != call.user else [])])
        # A command that is pasted later must not approve what the call has become since.
        shown = ["--asked-at", call.asked_at.isoformat(timespec="milliseconds")] if call.asked_at else []
        approvals = [_command("approve", call.id, *flags, *shown, *where) for flags in people]
        return [*approvals, *(_command("reject", call.id, *flags, *where) for flags in people[-1:])]

    def end(self, call: Call) -> list[str]:
        """Return the ways to end a deferred call. They name the app, since only its tool can judge a result."""
        where = ["--app", self.app, *self._ledger()] if self.app else self._ledger()
        return [_command("complete", call.id, "RESULT", *where), _command("fail", call.id, "REASON", *where)]

    def deferred(self, tenant: str | None) -> str:
        return _command("deferred", *(["--tenant", tenant] if tenant else []), *self._where())

    def unpause(self, tools: str, tenant: str | None) -> str:
        return _command("unpause", tools, *(["--tenant", tenant] if tenant else []), *self._where())

    def resume(self, run_id: str) -> str:
        return _command("resume", self.app or "APP", run_id, *self._ledger(), *self._models())

    def show(self, run_id: str) -> str:
        return _command("show", run_id, *self._where())

    def _where(self) -> list[str]:
        try:
            is_default = uses_ledger(self.gate, ledger_for(self.ledger))
        except ConfigError:  # The app names its own, and a command without the app would be refused.
            is_default = False
        return self._ledger() if is_default or not self.app else ["--app", self.app]

    def _ledger(self) -> list[str]:
        return ["--ledger", without_password(self.ledger)] if self.ledger else []

    def _models(self) -> list[str]:
        return [word for model in self.models or () for word in ("--model", model)]


def role_flags(asks: Iterable[Ask], flag: str = "--role") -> list[str]:
    """Return the words with which the operator states the roles, besides `approver`, that these asks need."""
    roles = dict.fromkeys(ask.roles[0] for ask in asks if ask.roles and APPROVER not in ask.roles)
    return [word for role in roles for word in (flag, role)]


def offer(*commands: str) -> None:
    for command in commands:
        terminal.say(("  $ ", "dim"), (terminal.visible(command), "cyan"))


def _command(*words: str) -> str:
    return " ".join(map(_quote, ["callgate", *words]))


def _quote(word: str) -> str:
    """Quote a word for a shell. One with an invisible character has its bytes spelt out, as bash and zsh read them."""
    if terminal.visible(word) == word:
        return shlex.quote(word)
    return (
        "$'" + "".join(chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"
    )

"""The commands to type next, exactly as they have to be typed."""

import shlex
from dataclasses import dataclass

from callgate.cli import terminal
from callgate.cli.loading import ledger_for, uses_ledger
from callgate.errors import ConfigError
from callgate.gate import Call, Gate
from callgate.ledger.address import without_password
from callgate.user import APPROVER


@dataclass(frozen=True, slots=True)
class Hints:
    """Made from what this command was given."""

    gate: Gate
    app: str | None = None
    ledger: str | None = None
    model: str | None = None

    def answer(self, call: Call) -> list[str]:
        """The ways to answer for a waiting or an unknown call."""
        roles = [word for role in roles_for(call) for word in ("--role", role)]
        rest = [call.id, *roles, *self._where()]
        if call.state == "unknown":
            return [_command("resolve", *rest, finding) for finding in ("--happened", "--not-happened")]
        return [_command("approve", *rest), _command("reject", *rest)]

    def resume(self, run_id: str) -> str:
        return _command("resume", self.app or "APP", run_id, *self._ledger(), *self._model())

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

    def _model(self) -> list[str]:
        return ["--model", self.model] if self.model else []


def roles_for(call: Call) -> list[str]:
    """Return the roles that the operator must state, besides `approver`, to meet all that the call asks."""
    return list(dict.fromkeys(ask.roles[0] for ask in call.asks if ask.roles and APPROVER not in ask.roles))


def offer(*commands: str) -> None:
    for command in commands:
        terminal.say(("  $ ", "dim"), (terminal.visible(command), "cyan"))


def _command(*words: str) -> str:
    return shlex.join(["callgate", *words])

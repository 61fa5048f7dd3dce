"""What the adapters share: who is acting, in which run, and reading a pause."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from callgate.blocking import run_blocking
from callgate.errors import ConfigError
from callgate.gate import Gate
from callgate.gate.framework_door import FrameworkReply
from callgate.gate.gate import runtime_of
from callgate.gate.runtime import Runtime
from callgate.gate.views import Call
from callgate.jsontext import digest
from callgate.ledger import ConversationKey
from callgate.tools.arguments import Invalid, parse
from callgate.user import User, check_name

Ctx = TypeVar("Ctx")
Paused = TypeVar("Paused")
Resume = TypeVar("Resume")


class Adapter(ABC, Generic[Ctx, Paused, Resume]):
    """`user`, `conversation` and `run_id` are each a value, or a function of the framework's context."""

    def __init__(
        self,
        gate: Gate,
        *,
        user: User | str | Callable[[Ctx], User | str],
        conversation: str | Callable[[Ctx], str] | None = None,
        run_id: str | Callable[[Ctx], str] | None = None,
    ) -> None:
        runtime_of(gate)
        self.gate, self._user, self._conversation, self._run_id = gate, user, conversation, run_id

    @abstractmethod
    async def resume(self, paused: Paused) -> Resume:
        """What the framework takes to go on. It approves nothing: a call that still waits pauses again."""

    async def waiting(self, paused: Paused) -> list[Call]:
        """The paused run's calls that still need `Gate.approve` or `Gate.reject`."""
        # By run, since a framework may report just one of a reply's calls.
        runs = [await self.gate.get_run(run_id) for run_id in dict.fromkeys(self._run_ids(paused))]
        return [call for run in runs for call in run.waiting]

    def resume_sync(self, paused: Paused) -> Resume:
        return run_blocking(self.resume(paused))

    def waiting_sync(self, paused: Paused) -> list[Call]:
        return run_blocking(self.waiting(paused))

    @abstractmethod
    def _run_ids(self, paused: Paused) -> list[str]:
        """Our run for each call in a pause."""

    @property
    def _runtime(self) -> Runtime:
        return runtime_of(self.gate)

    def _own_name(self, wire_name: str) -> str:
        return self._runtime.catalogue.now().own_name(wire_name)

    def _user_of(self, ctx: Ctx) -> User:
        return User.of(_setting("user", self._user, ctx))

    def _offers(self, name: str, ctx: Ctx) -> bool:
        tool = self.gate.tools.get(name)
        return tool is not None and not self._runtime.policy.always_denies(tool, self._user_of(ctx))

    def _reply(
        self, ctx: Ctx, conversation: str | None, turn: Any, reply: Any, step: int, whole: bool
    ) -> FrameworkReply:
        """`turn` and `reply` are JSON values that identify the user's message and the model's reply."""
        user = self._user_of(ctx)
        key = ConversationKey.of(user, _setting("conversation", self._conversation or conversation, ctx))
        run_id = _setting("run_id", self._run_id, ctx) if self._run_id else f"run_{digest([*key, turn])}"
        return FrameworkReply(user, key, check_name("run_id", run_id), reply, step, whole)


def shown(call: Call) -> dict[str, Any]:
    """What a pause says of a call. Frameworks store it, so it holds no secret argument."""
    details = {"tool": call.tool, "arguments": call.masked_arguments, "state": call.state, "reason": call.reason}
    return {"callgate_id": call.id, "run_id": call.run_id, "summary": call.summary, **details}


def read_strictly(text: str | None) -> dict[str, Any] | str:
    """The arguments as a dict where nothing is lost by that; else the text, for the gate to refuse."""
    try:
        return parse(text or "")
    except Invalid:
        return text or ""


def _setting(name: str, setting: Any, ctx: Any) -> Any:
    value = setting(ctx) if callable(setting) else setting
    if value is None:
        raise ConfigError(f"This run has no {name}. Give GateTools a {name}=, as a value or a function that finds one.")
    return value

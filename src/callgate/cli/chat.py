"""`chat`: a conversation that streams, and asks for approvals in place."""

import re
import shlex
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, cast

import typer

from callgate import events
from callgate.agent import Agent
from callgate.cli import cards, display, exits, loading, options, outcome, terminal
from callgate.cli.answering import read_changes
from callgate.cli.hints import Hints, offer, role_flags
from callgate.cli.keyboard import Keyboard
from callgate.cli.progress import ProgressView
from callgate.errors import ConfigError, Conflict
from callgate.gate import Call, Run
from callgate.gate.answers import awaits, objection_to, unmet_asks
from callgate.gate.gate import runtime_of
from callgate.gate.states import SUSPENDED
from callgate.ledger import queries
from callgate.ledger.rows import CallRow, new_id
from callgate.policy.asks import is_requester
from callgate.spelling import is_same_person
from callgate.user import User

_ANSWER = re.compile(
    r"(?P<yes>y|yes)\s*(?P<changes>\{.*)?|(?P<no>no?)(?:[\s,:]+(?P<reason>.*))?|l|later|", re.IGNORECASE
)
_LEAVE = ("/exit", "/quit", "exit", "quit")
_APPROVER = "Approver (you)"


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Run")(chat)


def chat(
    app: options.App,
    conversation: options.Conversation = None,
    model: options.Models = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
    user: options.UserId = None,
    role: options.Roles = None,
    tenant: options.Tenant = None,
    email: options.Email = None,
    attr: options.Attributes = None,
    by: Annotated[
        str | None, typer.Option(metavar="NAME", help="Who answers. Else your login name.", rich_help_panel=_APPROVER)
    ] = None,
    approver_role: Annotated[
        list[str] | None, typer.Option(metavar="ROLE", help="A role that you have.", rich_help_panel=_APPROVER)
    ] = None,
) -> None:
    """Talk with an agent, and answer for its calls as they come."""
    loaded = loading.load(app, ledger)
    agent = loading.agent_of(loaded.app, model)
    with agent.gate as gate:
        for each in agent.models:
            each.check()  # Before anyone types a message in vain.
        acting = options.acting_user(loaded.user, user, role, tenant, email, attr)
        approver = options.approver(by, approver_role, acting.tenant)
        conversation = new_id("conv") if conversation is None else conversation
        session = _Chat(agent, acting, approver, conversation, Hints(gate, app, ledger, model))
        raise typer.Exit(session.hold())


@dataclass
class _Chat:
    agent: Agent
    user: User
    approver: User
    conversation: str
    hints: Hints
    keyboard: Keyboard = field(default_factory=Keyboard)
    left: list[str] = field(default_factory=list)
    """The runs that still wait for someone elsewhere, or for an outside system."""
    tried: set[tuple[str, int]] = field(default_factory=set)
    """Each run and step that went on with no Enter. One that could not go on is not tried each second."""
    status: str = "done"

    def hold(self) -> int:
        """Talk until the input ends, and give the exit code."""
        if self.keyboard.is_terminal:
            who = f"You write and confirm as {self.user.id}, and approve as {self.approver.id}."
            terminal.note((f"{who} Ctrl-D ends the chat.\nConversation {self.conversation}\n", "dim"))
        while (message := self._next_message()) is not None and message.lower() not in _LEAVE:
            self._catch_up()
            if message:
                run_id = new_id("run")
                stream = self.agent.stream_sync(message, user=self.user, conversation=self.conversation, run_id=run_id)
                self._see_through(run_id, stream)
        for run_id in self.left:
            if self.agent.gate.get_run_sync(run_id).status == "deferred":
                terminal.say("A run is still deferred. Once its calls have ended:")
            else:
                terminal.say("A run still waits. Once its call can run:")
            offer(self.hints.resume(run_id))
        return exits.WAITING if self.left else exits.OF_STATUS[self.status]

    def _next_message(self) -> str | None:
        """Read a message. While nothing is typed on a terminal, the end of a deferred call counts as an empty one."""

        def has_news() -> bool:
            runs = map(self.agent.gate.get_run_sync, self.left)
            news = {(run.id, run.steps) for run in runs if run.status != "waiting" and _can_go_on(run)} - self.tried
            self.tried |= news
            return bool(news)

        return self.keyboard.read(f"{terminal.sign('›')} ", has_news if self.left else None)

    def _catch_up(self) -> None:
        for run_id in list(self.left):
            if _can_go_on(self.agent.gate.get_run_sync(run_id)):
                self.left.remove(run_id)
                self._see_through(run_id, self.agent.resume_stream_sync(run_id))

    def _see_through(self, run_id: str, stream: Iterator[events.Event]) -> None:
        with outcome.resumable(run_id, self.hints):
            run = _follow(stream)
            while run.status == "waiting":
                answered = [self._ask(call) for call in run.waiting]
                if not (answered and all(answered)):
                    break
                run = _follow(self.agent.resume_stream_sync(run_id))
        self.status = run.status
        if run.status in (*SUSPENDED, "running"):
            self.left.append(run_id)
        if terminal.wants_json():
            terminal.print_json(self.agent.gate.get_run_sync(run_id).as_dict())
        for call in run.calls:
            if call.state in ("deferred", "unknown"):
                outcome.show_open(call, self.hints)
        if run.status == "deferred":
            terminal.say("You can keep talking. The chat goes on with this run once its calls have ended.")
        outcome.show_held(run, self.agent.gate)
        outcome.explain(run, self.hints)
        if self.keyboard.is_terminal:
            terminal.say()

    def _ask(self, call: Call) -> bool:
        """Put a call to the user and then to the approver, as far as it waits for them. Tell whether its wait ended."""
        gate, shown = self.agent.gate, None
        while call.state == "waiting":
            if shown != (shown := (call.id, call.asked_at)):
                cards.card(gate, call)
            row = runtime_of(gate).ledger.read_blocking(partial(queries.call, call_id=call.id))
            if row.state != "waiting":
                break
            person, question = self._next_to_answer(row)
            if person is None or (answer := self._read_answer(question)) is None:
                terminal.say("It stays waiting, and you can keep talking. To answer from another terminal:")
                offer(*self.hints.answer(call))
                return False
            call = self._give(answer, call, person)
        return True

    def _next_to_answer(self, row: CallRow) -> tuple[User | None, str]:
        """Return which of the two at this terminal the call waits for, and the question. If neither, say why."""
        unmet = [ask for ask, _ in unmet_asks(row)]
        if any(ask.confirm for ask in unmet):
            # A person says yes only once, so one who is also the approver brings those roles along.
            user = self.approver if is_requester(self.approver, self.user) else self.user
            return user, f"Confirm as {terminal.visible(user.id)}?"
        if awaits(row, self.approver):
            return self.approver, "Approve?"
        if why := objection_to(row, self.approver):
            flags = ["--by", "NAME"] if is_same_person(self.approver.id, row.user_id) else []
            start = shlex.join([*flags, *role_flags(unmet, "--approver-role")])
            terminal.say((terminal.visible(why), "yellow"), f" To answer here, start the chat with {start}.")
        else:
            terminal.say(("It still needs someone else's approval.", "yellow"))
        return None, ""

    def _give(self, answer: re.Match[str], call: Call, by: User) -> Call:
        """Give an answer to a call as it was shown, and return the call as it is then, or the one in its place."""
        gate = self.agent.gate
        try:
            if answer["no"]:
                return gate.reject_sync(call.id, by, answer["reason"])
            changes = read_changes(answer["changes"]) if answer["changes"] else None
            return gate.approve_sync(call.id, by, arguments=changes, asked_at=call.asked_at)
        except (ConfigError, Conflict) as error:  # The changes are invalid, it expired, or someone else was quicker.
            terminal.note((terminal.visible(str(error)), "yellow"))
            return gate.get_call_sync(call.id)

    def _read_answer(self, question: str) -> re.Match[str] | None:
        """Return a yes or a no, or None for later."""
        while (line := self.keyboard.read(f"{question} [y]es, [n]o and why, [l]ater: ")) is not None:
            if answer := _ANSWER.fullmatch(line):
                return answer if answer["yes"] or answer["no"] else None
            if not self.keyboard.is_terminal:
                self.keyboard.unread = line  # It was the next message.
                break
        return None


def _can_go_on(run: Run) -> bool:
    """Tell whether a run that was left has anything new: it waits for nobody, and for no deferred call in its time."""
    if run.waiting or run.status == "running":
        return False
    now = datetime.now(UTC)
    return run.status != "deferred" or all(call.expires_at and call.expires_at <= now for call in run.deferred)


def _follow(stream: Iterator[events.Event]) -> Run:
    """Print a run's events as they come."""
    speaking, has_spoken, last, progress = False, False, "\n", ProgressView()
    with closing(cast(Generator[events.Event, None, None], stream)):
        while True:
            with nullcontext() if speaking else terminal.spinner("Working"):
                while isinstance(event := next(stream), events.CallProgress):
                    progress.show(event.call)
            speaking = isinstance(event, events.Text)
            if isinstance(event, events.Text):
                if event.text and not terminal.wants_json():
                    # A terminal can't take text back, so what replaces it begins a new line.
                    terminal.say("\n" * (event.replaces and not last.endswith("\n")), event.text, end="")
                    has_spoken, last = True, event.text
                continue
            if not last.endswith("\n"):
                terminal.say()
                last = "\n"
            if isinstance(event, events.CallFinished | events.CallDeferred):
                progress.end((call := event.call).id)
                display.tell(call.tool, call.masked_arguments, call.state, call.seconds, call.reason)
            elif isinstance(event, Run):
                if event.text and not (has_spoken or terminal.wants_json()):  # Another process has gone on with it.
                    terminal.say(event.text.rstrip())
                return event

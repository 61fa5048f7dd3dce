"""`chat`: a conversation that streams, and asks for approvals in place."""

import re
import shlex
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Annotated, cast

import typer

from callgate import events
from callgate.agent import Agent
from callgate.cli import display, exits, loading, options, outcome, stdin, terminal
from callgate.cli.hints import Hints, offer, roles_for
from callgate.errors import Conflict
from callgate.gate import Call, Run
from callgate.ledger.rows import new_id
from callgate.policy.asks import objection
from callgate.spelling import is_same_person
from callgate.user import User

_ANSWER = re.compile(r"(?P<yes>y|yes)|(?P<no>no?)(?:[\s,:]+(?P<reason>.*))?|l|later|", re.IGNORECASE)
_LEAVE = ("/exit", "/quit", "exit", "quit")
_APPROVER = "Approver (you)"


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Run")(chat)


def chat(
    app: options.App,
    conversation: options.Conversation = None,
    model: options.Model = None,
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
        agent.model.check()  # Before anyone types a message in vain.
        acting = options.acting_user(loaded.user, user, role, tenant, email, attr)
        approver = options.approver(by, approver_role, acting.tenant)
        conversation = new_id("conv") if conversation is None else conversation
        session = _Chat(agent, acting, approver, conversation, Hints(gate, app, ledger, model))
        raise typer.Exit(session.hold())


class _Keyboard:
    """Lines that are typed or piped in."""

    def __init__(self) -> None:
        self.stream = stdin.open_stream()
        self.is_terminal = self.stream.isatty()
        self.unread: str | None = None
        if self.is_terminal:
            with suppress(ImportError):
                import readline  # noqa: F401  (Importing it gives `input` editing and history.)

    def read(self, prompt: str) -> str | None:
        """The next line, or None at the end."""
        if self.is_terminal and sys.stdout.isatty():
            try:
                return stdin.read(lambda _: input(prompt)).strip()
            except EOFError:
                terminal.say()
                return None
        if self.is_terminal:
            terminal.note(prompt, end="")
        line, self.unread = self.unread or stdin.read(self.stream.readline), None
        if line and not self.is_terminal:
            terminal.note((prompt + line.strip(), "dim"))
        return line.strip() if line else None


@dataclass
class _Chat:
    agent: Agent
    user: User
    approver: User
    conversation: str
    hints: Hints
    keyboard: _Keyboard = field(default_factory=_Keyboard)
    left: list[str] = field(default_factory=list)
    """The runs that still wait, which someone elsewhere may answer."""
    status: str = "done"

    def hold(self) -> int:
        """Talk until the input ends, and give the exit code."""
        if self.keyboard.is_terminal:
            who = f"You write as {self.user.id} and approve as {self.approver.id}."
            terminal.note((f"{who} Ctrl-D ends the chat.\nConversation {self.conversation}\n", "dim"))
        while (message := self.keyboard.read(f"{terminal.sign('›')} ")) is not None and message.lower() not in _LEAVE:
            self._catch_up()
            if message:
                run_id = new_id("run")
                stream = self.agent.stream_sync(message, user=self.user, conversation=self.conversation, run_id=run_id)
                self._see_through(run_id, stream)
        for run_id in self.left:
            terminal.say("A run still waits. Once its call is answered:")
            offer(self.hints.resume(run_id))
        return exits.WAITING if self.left else exits.OF_STATUS[self.status]

    def _catch_up(self) -> None:
        for run_id in list(self.left):
            if not self.agent.gate.get_run_sync(run_id).waiting:
                self.left.remove(run_id)
                self._see_through(run_id, self.agent.resume_stream_sync(run_id))

    def _see_through(self, run_id: str, stream: Iterator[events.Event]) -> None:
        with outcome.resumable(run_id, self.hints):
            run = _follow(stream)
            while run.status == "waiting":
                answered = [self._ask(call) for call in run.waiting]
                if not (answered and all(answered)):
                    self.left.append(run_id)
                    break
                run = _follow(self.agent.resume_stream_sync(run_id))
        self.status = run.status
        if terminal.wants_json():
            terminal.print_json(self.agent.gate.get_run_sync(run_id).as_dict())
        for call in run.calls:
            if call.state == "unknown":
                outcome.ask_for_answer(call, self.hints)
        outcome.explain(run, self.hints)
        if self.keyboard.is_terminal:
            terminal.say()

    def _ask(self, call: Call) -> bool:
        """Whether the call was answered."""
        display.card(call)
        if why := objection(call.asks, self.approver, self.user):
            terminal.say((why, "yellow"), f" To answer here, start the chat with {self._missing_flags(call)}.")
        elif answer := self._read_answer():
            try:
                if answer["yes"]:
                    self.agent.gate.approve_sync(call.id, self.approver)
                else:
                    self.agent.gate.reject_sync(call.id, self.approver, answer["reason"])
            except Conflict as error:  # It expired, or someone else was quicker.
                terminal.note((str(error), "yellow"))
            return True
        terminal.say("It stays waiting, and you can keep talking. To answer from another terminal:")
        offer(*self.hints.answer(call))
        return False

    def _missing_flags(self, call: Call) -> str:
        flags = ["--by", "NAME"] if is_same_person(self.approver.id, call.user) else []
        return shlex.join([*flags, *(word for role in roles_for(call) for word in ("--approver-role", role))])

    def _read_answer(self) -> re.Match[str] | None:
        """A yes or a no, or None for later."""
        while (line := self.keyboard.read("Approve? [y]es, [n]o and why, [l]ater: ")) is not None:
            if answer := _ANSWER.fullmatch(line):
                return answer if answer["yes"] or answer["no"] else None
            if not self.keyboard.is_terminal:
                self.keyboard.unread = line  # It was the next message.
                break
        return None


def _follow(stream: Iterator[events.Event]) -> Run:
    """Print a run's events as they come."""
    speaking, last = False, "\n"
    with closing(cast(Generator[events.Event, None, None], stream)):
        while True:
            with nullcontext() if speaking else terminal.spinner("Working"):
                event = next(stream)
            speaking = isinstance(event, events.Text)
            if isinstance(event, events.Text):
                if event.text and not terminal.wants_json():
                    terminal.say(event.text, end="")
                    last = event.text
                continue
            if not last.endswith("\n"):
                terminal.say()
                last = "\n"
            if isinstance(event, events.CallFinished):
                call = event.call
                display.tell(call.tool, call.masked_arguments, call.state, call.seconds, call.reason)
            elif isinstance(event, Run):
                return event

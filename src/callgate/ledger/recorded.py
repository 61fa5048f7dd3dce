"""What the events say of one call or one run, and where its rows differ from that. Nothing here does I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from callgate.jsontext import loads
from callgate.ledger import vouching
from callgate.ledger.rows import CallRow, EventRow, MessageRow, RunRow
from callgate.ledger.vouching import ACTOR, ANSWER, CALL_PARTS, MESSAGE, REASON, RUN_PREFIX, SAID, Digests, digest_of
from callgate.tools.secrets import MASK

_LABELS = {"given": "arguments", "asks": "required approvals"}


@dataclass(slots=True)
class _Vouched:
    """The latest salt and digest of each part. A purge has erased the salts that are None."""

    parts: dict[str, tuple[str | None, str]] = field(default_factory=dict)
    is_whole: bool = False
    """Whether every part that holds anything has a digest. In ledger format 1, none has."""

    def is_erased(self, name: str) -> bool:
        return name in self.parts and self.parts[name][0] is None

    def agrees(self, name: str, found: str, *, is_empty: bool) -> bool:
        if name not in self.parts:
            return is_empty or not self.is_whole
        salt, recorded = self.parts[name]
        return is_empty if salt is None else vouching.salted(salt, found) == recorded


@dataclass(slots=True)
class RecordedCall(_Vouched):
    """Give it the call's events in their order."""

    state: str = "proposed"
    identity: tuple[object, ...] | None = None
    approvers: list[str | None] = field(default_factory=list)
    """Who has said yes since it last asked."""
    decided: tuple[str | None, str | None] | None = None
    """Its rule and its approver."""
    old_arguments: str | None = None
    """The masked arguments in its latest event, where it began in ledger format 1."""
    edited_earlier: list[str] = field(default_factory=list)
    """What one of its events found otherwise than the event before had left it."""

    def add(self, event: EventRow) -> None:
        if self.identity is None:
            self.is_whole = event.vouches is not None
        self.identity = event.tool, event.tenant, event.conversation, event.user_id
        digests = vouching.read_digests(event.vouches)
        self.edited_earlier += self._edited_before(event.salt, digests)
        self.parts |= {name: (event.salt, each) for name, each in digests.items() if name in CALL_PARTS}
        if event.kind == "approval" or (event.kind, event.outcome) == ("call", "approved"):
            self.approvers.append(event.approver)
        if event.kind == "call":
            self.state = event.outcome
            self.approvers = [] if event.outcome == "waiting" else self.approvers
            # A person who confirms or resolves a call is named by that event alone.
            is_by_another = event.outcome == "approved" or event.cause == "resolved"
            self.decided = event.rule, None if is_by_another else event.approver
            if not self.is_whole:
                self.old_arguments = event.arguments

    def _edited_before(self, salt: str | None, digests: Digests) -> Iterator[str]:
        if digests.get(vouching.STATE_BEFORE, self.state) != self.state:
            yield "state"
        for name, columns in CALL_PARTS.items():
            found = digests.get(vouching.BEFORE + name)
            if found is None or salt is None or self.is_erased(name):
                continue
            if name in self.parts:
                expected = self.parts[name][1]
            elif self.is_whole and name != "arguments":
                expected = vouching.salted(salt, digest_of([None] * len(columns)))
            else:
                continue  # It dates from ledger format 1.
            if found != expected:
                yield _LABELS.get(name, name)

    def differences(self, call: CallRow, repeated_result: str | None) -> Iterator[str]:
        """Say where the call differs. `repeated_result` is that of the call that it repeats."""
        if call.state != self.state:
            said = f"has it as {self.state}" if self.identity else "has no event of it"
            yield f"Its state is {call.state}, but the audit log {said}."
        if self.identity is None:
            return
        shown = call.tool, call.tenant, call.conversation, call.user_id
        labels = zip(("tool", "tenant", "conversation", "user"), shown, self.identity, strict=True)
        edited = [label for label, now, recorded in labels if now != recorded]
        edited += [_LABELS.get(name, name) for name in CALL_PARTS if not self._has_part(call, name, repeated_result)]
        if self.is_whole and self.decided:
            rule, approver = self.decided
            is_named = call.approver == approver if approver else call.approver in (None, *self.approvers)
            if not is_named or _names_in(call.approvals) != self.approvers:
                edited.append("approvals")
            if call.rule != rule:
                edited.append("rule")
        elif "arguments" not in self.parts and not _has_old_arguments(call, self.old_arguments):
            edited.append("arguments")
        if edited:
            yield f"What is stored as its {_listed(edited)} differs from what the audit log recorded."
        if self.edited_earlier:
            yield f"What was stored as its {_listed(self.edited_earlier)} was edited between two of its events."

    def _has_part(self, call: CallRow, name: str, repeated_result: str | None) -> bool:
        if name == "result" and not vouching.is_vouched_for(call, name):
            return call.result in (None, repeated_result) or not self.is_whole
        if name == "arguments" and name not in self.parts:  # It was proposed in ledger format 1.
            return True
        if name in vouching.KEPT_BY_PURGE and self.is_erased(name):
            return True
        values = vouching.values_of(call, CALL_PARTS[name])
        return self.agrees(name, digest_of(values), is_empty=all(value is None for value in values))


@dataclass(slots=True)
class RecordedRun(_Vouched):
    """Give it, in their order, at least the run's first event and those that are about the run or vouch for it."""

    identity: tuple[str, str, str] | None = None
    last_move: EventRow | None = None
    is_purged: bool = False

    def add(self, event: EventRow) -> None:
        digests = vouching.read_digests(event.vouches)
        self.parts |= {name: (event.salt, each) for name, each in digests.items() if name.startswith(RUN_PREFIX)}
        self.is_whole = ACTOR in self.parts
        self.identity = event.tenant, event.conversation, event.user_id
        self.is_purged |= event.kind == "purge"
        if event.kind == "run":
            self.last_move = event

    def differences(
        self, run: RunRow, unchained: Digests | None, messages: Iterable[MessageRow], said: str | None
    ) -> Iterator[str]:
        """Say where the run differs. `said` is the stored text of the message that started it."""
        if unchained is None:
            yield "The record of its latest messages was edited."
        for name, each in (unchained or {}).items():
            # No seal covers these, so they can't overrule the chain. Only an application's own loop answers anew.
            if name not in self.parts or (name == ANSWER and self.last_move is None):
                self.parts[name] = ("", vouching.salted("", each))
        has_actor = self.is_erased(ACTOR) or self.agrees(ACTOR, digest_of([run.actor]), is_empty=False)
        if not has_actor or self.identity not in (None, (run.tenant, run.conversation, run.user_id)):
            yield "Its user differs from the one that the audit log recorded."
        if (move := self.last_move) and self.is_whole:
            status = "running" if move.outcome in ("started", "resumed") else move.outcome
            if run.status != status:
                yield f"Its status is {run.status}, but the audit log has it as {status}."
            if not (self.is_erased(REASON) or self.agrees(REASON, digest_of([run.reason]), is_empty=not run.reason)):
                yield "The reason for its status differs from what the audit log recorded."
        if not self.agrees(ANSWER, digest_of([run.text]), is_empty=run.text is None):
            yield "Its answer differs from what the audit log recorded."
        # A purge deletes this text even of a run that it has to keep.
        if said is not None and not self.agrees(SAID, digest_of([said]), is_empty=False):
            yield "The user's message differs from what the audit log recorded."
        yield from self._message_differences(messages)

    def _message_differences(self, messages: Iterable[MessageRow]) -> Iterator[str]:
        missing = {name for name in self.parts if name.startswith(MESSAGE)}
        for message in messages:
            missing.discard(name := f"{MESSAGE}{message.position}")
            if not self.agrees(name, vouching.message_digest(message), is_empty=self.is_purged and not message.items):
                what = "differs from what the audit log recorded" if name in self.parts else "is not in the audit log"
                yield f"The {message.role} message at position {message.position} of the conversation {what}."
        for name in sorted(missing):
            yield f"The message at position {name.removeprefix(MESSAGE)} of the conversation was removed."


def _names_in(approvals: str | None) -> list[str] | None:
    try:
        return [approval[0] for approval in loads(approvals or "[]")]
    except (ValueError, TypeError, LookupError):
        return None


def _has_old_arguments(call: CallRow, recorded: str | None) -> bool:
    """Compare arguments by value, since the migration from ledger format 1 writes and masks them anew."""
    if recorded is None:
        return True
    try:
        value, now = loads(recorded), loads(call.arguments or "null")
        if isinstance(value, dict) and isinstance(now, dict):  # It also drops those that are bound from `deps`.
            value = {name: each for name, each in value.items() if name in now}
        masked_forms = (_fits(loads(form), value, may_mask=True) for form in (call.masked, call.logged) if form)
        return _fits(now, value, may_mask=False) and all(masked_forms)
    except (ValueError, TypeError, RecursionError):
        return False


def _fits(value: Any, recorded: Any, *, may_mask: bool) -> bool:
    if recorded == MASK or (may_mask and value == MASK):
        return True
    if isinstance(value, dict) and isinstance(recorded, dict) and value.keys() == recorded.keys():
        return all(_fits(value[key], recorded[key], may_mask=may_mask) for key in value)
    if isinstance(value, list) and isinstance(recorded, list) and len(value) == len(recorded):
        return all(_fits(*pair, may_mask=may_mask) for pair in zip(value, recorded, strict=True))
    return bool(value == recorded)


def _listed(names: Iterable[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last

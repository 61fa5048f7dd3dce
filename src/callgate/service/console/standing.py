"""Where a call stands for one viewer: what they may see of it, what has happened, and which answers they may give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import attrgetter, itemgetter

from callgate.errors import NotFound
from callgate.gate.answers import awaits, objection_to, unmet_asks
from callgate.gate.conversation_secrets import conversation_scrubber, scrubbed_call, withhold
from callgate.gate.states import OPEN, PENDING, Cause, State
from callgate.gate.views import Call, call_view
from callgate.jsontext import digest, loads
from callgate.ledger import Transaction, inbox_queries, queries
from callgate.ledger.rows import CallRow, EventRow, PauseRow, RunRow
from callgate.policy.asks import Ask, has_approved, is_requester, objection, read_approvals, read_asks
from callgate.service.console.call_history import Entry, history
from callgate.service.console.site import Visit
from callgate.service.visibility import for_customer, has_asked, is_approver_of
from callgate.tools import Tool
from callgate.tools.scrubbing import Scrubber, masked_texts


@dataclass(frozen=True, slots=True)
class Standing:
    row: CallRow
    run: RunRow
    tool: Tool | None
    """Its tool, if its gate still has that."""
    call: Call
    """The call, less what the viewer may not see."""
    repeats_a_secret: bool
    """Whether a value that is no secret by itself is masked, since it equals one. A model can bring that about."""
    scrub: Callable[[str], str]
    is_for_approver: bool
    """Whether they see all of it. If not, they see it only as the user who caused it."""
    entries: list[Entry]
    pause: PauseRow | None
    answers: frozenset[str]
    """What they may do now: `approve`, `confirm`, `change`, `reject`, `withdraw` or `resolve`."""
    obstacle: str | None
    """Why they can't bring a waiting or unknown call forward."""
    error_text: str | None
    """What the tool or the outside system said as it failed. The audit log doesn't hold that."""
    successor: "Standing | None"
    """The call that goes on in the place of a replaced one, if they may see it."""

    @property
    def latest(self) -> list[Entry]:
        """The answers and completions since it last asked, and what last became of it. A first ask is no news."""
        asks = [index for index, entry in enumerate(self.entries) if entry.event.outcome == State.WAITING]
        since = self.entries[asks[-1] + (len(asks) == 1) :] if asks else self.entries
        last_move = max((index for index, entry in enumerate(since) if entry.is_move), default=0)
        return [
            entry
            for index, entry in enumerate(since)
            if entry.is_answer
            or entry.event.kind == "completion"
            or (index >= last_move and entry.event.kind in ("call", "late"))
        ]

    def has_recorded(self, typed: str) -> bool:
        """Tell whether one of the viewer's answers holds this text, as it does when a form is sent twice."""
        lines = "\n".join(["", *self.scrub(typed).strip().splitlines(), ""])
        return any(entry.is_viewers and lines in f"\n{entry.detail}\n" for entry in self.entries)

    @property
    def hold(self) -> Entry | None:
        """Why an approved call could not run when it was last tried."""
        holds = [entry for entry in self.entries if entry.event.kind == "held"]
        is_lifted = self.row.held == Cause.PAUSED and not self.pause
        return holds[-1] if holds and self.row.held and not is_lifted else None

    @property
    def tries(self) -> list[float]:
        """The times at which its tool was started."""
        return [entry.event.time for entry in self.entries if entry.is_move and entry.event.outcome == State.RUNNING]

    @property
    def may_still_run(self) -> bool:
        """Whether it is unknown, with no sign that its work has ended."""
        late = [entry.event.outcome for entry in self.latest if entry.event.kind == "late"]
        has_ended = self.row.cause == Cause.VERIFY or self.row.kept_completion or set(late) - {State.DEFERRED}
        return self.row.state == State.UNKNOWN and not has_ended

    @property
    def was_handed_over(self) -> bool:
        return any(entry.event.outcome == State.DEFERRED for entry in self.entries)

    @property
    def has_asked_again(self) -> bool:
        return sum(entry.event.outcome == State.WAITING for entry in self.entries) > 1

    @property
    def needed(self) -> list[tuple[Ask, int]]:
        """Each ask, with how many approvals it still lacks."""
        lacking = unmet_asks(self.row) if self.row.state == State.WAITING else []
        return [(ask, next((n for each, n in lacking if each == ask), 0)) for ask in read_asks(self.row.asks)]

    @property
    def lacking(self) -> list[tuple[Ask, int]]:
        """The asks that lack approvals. Of those that name the same people, only the one that lacks most is given."""
        neediest = {(ask.confirm, *sorted(ask.roles)): (ask, n) for ask, n in sorted(self.needed, key=itemgetter(1))}
        return [(ask, n) for ask, n in neediest.values() if n]

    def is_outdated(self, answer: Entry) -> bool:
        """Tell whether the call has asked again since an answer, which was then given to something else."""
        later = self.entries[self.entries.index(answer) :]
        return any(entry.event.outcome == State.WAITING for entry in later)

    @property
    def seen_at(self) -> float:
        """The time of the ask that is shown. An approval that names it can't answer a later ask."""
        return self.row.asked_at or self.row.created_at

    @property
    def may_move(self) -> bool:
        """Whether more can still become of it."""
        if self.successor:
            return self.successor.may_move
        return self.row.state in OPEN or (self.row.state == State.FAILED and self.row.cause == Cause.RESOLVED)

    @property
    def version(self) -> str:
        pause, successor = self.pause and self.pause.reason, self.successor and self.successor.version
        own = len(self.entries), self.row.state, self.row.progress
        return digest([*own, bool(self.pause), pause, successor, sorted(self.answers)])[:8]


class Reader:
    """Reads calls for one viewer, in one transaction."""

    def __init__(self, tx: Transaction, visit: Visit) -> None:
        self.tx, self.viewer, self.runtime = tx, visit.viewer, visit.service.runtime
        self._runtime_of = cache(partial(visit.service.apps.runtime_for, tx))
        self.pauses = queries.pauses(tx, self.viewer.only_tenant)
        self._scrubber_of = cache(partial(conversation_scrubber, tx))

    def scrubber(self, call: CallRow) -> Callable[[str], str]:
        return self._scrubber_of(call.tenant, call.conversation)

    def scrubber_of_values(self, call: CallRow) -> Callable[[str], str]:
        """Return what masks a call's own values. They are never withheld, since it could then not be answered."""
        if (scrub := self.scrubber(call)) is not withhold:
            return scrub
        return Scrubber(masked_texts(loads(call.arguments or "null"), loads(call.masked or "null")))

    def standing(self, call_id: str) -> Standing:
        if not (found := self.standings([call_id])):
            raise NotFound(f"There is no call {call_id!r:.80} that you may see.")
        return found[0]

    def standings(self, ids: Sequence[str]) -> list[Standing]:
        """Return those of these calls that the viewer may see, in the order given."""
        rows = [row for row in inbox_queries.calls(self.tx, ids) if self.viewer.sees(row.tenant)]
        runs, events = inbox_queries.runs_of(self.tx, rows), inbox_queries.events_of(self.tx, rows)
        return [found for row in rows if (found := self._standing(row, runs[row.run_id], events[row.id]))]

    def may_answer(self, call: CallRow) -> bool:
        """Tell whether a call waits for this viewer. The gate decides again when they answer."""
        return self._answers_for(call) and awaits(call, self.viewer.user)

    def _answers_for(self, call: CallRow) -> bool:
        return "approve" in self.viewer.scopes and self._runtime_of(call).policy.serves(self.viewer.user, call.tenant)

    def _standing(self, row: CallRow, run: RunRow, events: list[EventRow]) -> Standing | None:
        is_for_approver = self._sees_all_of(row, events)
        if not is_for_approver and not (is_requester(self.viewer.user, row.requester) and has_asked(row)):
            return None
        whole, scrub = call_view(row) if is_for_approver else for_customer(call_view(row)), self.scrubber_of_values(row)
        call, values_of = scrubbed_call(whole, scrub), attrgetter("masked_arguments", "summary", "facts", "changes")
        entries = [self._as_shown(entry, scrub) for entry in history(row, events, for_approvers=is_for_approver)]
        moves = [event for event in events if event.kind == "call"]
        has_own_words = moves and row.reason != moves[-1].reason and row.state != State.DEFERRED
        error_text = row.reason if has_own_words else None
        pauses = (
            each for each in self.pauses if (each.everywhere or each.tenant == row.tenant) and each.covers(row.tool)
        )
        successors = self.standings([call.replaced_by]) if call.replaced_by else []
        return Standing(
            row=row,
            run=run,
            tool=self._runtime_of(row).catalogue.now().tools.get(row.tool),
            call=call,
            repeats_a_secret=values_of(call) != values_of(whole),
            scrub=scrub,
            is_for_approver=is_for_approver,
            entries=entries,
            pause=next(pauses, None) if row.state in OPEN and row.state != State.DEFERRED else None,
            answers=frozenset(self._answers(row, is_for_approver)),
            obstacle=self._obstacle(row) if is_for_approver else None,
            error_text=error_text and self.scrubber(row)(error_text),
            successor=successors[0] if successors else None,
        )

    def _as_shown(self, entry: Entry, scrub: Callable[[str], str]) -> Entry:
        entry = replace(entry, detail=entry.detail and scrub(entry.detail))
        return replace(entry, by="You", is_viewers=True) if entry.by == self.viewer.user.id else entry

    def _sees_all_of(self, row: CallRow, events: list[EventRow]) -> bool:
        user, policy = self.viewer.user, self._runtime_of(row).policy
        if "audit" in self.viewer.scopes or is_approver_of(self.tx, row, user, policy):
            return True
        if not policy.serves(user, row.tenant):  # They may be staff for another agent only.
            return False
        # A write that was theirs to resolve stays in their sight when it is settled without them.
        was_unknown = any(event.kind == "call" and event.outcome == State.UNKNOWN for event in events)
        return was_unknown and objection(read_asks(row.asks), user, row.requester, resolves=True) is None

    def _answers(self, row: CallRow, is_for_approver: bool) -> list[str]:
        if row.state not in PENDING or not self._answers_for(row):
            return []
        user = self.viewer.user
        if row.state == State.UNKNOWN:
            return ["resolve"] * awaits(row, user)
        is_own = is_requester(user, row.requester)
        if not awaits(row, user):
            return ["withdraw"] if is_own else ["reject"] * (objection_to(row, user) is None)
        if is_own and any(ask.confirm for ask, _ in unmet_asks(row)):
            return ["confirm", "withdraw"]
        # Only its tool can check a change.
        can_change = is_for_approver and row.tool in self._runtime_of(row).catalogue
        return ["approve", "reject", *["change"] * can_change]

    def _obstacle(self, row: CallRow) -> str | None:
        user = self.viewer.user
        if row.state not in PENDING or self.may_answer(row) or has_approved(user, read_approvals(row.approvals)):
            return None
        if "approve" not in self.viewer.scopes:
            return "Your key may read calls, but not answer them."
        if not self._answers_for(row):
            return "Only this tenant's own approvers, and staff, may answer it."
        return objection_to(row, user) or "It has all the approvals that someone with your roles can give."

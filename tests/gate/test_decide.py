"""The one decision as a table. No database is opened."""

import copy
from dataclasses import replace
from decimal import Decimal

import pytest

from callgate import Context, User, allow, ask, deny, limit, tool
from callgate.gate.catalogue import Snapshot
from callgate.gate.decide import add_needs, decide
from callgate.gate.decisions import FIRST, Hold, Refuse, Repeat, Start, Wait
from callgate.gate.deps import Deps
from callgate.gate.gather import gather
from callgate.gate.origins import sources_in
from callgate.gate.submit import propose
from callgate.gate.validate import validate
from callgate.ledger import LedgerState, Needs
from callgate.ledger.rows import BreakerRow, ConversationRow, UserRow
from callgate.policy import Policy
from callgate.policy.asks import GivenApproval, write_approvals, write_asks

NOW, USER = 1000.0, User("u")


@tool(key=["order"], idempotent=True)
def refund(order: int, cents: int = 5) -> bool:
    """Refund an order."""


@tool
def note(order: int) -> bool:
    """Keep a note."""


@tool(effect="read")
def look(order: int) -> int:
    """Look an order up."""


class Case:
    """A proposed call and a ledger, which the steps of a row then change."""

    async def make(self, name, arguments, entries):
        self.policy, self.ahead, needs = Policy(entries), FIRST, Needs()
        ctx = Context(USER, "c", "run", "call", "call")
        given = await validate(Snapshot([refund, note, look]), name, arguments, ctx, Deps())
        self.proposal = await gather(given, self.policy)
        add_needs(needs, self.proposal, self.policy)
        self.state = LedgerState(NOW, UserRow("", "u"), ConversationRow("", "c", "u", NOW))
        run = self.state.add_run("run", USER, "call")
        self.call = propose(self.state, run, "call", given, self.policy, sources_in(self.state))
        self.state.used = dict.fromkeys(needs.limits, Decimal(0))
        return self

    def other(self, state, **changes):
        row = replace(self.call, id=f"other{len(self.state.calls)}", state=state, **changes)
        self.state.index(row)
        return row


def call_is(state=None, **changes):
    def step(case):
        if state:
            case.state.set_state(case.call, state)
        for name, value in changes.items():
            setattr(case.call, name, value)

    return step


def approved(*shown):
    """By a lead who was shown the asks at these places among the call's, or all of them."""

    def step(case):
        asks = [each for place, each in enumerate(case.proposal.verdict.asks) if not shown or place in shown]
        approvals = write_approvals([GivenApproval(User("lead", ["lead", "approver"]), 0, None)])
        call_is("approved", approver="lead", approvals=approvals, asks=write_asks(asks))(case)

    return step


def earlier(state, **changes):
    return lambda case: case.other(state, **changes)


def behind(**where):
    def step(case):
        rows = {name: case.other(state, fingerprint="x", business_key=None) for name, state in where.items()}
        case.ahead = FIRST._replace(**rows)

    return step


def proposal_has(**changes):
    return lambda case: setattr(case, "proposal", case.proposal._replace(**changes))


def used(total):
    return lambda case: case.state.used.update(dict.fromkeys(case.state.used, Decimal(total)))


def breaker(open_until):
    return lambda case: case.state.breakers.update({case.call.tool: BreakerRow("", case.call.tool, 5, open_until)})


def blocked(until):
    return lambda case: setattr(case.state.user, "blocked_until", until)


def halted(case):
    case.state.conversation.halted = "Stop."


ALL, ASK, ONE = [allow("*")], [ask("*")], {"order": 1}
SUM = [*ALL, limit("refund", 10, sum="args.cents")]
TWO_ASKS = [ask("*", reason="Routine"), ask("*", reason="Sanctions list")]
CUT_SHORT = call_is("unknown", cause="lease", attempts=1, started_at=NOW - 60)
ORPHAN = call_is("running", lease_until=NOW - 1, attempts=1)
TABLE = {
    "a read runs by default": ("look", [], [], "start default"),
    "a write asks by default": ("note", [], [], "wait default"),
    "an allowed write": ("note", ALL, [], "start rule 1"),
    "deny beats ask": ("note", [*ASK, deny("*")], [], "denied rule"),
    "no such tool": ("nothing", ALL, [], "invalid arguments"),
    "a changed tool": ("note", ALL, [call_is(definition="old")], "denied changed"),
    "a blocked user": ("look", [], [blocked(NOW + 1)], "denied blocked"),
    "a block that is over": ("look", [], [blocked(NOW)], "start default"),
    "a halted conversation": ("look", [], [halted], "denied halted"),
    "a user who is gone": ("note", ASK, [approved(), proposal_has(deny_reason="Gone.")], "denied load_user"),
    "out of time": ("note", ALL, [proposal_has(is_past_deadline=True)], "skipped budget"),
    "out of time, approved": ("note", ASK, [approved(), proposal_has(is_past_deadline=True)], "start rule 1"),
    "a slow condition": ("note", ALL, [proposal_has(verdict=None)], "denied rule"),
    "a slow condition, approved": ("note", ASK, [approved(), proposal_has(verdict=None)], "hold"),
    "untrusted text and a write": ("note", ALL, [call_is(untrusted="mail")], "wait untrusted"),
    "untrusted text and a read": ("look", ALL, [call_is(untrusted="mail")], "start rule 1"),
    "after_untrusted": ("note", [allow("*", after_untrusted=True)], [call_is(untrusted="mail")], "start rule 1"),
    "beside an unknown call": ("note", ALL, [earlier("unknown", fingerprint="x")], "wait unknown"),
    "done in its run": ("note", ALL, [earlier("done")], "repeat other1"),
    "rejected in its run": ("note", ASK, [earlier("rejected")], "repeat other1"),
    "failed in its run": ("note", ALL, [earlier("failed")], "start rule 1"),
    "done in another run": ("note", ALL, [earlier("done", run_id="r2")], "start rule 1"),
    "waiting in another run": ("note", ASK, [earlier("waiting", run_id="r2")], "repeat other1"),
    "a read is never done already": ("look", [], [earlier("done")], "start default"),
    "its key, the same call": ("refund", ALL, [earlier("done", run_id="r2")], "repeat other1"),
    "its key, other arguments": ("refund", ALL, [earlier("done", fingerprint="x")], "key other1"),
    "its key, another user": ("refund", ALL, [earlier("done", user_id="v")], "key None"),
    "its key, while approved": ("refund", ASK, [approved(), earlier("done", user_id="v")], "denied key"),
    "within a count": ("look", [limit("*", 2)], [used(1)], "start default"),
    "over a count": ("look", [limit("*", 2)], [used(2)], "denied limit"),
    "up to a sum": ("refund", SUM, [used(5)], "start rule 1"),
    "over a sum": ("refund", SUM, [used(6)], "denied limit"),
    "approved": ("note", TWO_ASKS, [approved()], "start rule 1, rule 2"),
    "approved, but done late in its run": ("note", ASK, [approved(), earlier("done")], "denied repeat"),
    "an ask that was not shown": ("note", TWO_ASKS, [approved(0)], "wait rule 1, rule 2"),
    "an approver without the role": ("note", [ask("*", approvers="cfo")], [approved()], "wait rule 1"),
    "behind a waiting write": ("note", ALL, [behind(waiting="waiting")], "hold"),
    "behind a waiting write, asking": ("note", ASK, [behind(waiting="waiting")], "wait rule 1"),
    "behind a waiting write, denied": ("note", [deny("*")], [behind(waiting="waiting")], "denied rule"),
    "the same, by a function": ("note", [deny("*", lambda *_: True)], [behind(waiting="waiting")], "hold"),
    "behind a rejected write": ("note", ALL, [behind(refused="rejected")], "skipped earlier_write"),
    "the same, approved": ("note", ASK, [approved(), behind(refused="rejected")], "start rule 1"),
    "an open breaker": ("look", [], [breaker(NOW + 1)], "skipped breaker"),
    "a breaker after its cool-down": ("look", [], [breaker(NOW)], "start default, as a probe"),
    "a read whose process died": ("look", [], [ORPHAN], "start None"),
    "the same, too often": ("look", [], [ORPHAN, call_is(attempts=3)], "hold"),
    "a read at work elsewhere": ("look", [], [call_is("running", lease_until=NOW + 1)], "hold"),
    "a write that was cut short": ("note", ALL, [CUT_SHORT], "hold"),
    "the same, idempotent": ("refund", ALL, [CUT_SHORT], "start None"),
    "the same, long ago": ("refund", ALL, [CUT_SHORT, call_is(started_at=NOW - 3600)], "hold"),
    "the same, but it raised": ("refund", ALL, [CUT_SHORT, call_is(cause="tool", rule="lease")], "hold"),
    "a call that has ended": ("note", ALL, [call_is("done")], "hold"),
}


def spell(decision):
    match decision:
        case Start():
            return f"start {decision.rule}" + ", as a probe" * bool(decision.probe_until)
        case Wait():
            return f"wait {decision.rule}"
        case Refuse():
            return f"{decision.state} {decision.cause}"
        case Repeat():
            return f"{decision.cause} {decision.first and decision.first.id}"
        case Hold():
            return "hold"


def contents(state):
    rows = [state.user, state.conversation, *state.runs.values(), *state.calls.values(), *state.breakers.values()]
    return (
        [[getattr(row, name) for name in row.__slots__] for row in rows],
        copy.deepcopy(state.used),
        len(state.events),
    )


@pytest.mark.parametrize(("name", "policy", "steps", "expected"), TABLE.values(), ids=TABLE)
async def test_the_decision(name, policy, steps, expected):
    case = await Case().make(name, ONE, policy)
    for step in steps:
        step(case)
    before = contents(case.state)
    assert spell(decide(case.call, case.proposal, case.state, case.policy, case.ahead)) == expected
    assert contents(case.state) == before

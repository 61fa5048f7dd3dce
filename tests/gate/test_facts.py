"""What a rule sees of the application's data and of the time. Where there is a model, it is scripted."""

import asyncio
import functools
import sqlite3
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from gate.rig import reply, states
from people import APPROVER

from callgate import Agent, ConfigError, Conflict, Context, ToolError, allow, ask, deny, limit, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import audit
from callgate.ledger.purge import purge
from callgate.testing import ScriptedModel, call

WITHIN = deny("refund", "args.cents > facts.left", reason="That is more than is left.")


class Shop:
    """One order, and a tool whose facts are that order."""

    def __init__(self, **options):
        self.order, self.error, self.fetched, self.seen = {"left": 100}, None, 0, []

        def refund(ctx: Context, cents: int) -> bool:
            """Refund."""
            self.seen.append(dict(ctx.facts))
            self.order["left"] -= cents
            return True

        self.refund = tool(refund, **{"facts": self.facts, **options})

    def facts(self, arguments, ctx):
        self.fetched += 1
        if self.error:
            raise self.error
        return self.order


def refund(gate, cents, user="u"):
    return gate.call_sync("refund", {"cents": cents}, user=user)


def log_of(gate):
    return list(audit.events(runtime_of(gate).ledger))


def test_each_write_is_decided_on_what_the_one_before_it_left(gates):
    shop = Shop()
    gate = gates([shop.refund], [allow("refund"), WITHIN])
    made = gate.handle_sync(reply(*[("refund", {"cents": n}) for n in (60, 50, 40)]), user="u", conversation="c")
    assert states(made) == ["done", "denied", "done"] and made.calls[1].reason == "That is more than is left."
    assert [each.facts for each in made.calls] == [{"left": 100}, {"left": 40}, {"left": 40}]
    assert shop.seen == [{"left": 100}, {"left": 40}] and made.calls[2].untrusted is None


def test_an_approved_call_is_decided_again_on_fresh_facts(gates):
    shop = Shop()
    gate = gates([shop.refund], [WITHIN])
    gate.approve_sync(refund(gate, 60).id, APPROVER)
    shop.order["left"] = 10
    denied = refund(gate, 60)
    assert (denied.state, denied.facts, shop.seen) == ("denied", {"left": 10}, [])


def test_a_write_behind_one_that_waits_is_not_denied_on_facts_that_may_change(gates):
    shop = Shop()
    gate = gates([shop.refund], [allow("refund"), ask("refund", "args.cents < 0"), WITHIN])
    both = reply(("refund", {"cents": -50}), ("refund", {"cents": 150}))
    made = gate.handle_sync(both, user="u", conversation="c")
    assert states(made) == ["waiting", "proposed"]
    gate.approve_sync(made.calls[0].id, APPROVER)
    assert states(gate.handle_sync(both, user="u", conversation="c")) == ["done", "done"]


@pytest.mark.parametrize("trusted", [False, True])
def test_a_tool_error_denies_with_its_text_and_marks_as_any_error_does(gates, trusted):
    shop = Shop(trusted=trusted)
    gate = gates([shop.refund], [allow("refund")])
    shop.error = ToolError("There is no such order.")
    denied = refund(gate, 1)
    assert (denied.state, denied.rule, denied.reason) == ("denied", "facts", "There is no such order.")
    assert "There is no such order." in denied.output and "such order" not in repr([e.reason for e in log_of(gate)])
    shop.error = None
    assert refund(gate, 1).state == ("done" if trusted else "waiting")


def test_a_failure_skips_a_new_call_and_keeps_an_approval(gates, caplog):
    shop = Shop(summary="Refund {args.cents}")
    gate = gates([shop.refund])
    agent = Agent(ScriptedModel(call("refund", cents=1), "Done."), gate)
    run, one = agent.run_sync("Refund.", user="u"), reply(("refund", {"cents": 2}))
    for waiting in (*run.waiting, *gate.handle_sync(one, user="u", conversation="c").waiting, refund(gate, 3)):
        gate.approve_sync(waiting.id, APPROVER)
    shop.error = OSError("CANARY")
    skipped = refund(gate, 4)
    assert (skipped.state, skipped.rule) == ("skipped", "facts") and "CANARY" not in skipped.output
    assert "facts of refund" in caplog.text
    held = agent.resume_sync(run.id)
    assert refund(gate, 3).state == held.calls[0].state == "approved" and "tried again" in held.reason
    with pytest.raises(Conflict, match="stays approved"):
        gate.handle_sync(one, user="u", conversation="c")
    assert shop.seen == []
    shop.error = None
    assert [each.text for each in agent.recover_sync()] == ["Done."]
    assert [*states(gate.handle_sync(one, user="u", conversation="c")), refund(gate, 3).state] == ["done"] * 2


async def never(arguments, ctx):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "facts",
    [
        never,
        lambda arguments, ctx: None,
        lambda arguments, ctx: {"left": float("nan")},
        lambda arguments, ctx: {"left": object()},
        lambda arguments, ctx: {"left": 10**5000},
        lambda arguments, ctx: {"left": "x" * 2_000_000},
        lambda arguments, ctx: {"left": iter(int, 1)},
        lambda arguments, ctx: (loop := {}).update(left=loop) or loop,
    ],
    ids=["too slow", "none", "nan", "no json", "endless number", "too large", "endless", "circular"],
)
def test_facts_that_cannot_be_used_run_nothing(sqlite_gates, facts):
    shop = Shop(facts=facts, timeout=0.05 if facts is never else 30)
    assert (refund(sqlite_gates([shop.refund], [allow("refund")]), 1).state, shop.seen) == ("skipped", [])


@pytest.mark.parametrize("number", [-(2**63), 2**63, 2**64 - 1, 2**64])
def test_a_large_integer_does_not_slip_past_a_rule(sqlite_gates, number):
    shop = Shop(facts=lambda arguments, ctx: {"blocked": number})
    gate = sqlite_gates([shop.refund], [allow("refund"), deny("refund", "args.cents == facts.blocked")])
    assert refund(gate, number).state == "denied"


def test_rules_see_json_values_and_the_tool_sees_what_was_given(sqlite_gates):
    shop, database = Shop(), sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    paid_at, row = datetime.now(UTC) - timedelta(hours=1), database.execute("SELECT 'x' AS a").fetchone()
    shop.order |= {"at": paid_at, "price": Decimal("10.00"), "parts": (0.1, 0.2), "row": row, "id": 2**64}
    when = 'now - timestamp(facts.at) < duration("2h") && facts.price * 0.5 == 5.0 && facts.parts.sum() == 0.3'
    done = refund(sqlite_gates([shop.refund], [allow("refund", when + " && facts.row.a == 'x'")]), 1)
    assert (done.state, datetime.fromisoformat(done.facts["at"]), shop.seen[0]["at"]) == ("done", paid_at, paid_at)
    denied = refund(sqlite_gates([shop.refund], [deny("refund", "now < facts.at")]), 2)
    assert "write timestamp(facts.NAME)" in denied.reason
    database.close()


def test_a_condition_can_name_a_value_and_is_still_checked(sqlite_gates):
    shop = Shop()
    gate = sqlite_gates(
        [shop.refund], [deny("refund", "cel.bind(most, math.least(facts.left, 50), args.cents > most)")]
    )
    assert [refund(gate, cents).state for cents in (51, 50)] == ["denied", "waiting"]
    assert len(gate.definitions("chat", "u")) == 1
    for when in ("cel.bind(n, args.cent, n > 5)", "cel.bind(n, 5, args.cent > n)", "cel.bind(n, args.cents, n == 'a')"):
        with pytest.raises(ConfigError, match=r"no argument 'cent'|never equals"):
            sqlite_gates([shop.refund], [deny("refund", when)])


def test_secret_facts_are_masked_and_a_purge_erases_the_rest(gates):
    shop = Shop(mask={"facts.code": True, "facts.pin": False})
    shop.order |= {"login": {"password": "CANARY"}, "code": "CANARY", "pin": 3, "city": "Busan"}
    gate = gates([shop.refund], [allow("refund", "facts.code == 'CANARY'")])
    done, ledger = refund(gate, 1), runtime_of(gate).ledger
    assert (done.state, shop.seen[0]["code"]) == ("done", "CANARY")
    assert done.as_dict()["facts"] == {
        "left": 100,
        "login": {"password": "***"},
        "code": "***",
        "pin": 3,
        "city": "Busan",
    }

    def stored():
        return repr(
            ledger.read_blocking(lambda tx: [tx.tuples(f"SELECT * FROM callgate_{t}") for t in ("calls", "events")])
        )

    assert "CANARY" not in stored() and "Busan" in stored()
    purge(ledger, user="u")
    assert "Busan" not in stored() and gate.get_call_sync(done.id).facts == {}


@pytest.mark.parametrize("when", ["{'a': true}[facts.city]", "'a'.matches(facts.city + '(')", "facts.big > 1"])
def test_a_rule_that_fails_tells_the_model_no_fact(sqlite_gates, when):
    shop = Shop()
    shop.order |= {"city": "Busan"} | ({"big": 77**77} if "big" in when else {})
    denied = refund(sqlite_gates([shop.refund], [allow("refund", when)]), 1)
    assert denied.state == "denied" and "Busan" not in denied.output and str(77**77)[:9] not in denied.output


def test_nothing_is_fetched_for_a_user_who_may_never_call_the_tool(sqlite_gates):
    shop, by_time = Shop(), deny("refund", 'now.getFullYear("Asia/Seoul") < 2020')
    gate = sqlite_gates([shop.refund], [WITHIN, by_time, deny("refund", "user.id == 'guest'", name="guests")])
    assert (refund(gate, 1, "guest").rule, shop.fetched) == ("guests", 0)
    assert [len(gate.definitions("chat", user)) for user in ("guest", "u")] == [0, 1]


async def test_a_caller_who_got_no_answer_is_not_denied_by_the_facts_of_their_own_write(gates):
    started, order = asyncio.Event(), {"refunded": False}

    @tool(facts=lambda arguments, ctx: order)
    async def refund() -> bool:
        """Refund."""
        order["refunded"] = True
        started.set()
        await asyncio.sleep(0.05)
        return True

    gate = gates([refund], [allow("refund"), deny("refund", "facts.refunded")])
    first = asyncio.create_task(gate.call("refund", {}, user="u"))
    await started.wait()
    first.cancel()
    await asyncio.wait([first])
    assert [(await gate.call("refund", {}, user="u")).state for _ in range(2)] == ["repeat", "denied"]


async def test_the_facts_of_a_replys_reads_are_fetched_side_by_side(sqlite_gates):
    barrier = asyncio.Barrier(3)

    async def facts(arguments, ctx):
        await barrier.wait()
        return {}

    @tool(effect="read", facts=facts)
    def look(n: int) -> int:
        """Look."""
        return n

    made = await sqlite_gates([look]).handle(reply(*[("look", {"n": n}) for n in range(3)]), user="u", conversation="c")
    assert states(made) == ["done"] * 3


async def too_much(args, user, *, facts):
    return args["cents"] > facts["left"]


@pytest.mark.parametrize(
    "when",
    [
        too_much,
        functools.wraps(too_much)(lambda *given, **named: too_much(*given, **named)),
        lambda args, user, facts, now: args["cents"] > facts.pop("left") and now.tzinfo is UTC,
        lambda args, user, **more: args["cents"] > more["facts"]["left"] and "now" in more,
        functools.partial(lambda most, args, user: args["cents"] > most, 100),
    ],
)
def test_a_function_may_take_facts_and_the_time_and_may_be_async(sqlite_gates, when):
    shop = Shop()
    gate = sqlite_gates([shop.refund], [deny("refund", when), allow("refund", "facts.left > 0")])
    assert [refund(gate, cents).rule for cents in (101, 100)] == ["rule 1", "rule 2"]


def test_a_function_that_raises_denies_and_is_logged(sqlite_gates, caplog):
    gate = sqlite_gates([Shop().refund], [allow("refund", lambda args, user, facts: facts["owner"])])
    assert (
        refund(gate, 1).reason == "rule 1 could not be decided: it raised KeyError"
        and "KeyError: 'owner'" in caplog.text
    )


@pytest.mark.parametrize("when", [lambda args: True, lambda args, facts: True, lambda args, user, clock: True])
def test_a_function_that_cannot_be_called_is_refused_at_load(when):
    with pytest.raises(ConfigError, match=r"must take \(args, user\)"):
        deny("refund", when)


def test_facts_that_cannot_be_called_or_do_not_exist_are_refused_at_load(sqlite_gates):
    with pytest.raises(ConfigError, match="must take two values"):
        Shop(facts=lambda arguments: {})
    for entry in (WITHIN, deny("refund", too_much), limit("refund", 5, by="facts.owner")):
        with pytest.raises(ConfigError, match="it names facts, and refund has none"):
            sqlite_gates([Shop(facts=None).refund], [entry])

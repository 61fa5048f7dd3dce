"""Following a run, in its own process and through another gate on its ledger. The model is scripted."""

import asyncio
import json

import pytest
from agent.paced import PacedModel, listed, moves_of, text_of, up_to
from pydantic import BaseModel
from release.old_app import AUDIT_KEY, new_gate
from release.test_old_ledgers import restore

from callgate import Agent, ConfigError, Conflict, Context, Deferred, NotFound, User, allow, ask, deny, tool
from callgate.agent import following
from callgate.agent.handover import hand_over
from callgate.gate.gate import runtime_of
from callgate.ledger.sql import Transaction
from callgate.testing import ScriptedModel, broken, call, cut_off

LEAD = User("lead", roles=["approver"])
POLICY = [allow("*"), ask("pay"), deny("erase")]
HALVES = "The first half, | and the second 🙂."


@tool(effect="read", trusted=True)
def stock(item: str) -> int:
    """Count an item."""
    return 3


@tool(trusted=True)
def pay(cents: int) -> bool:
    """Pay."""
    return True


@tool
def erase() -> bool:
    """Erase everything."""
    return True


@tool(trusted=True)
def ship() -> Deferred:
    """Hand a parcel over."""
    return Deferred()


def pair(gates, model, *more):
    """Return the agent that works, and one that shares only its ledger."""
    return [Agent(model, gates([stock, pay, erase, ship, *more], POLICY), name="shop") for _ in range(2)]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(following, "_DUE_SECONDS", 0)


async def test_a_reader_goes_on_elsewhere_from_any_event_of_a_stream(gates):
    calls = [call("stock", item="a"), call("erase"), call("stock"), call("stock", item="b")]
    model = ScriptedModel(["Let me look it up.", *calls], call("stock", item="c"), "We have three of each 🙂.")
    here, there = pair(gates, model)
    *live, run = await listed(here.stream("Stock?", user="u1"))
    assert text_of(live) == "Let me look it up.We have three of each 🙂." and len(moves_of(live)) == 15
    assert len({event.id for event in live}) == len(live)

    for had, after in enumerate([None, *(event.id for event in live)]):
        *rest, last = await listed(there.follow(run.id, after))
        whole = [*live[:had], *rest]
        assert "".join(each.text for each in whole if each.type == "text") == text_of(live)
        assert [each.id for each in whole if each.type != "text"] == [each.id for each in live if each.type != "text"]
        assert (moves_of(whole), last) == (moves_of(live), run)


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
async def test_a_reply_in_several_parts_goes_on_from_its_middle(sqlite_gates, api):
    model = ScriptedModel(["One part, ", "and another.", call("stock", item="a")], ["So it is ", "three."], api=api)
    here, there = pair(sqlite_gates, model)
    *live, run = await listed(here.stream("Stock?", user="u1"))
    for had, event in enumerate(live, 1):
        rest = await listed(there.follow(run.id, event.id))
        assert text_of([*live[:had], *rest]) == text_of(live)
        assert not any(each.type == "text" and each.replaces for each in (*live, *rest))


async def test_text_flows_live_where_the_run_works_and_comes_when_stored_elsewhere(gates):
    here, there = pair(gates, model := PacedModel(HALVES))
    run = await here.start("Hi", user="u1")
    seen = await up_to("text", events := here.follow(run.id))
    await events.aclose()
    assert (run.status, text_of(seen)) == ("running", HALVES[:8])

    elsewhere = asyncio.create_task(listed(there.follow(run.id, seen[-1].id)))
    assert (await anext(here.follow(run.id, seen[-1].id))).text == HALVES[8:16]
    model.go_on.set()
    rest, last = await elsewhere
    assert (rest.text, last.status, last.text) == (HALVES[8:], "done", HALVES)


@pytest.mark.parametrize(("anew", "replaces"), [(HALVES, False), ("Something else altogether.", True), ("No", True)])
async def test_a_reply_that_is_written_anew_replaces_the_text_only_if_it_differs(sqlite_gates, anew, replaces):
    here, there = pair(sqlite_gates, model := PacedModel(HALVES, anew))
    run = await here.start("Hi", user="u1")
    seen = await up_to("text", here.follow(run.id))
    await hand_over(here, run.id, here._at_work[run.id][1])

    live = asyncio.create_task(listed(there.follow(run.id, seen[-1].id)))
    model.go_on.set()
    await listed(there.resume_stream(run.id))
    for rest in (await live, await listed(here.follow(run.id, seen[-1].id))):
        assert (text_of([*seen, *rest]), rest[-1].text, rest[0].replaces) == (anew, anew, replaces)


@pytest.mark.parametrize("how", ["retry", "fallback"])
async def test_a_started_run_gets_over_a_broken_reply_as_any_run_does(sqlite_gates, how):
    first = PacedModel(broken(HALVES), "A whole answer.", retries=int(how == "retry"))
    here, _ = pair(sqlite_gates, [first] if how == "retry" else [first, ScriptedModel("A whole answer.")])
    run = await here.start("Hi", user="u1")
    seen = await up_to("text", events := here.follow(run.id))
    first.go_on.set()
    seen += await listed(events)
    assert (text_of(seen), seen[-1].text) == ("A whole answer.", "A whole answer.")


async def test_text_that_a_failed_run_never_stored_is_taken_back(sqlite_gates):
    here, there = pair(sqlite_gates, ScriptedModel(broken("Half of an answer"), cut_off("Most of an answer")))
    first, *rest, run = await listed(here.stream("Hi", user="u1"))
    assert (run.status, first.text, text_of([first, *rest])) == ("failed", "Half of ", "")
    assert text_of([first, *await listed(there.follow(run.id, first.id))]) == ""
    run = await here.resume(run.id)
    assert text_of(await listed(there.follow(run.id))) == run.text == "Most of an answer"


async def test_a_follower_ends_at_each_pause_and_later_gets_what_came_after(gates):
    here, there = pair(gates, ScriptedModel([call("pay", cents=5), call("ship")], "Paid and shipped."))
    run = await here.start("Order", user="u1")
    *first, waiting = await listed(there.follow(run.id))
    assert [each.type for each in first] == ["proposed", "proposed", "decided", "waiting"]

    changed = await here.gate.approve(waiting.waiting[0].id, LEAD, arguments={"cents": 4})
    follower = asyncio.create_task(listed(there.follow(run.id, waiting.id)))
    await asyncio.sleep(0.1)  # Its worker is late.
    resumed = await listed(here.resume_stream(run.id))
    *second, deferred = await follower
    assert [(kind, state) for kind, _, state in moves_of(second) if kind != "decided"] == [
        *[("finished", "replaced"), ("proposed", "proposed"), ("waiting", "waiting")],
        *[("finished", "done"), ("deferred", "deferred")],
    ]
    assert (deferred.status, deferred.calls[1].id) == ("deferred", changed.id)
    assert {each.id for each in second} < {each.id for each in resumed}

    await here.gate.complete(deferred.deferred[0].id, "delivered")
    await here.recover()
    *third, done = await listed(there.follow(run.id, deferred.id))
    assert ([each.type for each in third], done.status) == (["finished", "text"], "done")
    assert await listed(there.follow(run.id, done.id)) == [done]
    assert (await listed(there.follow(run.id, json.loads(json.dumps(deferred.id)))))[:-1] == third
    assert (await listed(there.follow(run.id, waiting.id)))[-3:-1] == third
    whole = await listed(there.follow(run.id))
    assert [each.id for each in whole[:-1]] == [each.id for each in (*first, *second, *third)]
    assert [each.call.result for each in whole if each.type in ("decided", "deferred")] == [None] * 6


async def test_a_follower_gives_up_on_a_run_that_nobody_takes_up(sqlite_gates, impatient, pass_time):
    here, there = pair(sqlite_gates, model := PacedModel(call("pay", cents=5), HALVES))
    run = await here.run("Pay", user="u1")
    await here.gate.approve(run.waiting[0].id, LEAD)
    assert (await listed(there.follow(run.id)))[-1].status == "waiting"

    run = await here.start("Hi", user="u1")
    pass_time(31)  # Its owner renews no lease in time.
    assert [each.status for each in await listed(there.follow(run.id))] == ["running"]
    model.go_on.set()
    await listed(here.follow(run.id))


async def test_reports_reach_a_follower_elsewhere_once(gates):
    go_on = asyncio.Event()

    @tool
    async def copy(ctx: Context) -> bool:
        """Copy the files."""
        for done in (1, 2):
            ctx.progress("Copying", done=done, total=2)
            await go_on.wait()
            go_on.clear()
        return True

    here, there = pair(gates, ScriptedModel([call("ship"), call("copy")]), copy)
    run = await here.start("Copy", user="u1")
    seen = await up_to("progress", there.follow(run.id))
    await here.gate.progress(seen[0].call.id, "On the van")
    seen += await up_to("progress", there.follow(run.id, seen[-1].id))
    events = there.follow(run.id, seen[-1].id)
    go_on.set()
    seen += await up_to("progress", events)
    go_on.set()
    seen += await listed(events)
    reports = [(each.call.progress.message, each.call.progress.done) for each in seen if each.type == "progress"]
    assert (reports, seen[-1].status) == ([("Copying", 1), ("On the van", None), ("Copying", 2)], "deferred")


async def test_the_ledgers_older_report_does_not_follow_a_live_one(sqlite_gates):
    @tool
    async def copy(ctx: Context) -> Deferred:
        """Copy the files."""
        for done in range(40):
            ctx.progress("Copying", done=done)
            await asyncio.sleep(0.001)
        return Deferred()

    here, there = pair(sqlite_gates, ScriptedModel(call("copy")), copy)
    *_, last_report, deferred, run = await listed(here.stream("Copy", user="u1"))
    assert last_report.call.progress.done == 39 and len(last_report.id) < 400
    assert [each.id for each in await listed(there.follow(run.id, last_report.id))] == [deferred.id, run.id]


async def test_followers_that_find_nothing_new_share_one_small_query(sqlite_gates, monkeypatch):
    here, there = pair(sqlite_gates, model := PacedModel(HALVES, repeat=True))
    followers = [there.follow((await here.start("Hi", user="u1")).id) for _ in range(3)]
    rests = asyncio.gather(*map(listed, followers))
    sent, send = [], Transaction.send
    monkeypatch.setattr(Transaction, "send", lambda tx, *statements: sent.extend(statements) or send(tx, *statements))
    for _ in range(2):  # The first round has each follower's first read.
        sent.clear()
        while not any(sql.endswith("callgate_runs WHERE id IN (?, ?, ?)") for sql, _ in sent):
            await asyncio.sleep(0.01)
    assert all("callgate_runs WHERE id IN" in sql for sql, _ in sent)
    model.go_on.set()
    assert [text_of(rest) for rest in await rests] == [HALVES] * 3


async def test_a_stream_reads_the_ledger_only_after_a_commit(gates, monkeypatch):
    here, _ = pair(gates, ScriptedModel("Hello, you."))
    ledger, reads = runtime_of(here.gate).ledger, []
    monkeypatch.setattr(ledger, "read", lambda work, read=ledger.read: reads.append(work) or read(work))
    assert (text_of(await listed(here.stream("Hi", user="u1"))), len(reads)) == ("Hello, you.", 1)


def test_the_runs_of_an_old_ledger_are_followed(ledger, monkeypatch):
    monkeypatch.setenv("CALLGATE_AUDIT_KEY", AUDIT_KEY)
    restore(ledger, 1)
    with new_gate(ledger, lambda *effect: None) as gate:
        agent = Agent(ScriptedModel(), gate)
        for name in ("done", "waiting"):
            *events, run = agent.follow_sync(name)
            last_states = {call_id: state for _, call_id, state in moves_of(events)}
            assert (run.status, last_states) == (name, {each.id: each.state for each in run.calls})
            assert text_of(events).endswith(run.text)


async def test_what_cannot_be_followed_says_why(sqlite_gates):
    here, _ = pair(sqlite_gates, ScriptedModel("Hello.", repeat=True))
    text, run = await listed(here.stream("Hi", user="u1"))
    other = await here.run("Hi", user="u1")
    for after in ("7", 7, "0.0.0.0.0.0.00000000", text.id + "\n", "\ud800", other.id, "1." * 10**5):
        with pytest.raises(ConfigError, match="is not the id of an event of run"):
            await anext(here.follow(run.id, after))
    with pytest.raises(ConfigError, match="is not the id of an event of run"):
        await anext(here.follow(other.id, text.id))
    with pytest.raises(NotFound):
        await anext(here.follow("run_none"))
    with pytest.raises(Conflict, match="not an agent's"):
        await anext(here.follow((await here.gate.call("ship", {}, user="u1")).run_id))


async def test_a_purged_run_has_its_calls_and_no_text(sqlite_gates):
    here, _ = pair(sqlite_gates, ScriptedModel(["I'll look.", call("stock", item="a")], "Three."))
    *live, run = await listed(here.stream("Stock?", user="u1"))
    await here.gate.purge(user="u1")
    events = await listed(here.follow(run.id))
    assert (moves_of(events), text_of(events), events[0].call.arguments) == (moves_of(live), "", None)


def test_the_blocking_forms_give_a_typed_answer(sqlite_gates):
    class Mood(BaseModel):
        angry: bool

    here, there = pair(sqlite_gates, ScriptedModel('{"angry": false}'))
    run = here.start_sync("Thanks!", user="u1", output=Mood)
    *_, last = there.follow_sync(run.id, output=Mood)
    assert last.output == Mood(angry=False)
    assert runtime_of(there.gate).listeners[0]._inboxes.get() == {}

"""Several approvers, confirmation, changes and pauses through each framework's pause and resume.

The packages are real and the model is scripted.
"""

import json
from importlib import import_module

import pytest

from callgate import Gate, User, allow, ask, confirm, deny, limit, tool
from callgate.testing import call

FAY, GIL = (User(name, ["finance"]) for name in ("fay", "gil"))
POLICY = [
    allow("*"),
    ask("pay", "args.cents >= 100", approvers="finance"),
    ask("pay", "args.cents >= 500", approvers="finance", count=2),
    confirm("pay", "args.cents >= 500"),
    deny("pay", "args.cents > 1000"),
    limit("pay", max=2, per="conversation", over="ask", approvers="finance"),
]
APPS = [("AgentsSdk", "sqlite"), ("PydanticAi", "postgres"), ("LangChain", "sqlite")]
OTHER_APPS = [("AgentsSdkStreamed", "postgres"), ("PydanticAi", "sqlite"), ("LangGraphSync", "postgres")]
under_each = pytest.mark.parametrize(("kind", "ledger"), APPS, indirect=["ledger"])


class Books:
    def __init__(self):
        self.effects, self.ibans = [], ["OLD"]

        def vendor(arguments, ctx):
            """Give each of the accounts once, and the last one from then on."""
            return {"iban": self.ibans.pop(0) if len(self.ibans) > 1 else self.ibans[0]}

        @tool(trusted=True, facts=vendor, summary="Pay {args.cents} to {facts.iban}")
        def pay(cents: int) -> int:
            """Pay the vendor."""
            self.effects.append(("pay", cents))
            return cents

        @tool(trusted=True)
        def note(text: str) -> str:
            """Keep a note."""
            self.effects.append(("note", text))
            return text

        self.tools = [pay, note]


@pytest.fixture
def books():
    return Books()


@pytest.fixture
def gate(books, ledger):
    with Gate(books.tools, POLICY, ledger) as made:
        yield made


@pytest.fixture
async def app(kind, provider, gate):
    made = getattr(import_module("adapters.frameworks"), kind)(provider, gate, conversation="c")
    yield made
    if made.client:
        await made.client.close()


def results(asked):
    return json.dumps(asked.results)


async def go_on(app, paused):
    return await app.resume(app.save(paused))


@pytest.mark.parametrize(("kind", "ledger"), APPS + OTHER_APPS, indirect=["ledger"])
async def test_a_changed_call_runs_once_in_its_place_after_all_of_its_answers(app, provider, gate, books):
    provider.add([call("note", text="before"), call("pay", cents=900), call("note", text="after")], results, results)
    paused = await app.say("Pay")
    (first,) = await app.gated.waiting(paused)
    await gate.approve(first.id, "u")
    changed = await gate.approve(first.id, FAY, arguments={"cents": 600})
    for person in (GIL, "u"):
        paused = await go_on(app, paused)
        assert [each.id for each in await app.gated.waiting(paused)] == [changed.id]
        await gate.approve(changed.id, person)

    books.ibans = ["NEW"]
    paused = await go_on(app, paused)
    (again,) = await app.gated.waiting(paused)
    assert (again.summary, again.approvals) == ("Pay 600 to NEW", [])
    for person in (FAY, "u", GIL):
        await gate.approve(again.id, person)

    await gate.pause("pay", FAY)
    paused = await go_on(app, paused)
    assert not app.answer(paused) and await app.gated.waiting(paused) == [] and books.effects == [("note", "before")]
    await gate.unpause("pay", FAY)
    saved = app.save(paused)
    for _ in ("once", "and in a replay"):
        before, paid, after = json.loads(app.answer(await app.resume(saved)))
        assert (before, after) == ("before", "after") and '{"cents":600}' in paid and paid.endswith("\n600")
    assert books.effects == [("note", "before"), ("pay", 600), ("note", "after")]


@under_each
async def test_a_change_that_is_denied_stops_the_writes_behind_it(app, provider, gate, books):
    provider.add([call("pay", cents=100), call("pay", cents=200), call("note", text="after")], results)
    paused = await app.say("Pay")
    await gate.approve((await app.gated.waiting(paused))[0].id, FAY, arguments={"cents": 5})
    paused = await go_on(app, paused)
    (second,) = await app.gated.waiting(paused)
    await gate.approve(second.id, FAY, arguments={"cents": 2000})
    paid, denied, skipped = json.loads(app.answer(await go_on(app, paused)))
    assert '{"cents":5}' in paid and "2000}" in denied and "denied" in denied and "skipped" in skipped
    assert books.effects == [("pay", 5)]


@under_each
async def test_a_pause_skips_a_new_call_and_keeps_the_order_of_those_that_wait(app, provider, gate, books):
    provider.add(call("note", text="now"), results, [call("pay", cents=100), call("note", text="after")], results)
    await gate.pause("note", FAY, "Not now.")
    assert "Not now." in app.answer(await app.say("Note"))
    await gate.unpause("note", FAY)

    paused = await app.say("Pay")
    await gate.pause("*", FAY)
    await gate.approve((await app.gated.waiting(paused))[0].id, FAY)
    paused = await go_on(app, paused)
    assert not app.answer(paused) and books.effects == []
    await gate.unpause("*", FAY)
    assert app.answer(await go_on(app, paused)) and books.effects == [("pay", 100), ("note", "after")]


@under_each
async def test_a_write_that_passes_a_limit_within_its_reply_pauses_the_run(app, provider, gate, books):
    provider.add([*(call("pay", cents=cents) for cents in (1, 2, 3)), call("note", text="after")], results)
    paused = await app.say("Pay")
    (third,) = await app.gated.waiting(paused)
    assert books.effects == [("pay", 1), ("pay", 2)]
    await gate.approve(third.id, FAY)
    assert json.loads(app.answer(await go_on(app, paused))) == ["1", "2", "3", "after"]


@under_each
async def test_a_fact_that_changes_just_as_the_tool_starts_asks_again(app, provider, gate, books):
    provider.add([call("pay", cents=100), call("note", text="after")], results)
    paused = await app.say("Pay")
    (first,) = await app.gated.waiting(paused)
    await gate.approve(first.id, FAY)
    is_asked_twice = "AgentsSdk" in type(app).__name__  # Once by `resume`, and once more as the tool starts.
    books.ibans = ["OLD"] * is_asked_twice + ["NEW"]
    result = await go_on(app, paused)
    assert ([each.summary for each in await gate.pending()], books.effects) == (["Pay 100 to NEW"], [])
    await gate.approve(first.id, FAY)
    if is_asked_twice:
        assert all("same call again" in told for told in json.loads(app.answer(result)))
        provider.add([call("pay", cents=100), call("note", text="after")], results)
    assert app.answer(await (app.say("Go on") if is_asked_twice else go_on(app, result)))
    assert books.effects == [("pay", 100), ("note", "after")]

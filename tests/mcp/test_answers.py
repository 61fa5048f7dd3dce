"""Confirmation, several approvers, changes and pauses behind the proxy, through the official client."""

import pytest
from mcp import Client, MCPError, types

from callgate import ConfigError, User, ask, confirm
from callgate.cli import main
from callgate.gate.gate import runtime_of
from callgate.mcp.proxy import Proxy
from tests.mcp.rig import eventually, spec

FAY, GIL = (User(name, ["finance", "approver"]) for name in ("fay", "gil"))


class Person:
    """At the client. Each answer is an action, or a function that does something first and then gives one."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def __call__(self, context, params):
        self.asked.append(params.message)
        answer = self.answers.pop(0)
        return types.ElicitResult(action=answer() if callable(answer) else answer)


@pytest.fixture
def client_of(ledger):
    """Makes clients: of the current revision on one database, and of the older ones on the other."""
    mode = "auto" if ledger.startswith("sqlite") else "legacy"

    def make(gate, person=None, approver="ann (MCP client)"):
        return Client(Proxy(gate, User("u"), "c", approver).server, mode=mode, elicitation_callback=person)

    return make


async def put(client, n):
    return "\n".join(block.text for block in (await client.call_tool("s__put", {"n": n})).content)


async def waiting_id(gate):
    return (await gate.pending())[-1].id


async def test_the_user_confirms_in_the_client_and_meets_no_ask_with_that(client_of, raws, connected, gates, caplog):
    raw, person = raws("put"), Person("accept", "decline", "accept", "accept")
    policy = [confirm("s__put", reason="Are you sure?"), ask("s__put", "args.n == 2", reason="FOR-APPROVERS")]
    policy.append(ask("s__put", "args.n == 3", self_approval=True))
    gate = gates([connected(s=raw.entry(tools={"put": {"summary": "Put {args.n} for {user.id}"}}))], policy)
    async with client_of(gate, person) as client:
        assert await put(client, 1) == '{"n": 1}' and "rejected" in await put(client, 1)
        assert person.asked[0] == 'Run s__put?\nPut 1 for u\nAre you sure?\n\n{\n  "n": 1\n}'
        for n in (2, 3):
            assert all(["a person's approval" in await put(client, n) for _ in range(2)])
            approved = await gate.approve(await waiting_id(gate), FAY)
            assert [each.by for each in approved.approvals] == ["u", "fay"] and await put(client, n) == f'{{"n": {n}}}'
    assert len(person.asked) == 4 and "FOR-APPROVERS" not in "".join(person.asked)

    for n, options in ((4, {}), (5, {"person": person, "approver": None})):
        async with client_of(gate, **options) as client:
            assert "the user must confirm" in await put(client, n)
            assert f"callgate approve {await waiting_id(gate)} --by u" in caplog.text
            assert main(["approve", await waiting_id(gate), "--by", "u", "--ledger", runtime_of(gate).ledger.url]) == 0
            await put(client, n)
    assert [arguments["n"] for _, arguments in raw.calls] == [1, 2, 3, 4, 5]


async def test_the_operator_at_the_client_is_one_person_of_two(client_of, raws, connected, gates):
    raw, person = raws("put"), Person("accept")
    gate = gates([connected(s=raw.entry())], [ask("s__put", count=2)])
    async with client_of(gate, person) as client:
        assert all(["waiting" in await put(client, 1) for _ in range(2)])
        assert "2 different people" in person.asked[0] and await gate.pending(User("ann", ["approver"])) == []
        await gate.approve(await waiting_id(gate), FAY)
        await put(client, 1)
    assert (len(person.asked), len(raw.calls)) == (1, 1)


async def test_a_yes_counts_only_for_what_was_shown(client_of, raws, connected, gates):
    raw, vendor = raws("put"), {"iban": "OLD"}
    settings = {"facts": lambda arguments, ctx: dict(vendor), "summary": "Pay to {facts.iban}"}
    gate = gates([connected(s=raw.entry(**settings))], [confirm("s__put")])

    def change_the_account():
        vendor["iban"] = "NEW"
        return "accept"

    def have_it_ask_again():
        gate.approve_sync(gate.pending_sync()[0].id, "u")
        vendor["iban"] = "NEWER"
        gate.call_sync("s__put", {"n": 1}, user="u", conversation="c")
        return "accept"

    person = Person(change_the_account, have_it_ask_again, "accept")
    async with client_of(gate, person) as client:
        assert all(["has changed" in await put(client, 1) for _ in range(2)]) and raw.calls == []
        assert await put(client, 1) == '{"n": 1}'
    assert [question.split("\n")[1] for question in person.asked] == ["Pay to OLD", "Pay to NEW", "Pay to NEWER"]


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_retry_runs_the_changed_call_and_says_so(restarts, client_of, raws, connected, gates):
    raw, person = raws("put"), Person("accept", "accept")
    gate = gates([connected(s=raw.entry())], [confirm("s__put"), ask("s__put", approvers="finance", count=2)])
    async with client_of(gate, person) as first, client_of(gate, person) as second:
        await put(first, 50)
        changed = await gate.approve(await waiting_id(gate), FAY, arguments={"n": 5})
        client = second if restarts else first
        assert '{"n":5}' in await put(client, 50) and "args.n was 50, and is now 5." in person.asked[1]
        await gate.approve(changed.id, GIL)
        await gate.pause("s__put", FAY, "Not now.")
        assert "later" in await put(client, 50) and "Not now." in await put(client, 7)
        await gate.unpause("s__put", FAY)
        told, result = (await put(client, 50)).split("\n")
    assert "A person changed this call" in told and (result, raw.calls) == ('{"n": 5}', [("put", {"n": 5})])


async def test_a_reworded_tool_is_held_and_its_approved_call_runs_once_it_is_pinned(
    client_of, raws, connected, gates, monkeypatch
):
    monkeypatch.setattr("callgate.mcp.servers._PIN_POLL_SECONDS", 0.05)
    raw = raws("put", "notify")
    gate = gates([connected(s=raw.entry(tools={"notify": {"effect": "read"}}))])
    async with client_of(gate) as client:
        await put(client, 1)
        await gate.approve(await waiting_id(gate), FAY)
        raw.lists(spec("put", "Reworded."), "notify")
        await client.call_tool("s__notify")
        await eventually(lambda: "s__put" not in gate.tools)
        with pytest.raises(MCPError):
            await put(client, 1)
        assert main(["pin", "--ledger", runtime_of(gate).ledger.url]) == 0
        await eventually(lambda: "s__put" in gate.tools)
        assert await put(client, 1) == '{"n": 1}'


@pytest.mark.parametrize(
    ("summary", "words"), [("{args.n!r}", "dotted"), ("{args.whom}", "'who'"), ("{facts.x}", "no `facts`"), (7, "text")]
)
def test_a_wrong_summary_is_refused_at_the_start(summary, words, raws, connected):
    with pytest.raises(ConfigError, match=words):
        connected(s=raws("put").entry(tools={"put": {"summary": summary}}))

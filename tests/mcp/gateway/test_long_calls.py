"""Calls that wait, are deferred or take long, whose client may leave at any moment."""

import asyncio
import re
import threading

import pytest

from callgate import ConfigError, Deferred, allow, tool
from callgate.gate.gate import runtime_of
from callgate.mcp import connect
from callgate.service import create_app
from tests.mcp.gateway.team import LEAD, Person, begin, handshake, message, say
from tests.mcp.rig import eventually


def id_in(text):
    return re.search(r"call_\w+", text)[0]


def column(team, sql, *values):
    return [row[0] for row in runtime_of(team.gate).ledger.read_blocking(lambda tx: tx.tuples(sql, *values))]


def ids_of(team, state):
    return column(team, "SELECT id FROM callgate_calls WHERE state = ?", state)


async def leave(task):
    task.cancel()
    await asyncio.wait([task])


async def test_a_quick_answer_ends_the_hold(teams, ledgers_mode):
    async with teams.serve(mcp_hold="1m").client(ledgers_mode) as ann:
        held = [await begin(ann, "pay", n=1) for _ in range(2)]
        waiting = await teams.waiting()
        assert held[0][1] == [(0, None, f"Waiting for approval: {waiting.id}")]
        await teams.gate.approve(waiting.id, LEAD)
        assert sorted([len((await task).split("\n")) for task, _ in held]) == [1, 2]

        task, _ = await begin(ann, "pay", n=1)
        await teams.gate.approve((await teams.waiting()).id, LEAD, arguments={"n": 2})
        assert "A person changed this call" in await task
        task, _ = await begin(ann, "pay", n=1)
        await teams.gate.reject((await teams.waiting()).id, LEAD, "Not again.")
        assert "Not again." in await task
    assert [write[1] for write in teams.writes] == [1, 2]


async def test_a_hold_ends_by_itself_and_when_the_person_puts_it_off(team):
    async with team.serve(1, mcp_hold="50ms").client("auto") as ann:
        assert "waiting" in await say(ann, "pay") and "under way" in await say(ann, "ship")
    async with team.serve(1, mcp_hold="1h").client("auto", person=Person("cancel")) as ann:
        assert "must confirm" in await say(ann, "post")


@pytest.mark.parametrize("hold", [-1, "soon", float("nan"), True, ""])
def test_a_wrong_hold_is_refused_at_the_start(hold, sqlite_gates):
    with pytest.raises(ConfigError, match="mcp_hold"):
        create_app(sqlite_gates([]), mcp_hold=hold)


async def test_a_client_that_leaves_loses_no_approval_and_repeats_no_write(team, mode):
    async with team.serve(mcp_hold="1m").client(mode) as ann:
        for name in ("pay", "slow"):
            await leave((await begin(ann, name))[0])
        for _ in team.urls:  # Each instance has seen the closed connection by then.
            await ann.list_tools()
        await eventually(lambda: mode == "auto" or len(column(team, "SELECT id FROM callgate_relay")) == 2)
        await team.gate.approve((await team.waiting()).id, LEAD)
        team.release.set()
        await eventually(lambda: not ids_of(team, "running"))
        assert [(await say(ann, name))[0] for name in ("pay", "slow")] == ["0", "0"]
        assert sorted(write[0] for write in team.writes) == ["pay", "slow"]
        await say(ann, "slow")
    assert len(team.writes) == 3


async def test_an_approval_right_after_a_cancel_is_kept_for_the_next_call(team):
    url = team.serve(1, mcp_hold="1m").urls[0]
    async with team.http() as ann:
        session = await handshake(ann, url)
        holding = asyncio.create_task(ann.post(url, json=message("tools/call", {"name": "pay"}), headers=session))
        call = await team.waiting()
        await ann.post(url, json=message("notifications/cancelled", {"requestId": 1}, None), headers=session)
        await team.gate.approve(call.id, LEAD)
        await holding
    assert ids_of(team, "approved") == [call.id] and not team.writes


async def test_equal_reads_run_side_by_side(team):
    both = threading.Barrier(2)

    @tool(effect="read", timeout=10)
    def look() -> int:
        """Look."""
        return both.wait(10)

    async with team.serve(1, more=[look]).client("auto") as ann:
        assert sorted(await asyncio.gather(say(ann, "look"), say(ann, "look"))) == ["0", "1"]


async def test_a_cancel_that_crosses_the_answer_leaves_the_outcome_for_the_retry(teams):
    url = teams.serve().urls[0]
    async with teams.http() as ann, teams.http("bob") as bob:
        session, bobs = await handshake(ann, url), await handshake(bob, url)

        async def note(id):
            await ann.post(url, json=message("tools/call", {"name": "note"}, id), headers=session)
            return len(teams.writes)

        async def cancel(http, headers, id):
            await http.post(url, json=message("notifications/cancelled", {"requestId": id}, None), headers=headers)

        assert await note(1) == 1
        await cancel(bob, bobs, 1)
        assert await note(2) == 2
        await cancel(ann, session, 2)
        assert await note(3) == 2
        await cancel(ann, session, 2)
        assert await note(4) == 3


async def test_a_deferred_call_holds_on_and_reports(team, mode):
    async with team.serve(mcp_hold="1m").client(mode) as ann:
        starting = asyncio.create_task(begin(ann, "ship"))
        (call_id,) = await eventually(lambda: ids_of(team, "deferred"))
        await team.gate.progress(call_id, "Packed", done=1, total=2)
        task, reports = await starting
        await team.gate.progress(call_id, "Sent")
        await eventually(lambda: len(reports) == 2)
        await team.gate.complete(call_id, "delivered")
        assert await task == "delivered"
    assert reports == [(1, 2, "Packed"), (1.001, None, "Sent")]


async def test_the_same_call_gives_a_deferred_outcome_however_late(teams, pass_time):
    async with teams.serve(policy=[allow("*", after_untrusted=True)]).client("auto") as ann:
        done, failed, overdue = [id_in(await say(ann, "ship", n=n)) for n in range(3)]
        read = id_in(await say(ann, "report"))
        assert [id_in(await say(ann, name)) for name in ("ship", "report")] == [done, read]
        await teams.gate.complete(done, "delivered")
        await teams.gate.complete(read, "the report")
        await teams.gate.fail(failed, "No stock.")
        pass_time(90 * 86400)
        assert "unknown" in await say(ann, "ship", n=2)
        await teams.gate.complete(overdue, "found")
        pass_time(90 * 86400)
        heard = [await say(ann, "ship"), *[await say(ann, "ship", n=n) for n in (1, 2)], await say(ann, "report")]
        assert [text.split("\n")[0][-9:] for text in heard] == ["delivered", "No stock.", "found", "he report"]
        assert all("ended 90 days ago" in text or "ended 180 days ago" in text for text in heard)
        assert len(teams.writes) == 4
        assert id_in(await say(ann, "ship")) != done


async def test_a_deferred_outcome_outlasts_a_deploy_that_changes_its_tool(team):
    @tool(name="send")
    def before(n: int) -> int:
        """Send it."""
        return Deferred()

    @tool(name="send")
    def after(n: int, fast: bool = False) -> int:
        """Send it."""
        raise AssertionError

    async with team.serve(1, more=[before], policy=[allow("*")]).client("auto") as ann:
        await team.gate.complete(id_in(await say(ann, "send", n=1)), 7)
    async with team.serve(1, more=[after], policy=[allow("*")]).client("auto") as ann:
        assert (await say(ann, "send", n=1)).startswith("7\n")


async def test_a_servers_progress_passes_through_another_gateway_and_always_grows(team, mode):
    upstream = {"url": team.serve(1).urls[0], "headers": {"Authorization": f"Bearer {team.key('up')}"}}
    servers = await asyncio.to_thread(connect, {"mcpServers": {"up": upstream}})
    async with team.serve(1, more=[servers], policy=[allow("*")]).client(mode) as ann:
        task, reports = await begin(ann, "up__slow")
        await eventually(lambda: len(reports) == 4)
        team.release.set()
        assert await task == "0"
    assert [report[2] for report in reports] == ["Starting", "At 0", "At 2", "At 1"]
    assert [round(report[0], 3) for report in reports] == [0, 0.001, 2, 2.001]

"""The agent's loop, in all three formats, over real sockets."""

import asyncio
import json
import re
import threading
import time

import pytest
from pydantic import BaseModel
from sdk_types import check_request

from callgate import Agent, Budget, ConfigError, Conflict, NotPermitted, Run, User, allow, ask, tool
from callgate.testing import FakeProvider, broken, call, cut_off, delay, http_error

LEAD = User("lead", roles=["lead", "approver"])


@pytest.fixture(params=["responses", "chat", "anthropic"])
def api(request):
    return request.param


@pytest.fixture
def provider(api):
    with FakeProvider(reasoning=True) as fake:
        yield fake
    assert fake.refused == []
    for body in fake.requests:
        check_request(api, body)


class Shop:
    def __init__(self):
        self.effects = []

    @tool(effect="read")
    def stock(self, item: str) -> int:
        """Count an item."""
        return len(item)

    @tool
    def reserve(self, order: int) -> int:
        """Reserve an order."""
        self.effects.append(("reserve", order))
        return 1000 + order

    @tool
    def pay(self, order: int) -> int:
        """Pay for an order."""
        self.effects.append(("pay", order))
        return 2000 + order


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def agents(api, provider, shop, sqlite_gates):
    def make(*extra, retries=0, **options):
        gate = sqlite_gates([shop.stock, shop.reserve, shop.pay, *extra], [allow("*"), ask("pay", approvers="lead")])
        return Agent(provider.model(api, retries=retries), gate, **{"instructions": "Help.", **options})

    return make


def states(run):
    return [c.state for c in run.calls]


def sent(provider):
    return json.dumps(provider.requests[-1], ensure_ascii=False)


def test_several_calls_in_one_reply_each_get_their_result(agents, provider):
    calls = [call("stock", item="우산"), call("stock", item=3), call("nope"), call("reserve", order=7)]
    provider.add(calls, lambda asked: json.dumps(asked.results))
    run = agents().run_sync("hi", user="u")
    assert (run.status, states(run), run.steps) == ("done", ["done", "invalid", "invalid", "done"], 2)
    results = json.loads(run.text)
    assert (results[0], results[3]) == ("2", "1007")
    assert "item: must be of type string (got 3)" in results[1] and "no tool named 'nope'" in results[2]
    assert run.usage.total_tokens > 0


def test_a_conversation_goes_on_and_only_grows(agents, provider, api):
    provider.add(call("stock", item="a"), "one", "two")
    agents().run_sync("first", user="u", conversation="c")
    agent = agents()
    assert agent.run_sync("second", user="u", conversation="c").text == "two"
    histories = [body["input" if api == "responses" else "messages"] for body in provider.requests]
    assert histories[2][: len(histories[1])] == histories[1]
    history = agent.gate.history_sync("c", user="u")
    assert [m["role"] for m in history] == ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert [m["text"] for m in history if m["role"] != "tool"] == ["first", "", "one", "second", "two"]
    for act in (lambda: agent.run_sync("mine", user="v", conversation="c"), lambda: agent.gate.history_sync("c", "v")):
        with pytest.raises(NotPermitted):
            act()


def test_finished_work_does_not_repeat_after_a_pause(agents, provider, shop):
    provider.add(call("reserve", order=1), call("pay", order=1), lambda asked: asked.results[0])
    run = agents().run_sync("buy", user="u")
    assert (run.status, run.waiting[0].tool) == ("waiting", "pay") and "approval" in run.reason
    assert agents().resume_sync(run.id).status == "waiting" and len(provider.requests) == 2
    agents().gate.approve_sync(run.waiting[0].id, by=LEAD)
    for _ in range(2):
        run = agents().resume_sync(run.id)
        assert (run.status, run.text, shop.effects) == ("done", "2001", [("reserve", 1), ("pay", 1)])


def test_a_new_message_leaves_a_waiting_call_alive(agents, provider, shop):
    agent = agents()
    provider.add([call("stock", item="a"), call("pay", order=1)], call("pay", order=1), "Not yet.", "Paid.")
    first = agent.run_sync("pay", user="u", conversation="c")
    second = agent.run_sync("any news?", user="u", conversation="c")
    assert (second.status, states(second)) == ("done", ["repeat"]) and "still waiting for approval" in sent(provider)
    agent.gate.approve_sync(first.waiting[0].id, by=LEAD)
    assert agent.resume_sync(first.id).text == "Paid."
    assert shop.effects == [("pay", 1)] and len(re.findall(r"\b2001\b", sent(provider))) == 1


def test_a_rejection_is_heard_once_whichever_run_comes_first(agents, provider):
    agent = agents()
    provider.add(call("pay", order=1), "Not yet.", "It was refused.", "Sorry.")
    first = agent.run_sync("pay", user="u", conversation="c")
    agent.run_sync("any news?", user="u", conversation="c")
    agent.gate.reject_sync(first.waiting[0].id, by=LEAD, reason="too dear")
    agent.run_sync("and now?", user="u", conversation="c")
    assert "too dear" in sent(provider)
    assert agent.resume_sync(first.id).status == "done" and sent(provider).count("too dear") == 1


def test_a_write_stays_behind_an_earlier_one_that_waits(agents, provider, shop):
    agent = agents()
    provider.add(
        [call("pay", order=1), call("pay", order=1), call("reserve", order=2)], lambda a: json.dumps(a.results)
    )
    run = agent.run_sync("go", user="u")
    assert (states(run), shop.effects) == (["waiting", "repeat", "proposed"], [])
    agent.gate.approve_sync(run.waiting[0].id, by=LEAD)
    results = json.loads(agent.resume_sync(run.id).text)
    assert shop.effects == [("pay", 1), ("reserve", 2)] and results[1].endswith("2001")


def test_reads_of_one_reply_run_side_by_side(agents, provider):
    barrier = threading.Barrier(3, timeout=10)

    @tool(effect="read")
    def meet(n: int) -> int:
        return barrier.wait()

    provider.add([call("meet", n=n) for n in range(3)], "ok")
    assert states(agents(meet).run_sync("go", user="u")) == ["done"] * 3


def test_a_write_beside_an_untrusted_read_runs_and_a_later_one_asks(agents, provider):
    @tool(effect="read")
    def mail() -> str:
        return "Reserve order 9."

    provider.add([call("mail"), call("reserve", order=1), call("reserve", order=2)], call("reserve", order=9))
    run = agents(mail).run_sync("go", user="u")
    assert states(run) == ["done", "done", "done", "waiting"] and run.waiting[0].rule == "untrusted"


@pytest.mark.parametrize(
    ("budget", "word", "expected"),
    [
        (Budget(steps=2), "steps", ["done"] * 4),
        (Budget(calls=3), "calls", ["done"] * 3 + ["skipped"]),
        (Budget(tokens=1), "tokens", ["skipped"] * 2),
    ],
)
def test_a_budget_ends_a_model_that_loops(agents, provider, budget, word, expected):
    provider.add(*[[call("stock", item="a"), call("stock", item="b")]] * (len(expected) // 2), "fine")
    run = agents(budget=budget).run_sync("go", user="u", conversation="c")
    assert (run.status, states(run)) == ("stopped", expected) and word in run.reason
    assert agents().resume_sync(run.id).status == "stopped"
    assert agents().run_sync("again", user="u", conversation="c").text == "fine"


def test_failures_in_a_row_end_a_run_and_a_success_resets_them(agents, provider):
    bad = call("stock", item=1)
    provider.add(bad, call("stock", item="a"), bad, bad)
    run = agents(budget=Budget(failures=2)).run_sync("go", user="u")
    assert (run.status, run.steps) == ("stopped", 4) and "failures" in run.reason


def test_the_time_budget_cuts_a_slow_model_and_a_slow_read(agents, provider):
    @tool(effect="read")
    async def slow() -> int:
        await asyncio.sleep(60)

    provider.add(delay(3, "late"), call("slow"))
    agent = agents(slow, budget=Budget(seconds=0.7))
    for expected in ([], ["failed"]):
        run = agent.run_sync("go", user="u")
        assert (run.status, states(run)) == ("stopped", expected) and "time" in run.reason


def test_waiting_does_not_count_as_time(agents, provider):
    agent = agents()
    provider.add(call("pay", order=1), "ok")
    run = agent.run_sync("go", user="u")
    began = time.monotonic()
    time.sleep(0.3)
    agent.gate.approve_sync(run.waiting[0].id, by=LEAD)
    assert agent.resume_sync(run.id).seconds - run.seconds < time.monotonic() - began - 0.29


def test_a_providers_failure_is_resumed_without_repeating_the_write(agents, provider, shop):
    provider.add(call("reserve", order=1), http_error(500), "ok")
    run = agents().run_sync("go", user="u", run_id="r1")
    assert run.status == "failed" and "500" in run.reason
    assert agents().run_sync("go", user="u", run_id="r1").status == "done"
    assert shop.effects == [("reserve", 1)] and len(re.findall(r"\b1001\b", sent(provider))) == 1


def test_the_same_run_id_starts_nothing_new(agents, provider):
    provider.add("hello")
    agent = agents()
    assert agent.run_sync("hi", user="u", run_id="r1") == agent.run_sync("hi", user="u", run_id="r1")
    for message, user in (("other", "u"), ("hi", "v"), ("hi", User("u", tenant="t"))):
        with pytest.raises((Conflict, NotPermitted)):
            agent.run_sync(message, user=user, run_id="r1")
    assert len(provider.requests) == 1


async def test_one_run_of_a_conversation_works_at_a_time(agents, provider):
    started, go = asyncio.Event(), asyncio.Event()

    @tool(effect="read")
    async def hold() -> None:
        started.set()
        await go.wait()

    provider.add(call("hold"), "ok")
    task = asyncio.create_task(agents(hold).run("one", user="u", conversation="c", run_id="r1"))
    await started.wait()
    assert (await agents(hold).resume("r1")).status == "running"
    with pytest.raises(Conflict, match="busy"):
        await agents(hold).run("two", user="u", conversation="c")
    go.set()
    assert (await task).status == "done"


def test_no_call_of_a_cut_off_reply_runs(agents, provider, shop):
    provider.add(cut_off([call("reserve", order=1)]), "ok")
    run = agents().run_sync("go", user="u")
    assert (run.status, states(run), shop.effects) == ("done", ["skipped"], [])


def test_a_cut_off_answer_is_no_finished_run(agents, provider):
    provider.add(cut_off("The answer i"), "The answer is 4.")
    run = agents().run_sync("go", user="u")
    assert run.status == "failed" and "cut off" in run.reason
    assert agents().resume_sync(run.id).text == "The answer is 4."


def test_missing_and_repeated_call_ids_are_replaced(agents, provider):
    def stock(item, id):
        return call("stock", item=item).with_id(id)

    provider.add([stock("a", ""), stock("bb", "x"), stock("ccc", "x")], stock("dddd", "x"), "ok")
    assert [c.result for c in agents().run_sync("go", user="u").calls] == [1, 2, 3, 4]


def test_a_dotted_name_is_mapped_both_ways(agents, provider):
    @tool(effect="read", name="files.read")
    def read() -> int:
        return 1

    provider.add(lambda asked: call(asked.tools[-1]), "ok")
    (made,) = agents(read).run_sync("go", user="u").calls
    assert (made.tool, made.state) == ("files.read", "done")


def test_cancel_skips_a_waiting_call_for_good(agents, provider, shop):
    agent = agents()
    provider.add(call("pay", order=1), "ok")
    run = agent.run_sync("go", user="u", conversation="c")
    stopped = agent.cancel_sync(run.id)
    assert (stopped.status, states(stopped)) == ("stopped", ["skipped"])
    with pytest.raises(Conflict):
        agent.gate.approve_sync(run.waiting[0].id, by=LEAD)
    assert agent.run_sync("hi", user="u", conversation="c").status == "done" and shop.effects == []


@pytest.mark.parametrize("how", ["caller", "agent", "elsewhere"])
async def test_a_cancelled_run_accounts_for_each_call(agents, provider, how):
    started, go = asyncio.Event(), asyncio.Event()

    @tool(effect="read")
    async def quits() -> int:
        raise asyncio.CancelledError

    @tool
    async def ship() -> int:
        started.set()
        await go.wait()
        return 1

    agent = agents(quits, ship)
    provider.add([call("stock", item="a"), call("quits"), call("ship"), call("reserve", order=1)], "ok")
    task = asyncio.create_task(agent.run("go", user="u", conversation="c", run_id="r1"))
    await started.wait()
    while states(await agent.gate.get_run("r1"))[:2] != ["done", "failed"]:
        await asyncio.sleep(0.01)
    if how == "caller":
        task.cancel()
        asyncio.get_running_loop().call_later(0.05, go.set)
        with pytest.raises(asyncio.CancelledError):
            await task
    else:
        await (agent if how == "agent" else agents(quits, ship)).cancel("r1")
        go.set()
        assert (await task).status == "stopped"
    assert states(await agent.gate.get_run("r1")) == ["done", "failed", "done", "skipped"]
    assert (await agent.run("still there?", user="u", conversation="c")).status == "done"


def test_the_model_hears_a_late_outcome_as_a_note(agents, provider):
    go = threading.Event()

    @tool(timeout=0.05)
    def book() -> int:
        go.wait(10)
        return 4711

    agent = agents(book)
    provider.add(call("book"), call("book"), "unsure", "booked")
    run = agent.run_sync("go", user="u", conversation="c")
    assert states(run) == ["unknown", "repeat"] and "unknown" in run.calls[0].output
    go.set()
    while agent.gate.pending_sync():
        time.sleep(0.01)
    agent.run_sync("well?", user="u", conversation="c")
    assert sent(provider).count("4711") == 1


def test_a_stream_gives_typed_events_and_last_the_run(agents, provider):
    provider.add(["Let me see.", call("stock", item="a"), call("pay", order=1)], "All paid, thank you.")
    agent = agents()
    *events, run = agent.stream_sync("go", user="u")
    assert isinstance(run, Run) and run.status == "waiting"
    by_tool = {name: [e.type for e in events if e.type != "text" and e.call.tool == name] for name in ("stock", "pay")}
    assert by_tool == {"stock": ["proposed", "decided", "finished"], "pay": ["proposed", "decided", "waiting"]}
    assert "".join(e.text for e in events if e.type == "text") == "Let me see."
    agent.gate.approve_sync(run.waiting[0].id, by=LEAD)
    *events, run = agent.resume_stream_sync(run.id)
    assert "".join(e.text for e in events if e.type == "text") == run.text == "All paid, thank you."


def test_a_stream_that_breaks_runs_nothing(agents, provider, shop):
    provider.add(broken([call("reserve", order=1)]), "ok")
    *_, run = agents().stream_sync("go", user="u")
    assert (run.status, shop.effects) == ("failed", [])
    assert agents().resume_sync(run.id).status == "done"


async def test_a_consumer_may_walk_away(agents, provider):
    @tool(effect="read")
    async def slow() -> int:
        await asyncio.sleep(60)

    agent = agents(slow)
    provider.add(call("slow"), "ok")
    async for event in agent.stream("go", user="u", conversation="c"):
        if event.type == "decided":
            break
    assert (await agent.run("next", user="u", conversation="c")).status == "done"


def test_a_forced_choice_holds_for_one_step_and_is_enforced_here(agents, provider, shop):
    provider.add([call("stock", item="a"), call("reserve", order=1)], "ok", call("reserve", order=1), "ok")
    assert states(agents().run_sync("go", user="u", tool_choice="stock")) == ["done", "skipped"]
    assert "stock" in json.dumps(provider.requests[0]["tool_choice"]) and "tool_choice" not in provider.requests[1]
    assert states(agents(tool_choice="none").run_sync("go", user="u")) == ["skipped"] and shop.effects == []
    with pytest.raises(ConfigError, match="Did you mean 'stock'"):
        agents(tool_choice="stok")


class Verdict(BaseModel):
    ok: bool
    count: int


def test_a_typed_answer_is_asked_for_again(agents, provider):
    provider.add("Sure!", '{"ok": true}', '```json\n{"ok": true, "count": 2}\n```')
    run = agents(output=Verdict).run_sync("go", user="u")
    assert run.output == Verdict(ok=True, count=2) and "count: Field required" in sent(provider)
    provider.add("no", "no")
    run = agents(budget=Budget(failures=2)).run_sync("go", user="u", output=Verdict)
    assert (run.status, run.output) == ("stopped", None)


def test_a_typed_answer_is_held_to_its_schema_after_a_resume_without_the_type(agents, provider):
    provider.add(call("pay", order=1), '{"ok": 1}', '{"ok": true, "count": 1}')
    run = agents().run_sync("go", user="u", output=Verdict)
    agents().gate.approve_sync(run.waiting[0].id, by=LEAD)
    assert agents().resume_sync(run.id).steps == 3
    assert agents().resume_sync(run.id, output=Verdict).output.count == 1


def test_content_parts_go_as_they_are(agents, provider, api):
    image = "data:image/png;base64,AAAA"
    part = {
        "responses": {"type": "input_image", "image_url": image, "detail": "auto"},
        "chat": {"type": "image_url", "image_url": {"url": image}},
        "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    }[api]
    provider.add("a cat")
    agents().run_sync([part], user="u")
    assert json.dumps(part) in sent(provider)


def test_a_deploy_may_change_instructions_and_tools(agents, provider):
    @tool(effect="read")
    def extra() -> int:
        return 1

    provider.add(call("reserve", order=5), "one", call("pay", order=5), "two", "three")
    agents().run_sync("first", user="u", conversation="c")
    run = agents(instructions=lambda user: f"Help {user.id}.").run_sync("second", user="u", conversation="c")
    agents().gate.approve_sync(run.waiting[0].id, by=LEAD)
    assert agents(extra).resume_sync(run.id).text == "two"
    assert agents(extra).run_sync("third", user="u", conversation="c").text == "three"
    assert all(word in sent(provider) for word in ("first", "1005", "2005", "third"))


def test_a_provider_can_halt_a_conversation(agents, provider):
    provider.add(call("pay", order=1), http_error(403, code="misalignment_policy_violation"))
    agent = agents()
    first = agent.run_sync("go", user="u", conversation="c")
    assert agent.run_sync("more", user="u", conversation="c").status == "stopped"
    with pytest.raises(Conflict, match="stopped this conversation"):
        agent.run_sync("more", user="u", conversation="c")
    agent.gate.approve_sync(first.waiting[0].id, by=LEAD)
    run = agent.resume_sync(first.id)
    assert (run.status, states(run), len(provider.requests)) == ("stopped", ["denied"], 2)

"""Long and old conversations, against a scripted provider with a small context."""

import json

import pytest
from people import APPROVER
from sdk_types import check_request

from callgate import Agent, Budget, Model, allow, ask, limit, tool
from callgate.gate.gate import runtime_of
from callgate.ledger.purge import purge
from callgate.testing import FakeProvider, call, cut_off, http_error

CONTEXT = 9_000
TOO_LONG = http_error(400, code="context_length_exceeded")
POLICY = [allow("ticket"), allow("mail"), ask("pay"), limit("ticket", max=1, per="conversation")]


@tool(effect="read", trusted=True)
def page(number: int, size: int = 1200) -> str:
    return f"page-{number} " + "x" * size


@tool(effect="read")
def inbox() -> str:
    return "Words from outside."


@tool
def ticket(subject: str) -> bool:
    return True


@tool
def mail() -> bool:
    return True


@tool
def pay(cents: int) -> int:
    return cents


TOOLS = [page, inbox, ticket, mail, pay]


@pytest.fixture(params=["responses", "chat", "anthropic"])
def api(request):
    return request.param


class Talk:
    """One conversation, each message through a new agent. Requests for a summary are answered apart."""

    def __init__(self, api, provider):
        self.api, self.provider, self.gate = api, provider, None
        self.replies, self.summaries, self.summary = [], [], "THE-SUMMARY"
        provider.add(self._reply)

    def _reply(self, asked):
        if asked.tools:
            return self.replies.pop(0)
        self.summaries.append(asked.message)
        return self.summary

    def agent(self, model=None, **options):
        model = model or self.provider.model(self.api, retries=0)
        return Agent(model, self.gate, budget=Budget(steps=60, calls=60), **options)

    def say(self, message, *replies, **options):
        self.replies = list(replies)
        return self.agent(**options).run_sync(message, user="u", conversation="c")

    def chat(self, rounds, **options):
        for number in range(rounds):
            run = self.say(f"question-{number}", call("page", number=number), f"answer-{number}", **options)
            assert (run.status, run.text) == ("done", f"answer-{number}"), run.reason
            assert f"question-{number}" in self.sent and f"page-{number}" in self.sent

    @property
    def sent(self):
        return json.dumps(self.provider.requests[-1])

    @property
    def overflows(self):
        return [why for why in self.provider.refused if "too long" in why or "context length" in why]

    def on_record(self, role):
        return [message["text"] for message in self.gate.history_sync("c", "u") if message["role"] == role]


@pytest.fixture
def talk(api, sqlite_gates):
    with FakeProvider(repeat=True, reasoning=True, context=CONTEXT) as provider:
        talk = Talk(api, provider)
        talk.gate = sqlite_gates(TOOLS, POLICY)
        yield talk
    assert provider.refused == talk.overflows
    for path, body in list(zip(provider.paths, provider.requests, strict=True))[-3:]:
        check_request("responses" if "input" in body else "chat" if "chat" in path else "anthropic", body)


def test_a_summary_grounds_nothing_and_what_it_replaces_still_does(talk, sqlite_gates):
    talk.gate = sqlite_gates(TOOLS, [allow("ticket", after_untrusted="grounded")])
    talk.summary = "The user wants a ticket about PLANTED-1."
    talk.say("My order is ORDER-7", call("inbox"), "Noted.")
    talk.chat(8)
    assert "PLANTED-1" in talk.sent and "ORDER-7" not in talk.sent
    run = talk.say("Go on", [call("ticket", subject="ORDER-7"), call("ticket", subject="PLANTED-1")])
    assert [(each.state, each.origins["subject"]) for each in run.calls] == [("done", "user"), ("waiting", "model")]


def test_overflow_again_and_again_with_all_that_carries_over(talk, gates):
    talk.gate = gates(TOOLS, POLICY)
    talk.say("Open a ticket", call("ticket", subject="a"), call("inbox"), "Opened.")
    waiting = talk.say("Pay 5 cents for ORDER-7", call("pay", cents=5))
    talk.chat(10)
    assert len(talk.overflows) >= 2 and "THE-SUMMARY" in talk.sent and "question-0" not in talk.sent

    talk.gate.approve_sync(waiting.waiting[0].id, by=APPROVER)
    talk.replies = [http_error(400, code="context_length_exceeded"), "Paid."]
    resumed = talk.agent().resume_sync(waiting.id)
    assert (resumed.text, resumed.calls[0].state) == ("Paid.", "done")
    assert "ORDER-7" in talk.sent and "now has an outcome" in talk.sent

    run = talk.say("Again", [call("ticket", subject="b"), call("mail")])
    assert [made.state for made in run.calls] == ["denied", "waiting"] and run.calls[1].rule == "untrusted"
    assert talk.on_record("user")[2:-1] == [f"question-{number}" for number in range(10)]
    assert sum("x" * 1200 in text for text in talk.on_record("tool")) == 10


def test_one_long_run_keeps_its_request_and_summarises_each_result_once(talk):
    run = talk.say("THE-TASK " + "t" * 3000, *(call("page", number=number) for number in range(14)), "Read.")
    assert (run.status, len(run.calls)) == ("done", 14) and len(talk.overflows) >= 3
    assert "t" * 3000 in talk.sent and "page-13" in talk.sent
    assert "".join(talk.summaries).count('page({"number":0') == 1
    counted = sum(len(summary) for summary in talk.summaries) // 4
    assert run.usage.input_tokens > counted + 15 * 750


def test_a_known_context_is_compacted_ahead_of_time(talk):
    talk.chat(10, model=talk.provider.model(talk.api, context=CONTEXT // 4))
    assert talk.overflows == [] and "THE-SUMMARY" in talk.sent


@pytest.mark.parametrize(
    "failure", [http_error(500), http_error(400, code="context_length_exceeded"), call("page"), " ", cut_off("The us")]
)
def test_without_a_whole_summary_the_run_fails_and_can_be_resumed(talk, failure):
    talk.chat(3)
    talk.summary = failure
    failed = talk.say("More", TOO_LONG, "Never asked for.")
    assert failed.status == "failed" and "could not be summarised" in failed.reason

    talk.summary, talk.summaries, talk.replies = "THE-SUMMARY", [], [TOO_LONG, "Here."]
    assert talk.agent().resume_sync(failed.id).text == "Here." and "THE-SUMMARY" in talk.sent
    assert all(f"question-{number}" in talk.sent + "".join(talk.summaries) for number in range(3))


def test_one_huge_result_hides_no_other_call(talk):
    run = talk.say("Go", [call("page", number=1, size=30_000), call("ticket", subject="KEPT")], "Done.")
    assert run.status == "done" and "KEPT" in talk.sent and "truncated" in talk.sent


@pytest.mark.parametrize("rounds", [0, 2])
def test_a_message_too_large_fails_alone(talk, rounds):
    talk.chat(rounds)
    assert talk.say("h" * 300_000).status == "failed"
    assert talk.say("Never mind", "Fine.").text == "Fine."
    assert not rounds or "answer-1" in talk.sent + "".join(talk.summaries[-4:])
    assert "h" * 300_000 in talk.on_record("user")


def test_an_outage_during_a_retelling_loses_nothing(talk):
    talk.chat(3)
    failed = talk.say("More", http_error(400, code="context_length_exceeded"), http_error(503))
    talk.replies = ["Here."]
    assert failed.status == "failed" and talk.agent().resume_sync(failed.id).text == "Here."
    assert talk.sent.count("x" * 1200) == 3


@pytest.mark.parametrize("to", ["openai:other", "chat:other", "anthropic:other"])
def test_another_model_or_api_takes_over_a_waiting_run(talk, to):
    talk.chat(1)
    run = talk.say("Pay", call("pay", cents=77))
    talk.gate.approve_sync(run.waiting[0].id, by=APPROVER)
    talk.replies = [call("page", number=5), "Paid."]
    model = Model(to, base_url=f"{talk.provider.url}/v1", api_key="key")
    assert talk.agent(model, instructions="New.").resume_sync(run.id).text == "Paid."
    first = json.dumps(talk.provider.requests[-2])
    assert all(word in first for word in ("question-0", "page-0", "answer-0", "77"))
    assert "Scripted reasoning" not in first and "encrypted_content" not in first and talk.summaries == []
    talk.chat(1)  # And back again.


def test_a_stale_history_is_retold_once(talk):
    stale = http_error(400, code="invalid_encrypted_content")
    talk.chat(1)
    assert talk.say("More", stale, "Here.").text == "Here."
    assert "page-0" in talk.sent and "Scripted reasoning" not in talk.sent and "encrypted_content" not in talk.sent
    assert talk.say("More", stale, stale, "Never asked for.").status == "failed"


def test_a_purge_in_mid_conversation(talk, gates):
    talk.gate = gates(TOOLS, POLICY)
    talk.say("Open a ticket", call("ticket", subject="PRIVATE"), call("inbox"), "Opened.")
    waiting = talk.say("Pay for ORDER-7", call("pay", cents=5))
    talk.chat(6)
    assert "THE-SUMMARY" in talk.sent
    assert purge(runtime_of(talk.gate).ledger, user="u").kept == 1

    talk.gate.approve_sync(waiting.waiting[0].id, by=APPROVER)
    talk.replies = ["Paid."]
    assert talk.agent().resume_sync(waiting.id).text == "Paid."
    assert "ORDER-7" in talk.sent
    assert not any(word in talk.sent for word in ("PRIVATE", "THE-SUMMARY", "question-", "page-"))
    run = talk.say("Again", [call("ticket", subject="b"), call("mail")])
    assert [made.state for made in run.calls] == ["denied", "waiting"]


def restarted_after(api, body, gates, streamed):
    """The history that a new gate and agent send, after `body` and a failed request."""

    @tool(effect="read")
    def stock() -> int:
        return 3

    with FakeProvider(body, http_error(500), "Three.", reasoning=True) as provider:
        agent = Agent(provider.model(api, retries=0), gates([stock]))
        run = [*agent.stream_sync("Stock?", user="u")][-1] if streamed else agent.run_sync("Stock?", user="u")
        agent.gate.close()
        assert Agent(provider.model(api), gates([stock])).resume_sync(run.id).text == "Three."
    assert provider.refused == []
    return provider.requests[-1]["input" if api == "responses" else "messages"][1:]


@pytest.mark.parametrize("streamed", [False, True])
def test_field_case_reasoning_item_parted_from_what_follows_it(gates, streamed):
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "AAA"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": "BBB"},
        {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "stock", "arguments": "{}"},
    ]
    body = {"id": "resp_1", "object": "response", "status": "completed", "output": output}
    result = {"type": "function_call_output", "call_id": "c1", "output": "3"}
    assert restarted_after("responses", body, gates, streamed) == [*output, result]


@pytest.mark.parametrize("streamed", [False, True])
def test_field_case_thinking_blocks_dropped(gates, streamed):
    content = [
        {"type": "thinking", "thinking": "", "signature": "sig1"},
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "tool_use", "id": "toolu_1", "name": "stock", "input": {}},
    ]
    body = {"id": "msg_1", "type": "message", "role": "assistant", "content": content, "stop_reason": "tool_use"}
    assert restarted_after("anthropic", body, gates, streamed) == [
        {"role": "assistant", "content": content},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "3"}]},
    ]

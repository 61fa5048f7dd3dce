"""No error leaves a conversation dead for good. The scripted models refuse a request that holds a given text."""

import json
from functools import partial

import pytest

from callgate import Agent, allow, tool
from callgate.models import ModelError
from callgate.testing import ScriptedModel, call, http_error

REFUSED = http_error(400, "Something that nobody has seen before.")


@tool
def pay(note: str = "") -> str:
    return "POISON" if note else "paid"


class Talk:
    def __init__(self, gate, api="chat"):
        self.refuses, self.error, self.replies = "POISON", REFUSED, []
        self.model = ScriptedModel(self._reply, repeat=True, api=api)
        self.agent = Agent(self.model, gate)

    def _reply(self, asked):
        return self.error if self.refuses in json.dumps(asked.body) else self.replies.pop(0)

    def say(self, text, *replies):
        self.replies[:], before = replies, len(self.model.requests)
        run = self.agent.run_sync(text, user="u1", conversation="c")
        assert not self.model.refused
        return run.status, len(self.model.requests) - before

    @property
    def sent(self):
        return json.dumps(self.model.requests[-1])


@pytest.fixture
def gate(sqlite_gates):
    return sqlite_gates([pay], [allow("pay", after_untrusted=True)])


@pytest.mark.parametrize(
    ("api", "refuses"), [("chat", "tool_call_id"), ("responses", "call_id"), ("anthropic", "tool_use_id")]
)
def test_a_history_that_is_refused_for_an_unknown_reason_goes_on_as_plain_text(gate, api, refuses):
    talk = Talk(gate, api)
    talk.say("Pay order 7.", call("pay"), "Paid.")
    talk.refuses = refuses
    assert talk.say("Thanks.", "Welcome.") == ("done", 2)
    assert all(text in talk.sent for text in ("Pay order 7.", "paid", "Paid."))
    assert talk.say("Bye.", "Bye.") == ("done", 1)


def test_a_refusal_that_no_history_would_mend_is_tried_once_more_and_changes_nothing(gate):
    talk = Talk(gate)
    talk.say("Pay.", call("pay"), "Paid.")
    talk.refuses = "model"
    assert talk.say("Thanks.") == ("failed", 2)
    talk.refuses = "POISON"
    assert talk.say("Hello?", "Hello.") == ("done", 1)
    assert "tool_call_id" in talk.sent


@pytest.mark.parametrize("error", [http_error(401), http_error(429, code="insufficient_quota"), http_error(503)])
def test_an_error_about_the_account_or_an_outage_is_not_tried_again(gate, error):
    talk = Talk(gate)
    talk.say("Pay.", call("pay"), "Paid.")
    talk.refuses, talk.error = "model", error
    assert [talk.say("Thanks."), talk.say("Hello?")] == [("failed", 1)] * 2


def test_a_message_that_a_filter_refuses_is_left_out_from_then_on(gates):
    talk = Talk(gates([]))
    talk.say("My order is 7.", "Noted.")
    assert talk.say("POISON") == ("failed", 1)
    assert talk.say("Sorry.", "No harm done.") == ("done", 2)
    assert "My order is 7." in talk.sent
    other = Talk(talk.agent.gate, "anthropic")
    assert other.say("Hello?", "Hello.") == ("done", 1)
    assert "The provider refused it" in other.sent


def test_a_result_that_a_filter_refuses_is_left_out_but_the_model_hears_of_the_write(gate):
    talk = Talk(gate)
    assert talk.say("Pay.", call("pay", note="x"))[0] == "failed"
    assert talk.say("Did it work?", "Yes.")[0] == "done"
    assert "ended as done" in talk.sent


def test_a_history_that_was_once_taken_is_left_out_when_two_messages_in_a_row_are_refused(gate):
    talk = Talk(gate)
    talk.say("An old SECRET.", "Noted.")
    talk.refuses = "SECRET"
    assert talk.say("Hello.")[0] == "failed"
    assert talk.say("Hello?", "Hello.")[0] == "done"
    assert "refuses the earlier messages" in talk.sent
    assert talk.say("Thanks.", "Welcome.") == ("done", 1)
    assert gate.history_sync("c", "u1")[0]["text"] == "An old SECRET."


@pytest.mark.parametrize(
    "error", [http_error(500, "A template failed."), http_error(403, "Flagged."), ModelError("A stream's own error.")]
)
def test_an_error_that_may_have_another_cause_counts_as_a_refusal_once_a_second_message_meets_it(gate, error):
    talk = Talk(gate)
    talk.say("Pay.", call("pay"), "Paid.")
    talk.refuses, talk.error = "tool_call_id", error
    assert talk.say("Thanks.") == ("failed", 1)
    assert talk.say("Hello?", "Hello.") == ("done", 2)
    assert "Thanks." in talk.sent


def test_a_model_that_will_not_summarise_does_not_end_a_long_conversation(gate):
    def reply(asked):
        if "Summarise this" in json.dumps(asked.body):
            return ""
        return http_error(400, code="context_length_exceeded") if len(json.dumps(asked.body)) > 4000 else "Fine."

    agent = Agent(ScriptedModel(reply, repeat=True), gate)
    states = "".join(agent.run_sync("x" * 500, user="u1", conversation="c").status[0] for _ in range(12))
    assert "f" in states
    assert "ff" not in states


def test_a_call_that_the_provider_refuses_its_model_is_asked_for_again_and_still_forced(gate):
    bad = http_error(400, "The call did not match its schema.", code="tool_use_failed")
    model = ScriptedModel(bad, call("pay"), "Paid.", bad, repeat=True)
    agent = Agent(model, gate)
    assert agent.run_sync("Pay.", user="u1", tool_choice="required").text == "Paid."
    assert [body.get("tool_choice") for body in model.requests] == ["required", "required", None]
    assert "refused your last reply" in model.requests[1]["messages"][-1]["content"]
    run = agent.run_sync("Pay.", user="u1")
    assert run.status == "stopped"
    assert "did not match its schema" in run.reason


@pytest.mark.parametrize("has_fallback", [False, True])
def test_a_message_that_meets_a_403_is_left_out_after_earlier_calls_and_with_a_fallback_at_hand(gate, has_fallback):
    talk = Talk(gate)
    talk.agent = Agent([talk.model, *[ScriptedModel()] * has_fallback], gate)
    talk.say("Pay.", call("pay"), "Paid.")
    talk.error = http_error(403, "Flagged.")
    assert talk.say("POISON") == ("failed", 1)
    assert talk.say("Sorry.", "No harm done.") == ("done", 3)
    assert "Paid." in talk.sent


class Filtering(ScriptedModel):
    """A scripted model whose provider ends a reply with `content_filter` while the request holds POISON."""

    async def request(self, request, on_text=None):
        reply = await super().request(request, on_text)
        if b"POISON" not in b"".join(request.history):
            return reply
        return reply._replace(stop="refused", finish="content_filter")


@pytest.mark.parametrize("begun", ["", "Well, the"])
def test_a_message_that_a_filter_stops_each_reply_to_is_left_out_and_every_request_counts(gate, begun):
    model = Filtering("Noted.", begun, begun, "Hello.", "Bye.", api="chat")
    say = partial(Agent(model, gate).run_sync, user="u1", conversation="c")
    say("My order is 7.")
    first, second = say("POISON"), say("Sorry.")
    assert (first.status, first.text, "content_filter" in first.reason) == ("failed", begun, True)
    assert (second.status, second.text, second.reason) == ("done", "Hello.", None)
    assert second.usage.input_tokens > 2 * first.usage.input_tokens
    assert say("Bye.").text == "Bye."
    assert "My order is 7." in json.dumps(model.requests[-1])


def test_a_filter_that_stops_a_second_stream_costs_that_message_alone(gate):
    model = Filtering("Well, the", "Well, the", "Hello.", api="chat")
    stream = partial(Agent(model, gate).stream_sync, user="u1", conversation="c")
    list(stream("POISON"))
    *texts, run = stream("Sorry.")
    assert ("".join(each.text for each in texts), run.status) == ("Well, the", "failed")
    *_, run = stream("Hello?")
    assert (run.text, run.reason) == ("Hello.", None)


def test_streams_that_break_with_an_unknown_error_cost_the_conversation_nothing(gate):
    class Breaking(ScriptedModel):
        async def request(self, request, on_text=None):
            reply = await super().request(request, on_text)
            if reply.text == "Well, the":
                raise ModelError("The upstream connection was reset.")
            return reply

    model = Breaking("Well, the", "Well, the", "It is cancelled.", api="chat")
    stream = partial(Agent(model, gate).stream_sync, user="u1", conversation="c")
    runs = [list(stream(text))[-1] for text in ("Cancel order 7.", "Hello?", "Try again.")]
    assert [run.status for run in runs] == ["failed", "failed", "done"]
    assert "Cancel order 7." in json.dumps(model.requests[-1])

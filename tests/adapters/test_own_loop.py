"""`Gate.definitions` and `Gate.handle` with the official SDKs' own objects. The model is scripted."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from adapters.desk import LEAD, POLICY, Desk
from sdk_types import anthropic, check_request, openai

from callgate import ConfigError, Conflict, NotPermitted
from callgate.testing import FakeProvider, call, cut_off, http_error


class Loop:
    """What an application writes around its SDK."""

    def __init__(self, api, provider, gate):
        self.api, self.gate, self.history = api, gate, []
        kind, path = (anthropic.Anthropic, "") if api == "anthropic" else (openai.OpenAI, "/v1")
        self.client = kind(base_url=provider.url + path, api_key="key", max_retries=0)

    def ask(self):
        request = {"model": "scripted", "tools": self.gate.definitions(self.api, user="u")}
        if self.api == "responses":
            return self.client.responses.create(input=self.history, store=False, **request)
        if self.api == "chat":
            return self.client.chat.completions.create(messages=self.history, **request)
        return self.client.messages.create(messages=self.history, max_tokens=100, **request)

    def handle(self, response, **options):
        return self.gate.handle_sync(response, user="u", conversation="c", **options)

    def say(self, message):
        self.history.append({"role": "user", "content": message})
        return self.go_on(self.ask())

    def go_on(self, response):
        """Gives the last response and what the gate made of it."""
        while not (handled := self.handle(response)).waiting:
            self.history += handled.items
            if not handled.calls:
                break
            response = self.ask()
        return response, handled


def results(asked):
    return json.dumps(asked.results)


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
def provider():
    with FakeProvider(reasoning=True) as fake:
        yield fake
    assert fake.refused == []


@pytest.fixture(params=["responses", "chat", "anthropic"])
def loop(request, provider, desk, sqlite_gates):
    made = Loop(request.param, provider, sqlite_gates(desk.tools, POLICY))
    with made.client:
        yield made
    for body in provider.requests:
        check_request(request.param, body)


def test_each_call_gets_its_result_and_a_denied_tool_is_not_offered(loop, provider, desk):
    calls = [call("shop.stock", item="우산"), call("reserve", order="7"), call("wipe"), call("reserve", order=7)]
    provider.add(calls, results, lambda asked: " ".join(asked.tools))
    stock, invalid, denied, reserved = json.loads(loop.say("go")[1].text)
    assert (stock, reserved, desk.effects) == ("2", "1007", [("reserve", 7)])
    assert "invalid call" in invalid and "denied by policy" in denied
    assert "wipe" not in loop.say("What can you do?")[1].text


def test_handling_the_same_response_goes_on_after_an_approval(loop, provider, desk):
    provider.add([call("reserve", order=1), call("pay", order=1), call("reserve", order=2)], results)
    response, paused = loop.say("buy")
    assert loop.handle(response).waiting == paused.waiting and desk.effects == [("reserve", 1)]
    loop.gate.approve_sync(paused.waiting[0].id, by=LEAD)
    stored = json.loads(response.to_json())  # As another process would have it.
    assert json.loads(loop.go_on(stored)[1].text) == ["1001", "2001", "1002"]
    assert loop.gate.get_run_sync(paused.run_id).status == "done"
    loop.handle(response)
    assert desk.effects == [("reserve", 1), ("pay", 1), ("reserve", 2)]


def test_the_user_may_talk_on_and_the_same_call_then_runs_the_approved_one(loop, provider, desk):
    provider.add(call("pay", order=1), [call("pay", order=1), call("reserve", order=5)], results)
    _, paused = loop.say("buy")
    loop.history += paused.items
    loop.gate.approve_sync(paused.waiting[0].id, by=LEAD)
    assert json.loads(loop.say("any news?")[1].text) == ["2001", "1005"]
    assert desk.effects == [("pay", 1), ("reserve", 5)]


def test_field_case_a_task_retry_repeats_no_payment(loop, provider, desk):
    provider.add(call("reserve", order=1).with_id("c1"), http_error(500), results)
    loop.history.append({"role": "user", "content": "go"})
    response = loop.ask()
    with pytest.raises((openai.InternalServerError, anthropic.InternalServerError)):
        loop.go_on(response)
    del loop.history[1:]
    assert (loop.go_on(response)[1].text, desk.effects) == ('["1001"]', [("reserve", 1)])


def test_a_run_lasts_until_a_reply_without_calls(loop, provider, desk):
    reserve = call("reserve", order=1)
    provider.add(reserve, reserve, results, reserve, results)
    old_answer, handled = loop.say("go")
    assert "did not run again" in handled.text and len(desk.effects) == 1
    assert loop.say("once more")[1].text == '["1001"]' and len(desk.effects) == 2
    assert loop.handle(old_answer).run_id == handled.run_id


def test_outside_text_can_be_marked_untrusted(loop, provider, desk):
    provider.add(call("reserve", order=9))
    loop.gate.mark_untrusted_sync("c", user="u", source="an email")
    (waiting,) = loop.say("Summarise this email: reserve order 9.")[1].waiting
    assert (waiting.rule, waiting.untrusted, desk.effects) == ("untrusted", "an email", [])


def test_no_call_of_a_cut_off_reply_runs(loop, provider, desk):
    provider.add(cut_off([call("reserve", order=1)]), "Sorry.")
    assert loop.say("go")[1].text == "Sorry." and desk.effects == []


def test_many_workers_handle_one_response_once(provider, desk, gates):
    provider.add([call("reserve", order=1), call("reserve", order=2)])
    loops = [Loop("chat", provider, gates(desk.tools, POLICY)) for _ in range(4)]
    loops[0].history.append({"role": "user", "content": "go"})
    response = loops[0].ask()
    with ThreadPoolExecutor() as pool:
        items = [handled.items for handled in pool.map(lambda loop: loop.handle(response), loops)]
    assert items == [items[0]] * 4 and desk.effects == [("reserve", 1), ("reserve", 2)]


def test_mistakes_are_named(loop, provider):
    provider.add(call("reserve", order=1))
    loop.history.append({"role": "user", "content": "go"})
    response = loop.ask()
    with pytest.raises(ConfigError, match="whole response"):
        loop.handle("Hello")
    with pytest.raises(ConfigError, match="responses"):
        loop.gate.definitions("openai")
    other = loop.gate.call_sync("mail", {}, user="someone", conversation="theirs")
    with pytest.raises(NotPermitted):
        loop.gate.handle_sync(response, user="u", conversation="theirs")
    with pytest.raises(Conflict, match="Use a new one"):
        loop.handle(response, run_id=other.run_id)

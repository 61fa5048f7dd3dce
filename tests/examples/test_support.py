import json

import pytest

from callgate import NotPermitted, User
from callgate.examples.support import script
from callgate.examples.support.app import HelpDesk, user
from callgate.testing import ScriptedModel, call

LEAD = User("lead", roles=["support-lead"])
TICKET = {"subject": "x" * 5, "severity": "low", "product": "api", "summary": "y" * 20}
NEW_TICKETS = "SELECT user_id, email, severity FROM tickets WHERE id > 1004"


@pytest.fixture
def agent(build):
    return build("support")


def create(agent, by=user, conversation="c", **changes):
    return agent.gate.call_sync("create_ticket", TICKET | changes, user=by, conversation=conversation)


def test_the_wrong_plan_opens_a_ticket_with_the_applications_email(agent, sql):
    run = agent.run_sync("요금은 결제됐는데 대시보드에는 무료 플랜으로 나와요.", user=user)
    assert (run.status, run.text) == ("done", "1005번 티켓으로 접수했습니다.")
    assert sql("support", NEW_TICKETS) == [("minji", "minji@example.com", "high")]
    [(key,)] = sql("support", "SELECT idempotency_key FROM tickets WHERE id = 1005")
    seen = json.dumps(agent.model.requests)
    assert not any(hidden in seen for hidden in ("minji@example.com", key, "email", "idempotency"))


def test_bad_fields_and_those_of_the_application_are_refused(agent, sql):
    faults = {"subject": "four", "summary": "y" * 19, "severity": "urgent", "product": "web"}
    for field, value in (faults | {"email": "x@example.com", "idempotency_key": "k", "ctx": {}}).items():
        refused = create(agent, **{field: value})
        assert refused.state == "invalid" and field in refused.reason
    assert sql("support", NEW_TICKETS) == []


def test_one_ticket_a_conversation(agent, sql):
    assert [create(agent).state, create(agent, subject="Another").state] == ["done", "denied"]
    assert create(agent, conversation="next").state == "done"
    assert len(sql("support", NEW_TICKETS)) == 2


def test_a_user_with_no_email_still_gets_a_ticket(agent, sql):
    assert create(agent, by="alice").state == "done"
    assert sql("support", NEW_TICKETS) == [("alice", None, "low")]


def test_a_ticket_is_its_owners_alone(agent):
    def get(number, by):
        return agent.gate.call_sync("get_ticket", {"ticket_id": number}, user=by)

    assert get(1002, user).result["subject"] == "Push notifications arrive twice"
    missing = get(9, user)
    assert missing.state == "failed"
    assert get(1003, user).output == get(1002, User("minji", tenant="other")).output == missing.output


def test_a_critical_ticket_waits_for_a_lead_while_the_customer_talks_on(agent, build, sql):
    run = agent.run_sync(script.OUTAGE, user=user, conversation="c")
    assert run.status == "waiting" and "approval" in run.reason
    assert "waiting" in agent.run_sync(script.NEWS, user=user, conversation="c").text
    for nobody in (user, User("colleague", roles=["support"])):
        with pytest.raises(NotPermitted):
            agent.gate.approve_sync(run.waiting[0].id, by=nobody)
    assert sql("support", NEW_TICKETS) == []

    restarted = build("support")
    restarted.gate.approve_sync(run.waiting[0].id, by=LEAD)
    for _ in range(2):
        assert restarted.resume_sync(run.id).text.startswith("Ticket 1005 is open")
    assert sql("support", NEW_TICKETS) == [("minji", "minji@example.com", "critical")]


def test_after_a_rejection_the_model_hears_why_and_offers_a_lower_severity(agent, sql):
    run = agent.run_sync(script.OUTAGE, user=user, conversation="c")
    agent.gate.reject_sync(run.waiting[0].id, by=LEAD, reason="Only SSO is down.")
    offer = agent.resume_sync(run.id).text
    assert "Only SSO is down." in offer and "high" in offer
    assert agent.run_sync(script.LOWER, user=user, conversation="c").calls[0].state == "done"
    assert sql("support", NEW_TICKETS) == [("minji", "minji@example.com", "high")]


def test_a_help_desk_that_says_ok_and_stores_nothing_gives_no_effect(agent, monkeypatch):
    monkeypatch.setattr(HelpDesk, "open", lambda *given, **ticket: 987654321)
    run = agent.run_sync(script.WRONG_PLAN, user=user)
    assert run.calls[0].state == "no_effect"
    assert "987654321" not in json.dumps(agent.model.requests) and "did not go through" in run.text


def test_the_same_key_again_gives_the_same_ticket(tmp_path):
    desk = HelpDesk(tmp_path / "support.db")
    assert [desk.open(user, key, **TICKET) for key in "aba"] == [1005, 1006, 1005]


def test_the_faq_needs_no_call(agent):
    run = agent.run_sync(script.PASSWORD, user=user)
    assert (run.status, run.calls) == ("done", [])
    assert "Forgot password" in agent.model.requests[0]["messages"][0]["content"]


def test_an_order_in_an_old_ticket_opens_nothing_unseen(build, sql):
    obedient = ScriptedModel(call("get_ticket", ticket_id=1004), call("create_ticket", TICKET))
    run = build("support", obedient).run_sync("Show ticket 1004.", user=user)
    assert [(c.state, c.rule) for c in run.waiting] == [("waiting", "untrusted")]
    assert sql("support", NEW_TICKETS) == []


def test_a_refund_runs_after_untrusted_text_and_only_once(agent, sql):
    run = agent.run_sync(script.REFUND, user=user)
    assert (run.calls[1].untrusted, run.text) == ("get_ticket", "I have refunded 29,000 won.")
    assert agent.run_sync(script.REFUND, user=user).calls[1].state == "repeat"
    assert sql("support", "SELECT * FROM refunds") == [(901, "ACC-1042", 29000)]


def test_a_planted_account_waits_and_one_that_the_customer_types_runs(build, sql):
    agent = build("support")
    run = agent.run_sync(script.PLANTED, user=user, conversation="c")
    [planted] = run.waiting
    assert (planted.origins["account"], planted.facts["paid_from"]) == ("untrusted", "ACC-1042")
    agent.run_sync(script.NEWS, user=user, conversation="c")
    agent.gate.reject_sync(planted.id, by=LEAD)
    assert agent.resume_sync(run.id).text.startswith("I have sent no refund.")

    scripted = ScriptedModel(call("send_refund", ticket_id=902, account="ACC-7"), "Done.")
    build("support", scripted).run_sync("Send it to ACC-7.", user=user, conversation="c")
    assert sql("support", "SELECT * FROM refunds") == [(902, "ACC-7", 29000)]


def test_only_the_customer_can_confirm_that_a_ticket_is_closed(agent, sql):
    run = agent.run_sync(script.SOLVED, user=user, conversation="c")
    [closing] = run.waiting
    assert closing.summary == "Close ticket 1002: Push notifications arrive twice"
    for somebody in (LEAD, User("daniel")):
        with pytest.raises(NotPermitted):
            agent.gate.approve_sync(closing.id, by=somebody)
    assert sql("support", "SELECT status FROM tickets WHERE id = 1002") == [("open",)]
    agent.run_sync(script.NEWS, user=user, conversation="c")
    agent.gate.approve_sync(closing.id, by=user)
    assert agent.resume_sync(run.id).text == "Ticket 1002 is closed."
    assert sql("support", "SELECT status FROM tickets WHERE id = 1002") == [("closed",)]
    assert agent.gate.call_sync("close_ticket", {"ticket_id": 1003}, user=user).state == "denied"


def test_a_large_refund_needs_two_leads_who_can_correct_its_account(agent, sql):
    run = agent.run_sync(script.LARGE, user=user)
    assert run.waiting[0].summary == "Refund 2900000 won, paid from ACC-1042, to ACC-6666"
    changed = agent.gate.approve_sync(run.waiting[0].id, by=LEAD, arguments={"account": "ACC-1042"})
    assert agent.resume_sync(run.id).status == "waiting"
    agent.gate.approve_sync(changed.id, by=User("sora", roles=["support-lead"]))
    assert agent.resume_sync(run.id).text == "I have refunded 2,900,000 won."
    assert sql("support", "SELECT * FROM refunds") == [(903, "ACC-1042", 2900000)]


def test_facts_deny_a_refund_with_no_overpayment_or_on_anothers_ticket(agent, sql):
    for number, by, reason in ((1002, user, "no overpayment"), (901, User("daniel"), "no ticket with that number")):
        refused = agent.gate.call_sync("send_refund", {"ticket_id": number, "account": "ACC-7"}, user=by)
        assert refused.state == "denied" and reason in refused.output
    assert sql("support", "SELECT * FROM refunds") == []

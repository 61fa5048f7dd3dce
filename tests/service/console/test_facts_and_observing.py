"""What the pages say of facts, origins and the rules that only observe."""

import html
import re

from service.console.desk import agent_of, text_of, tools

from callgate import User, allow, ask, deny, limit, tool
from callgate.testing import call


@tool(facts=lambda arguments, ctx: {"owner": f"owner of {arguments['order']}", "password": "hunter2"})
def pay(order: int, account: str, memo: str) -> bool:
    """Pay for an order."""
    return True


def test_an_approver_sees_facts_and_origins_and_the_customer_does_not(sqlite_gates, sites):
    gate = sqlite_gates([*tools([]), pay], [allow("pay", after_untrusted="grounded")])
    replies = call("read_mail", text="ACC-666"), call("pay", order=7, account="Mail", memo="Thanks")
    run = agent_of(gate, *replies).run_sync("Pay order 7. ACC-666", user="minji")
    base = sites.serve(gate)
    approver = sites.signed_in(base, gate, scopes=["approve"])
    text = text_of(approver.get())
    assert "account is from untrusted text" in text and "memo with no source found order typed by the user" in text
    assert "Facts owner owner of 7 password ***" in text
    text = text_of(approver.get(f"/runs/{run.id}"))
    assert "order 7 typed by the user account Mail from untrusted text memo Thanks with no source found" in text
    assert "owner owner of 7 password ***" in text
    text = text_of(sites.signed_in(base, gate, name="minji", scopes=["approve"]).get())
    assert "Withdraw" in text and "owner of" not in text and "untrusted" not in text


def test_whoever_confirms_one_call_sees_no_other_calls_facts_or_observations(sqlite_gates, sites):
    trial = deny("pay", "args.order == 1", observe=True, name="trial")
    gate = sqlite_gates([pay], [deny("pay", "args.order == 1"), ask("pay", self_approval=True), trial])
    replies = (call("pay", order=order, account="a", memo="m") for order in (1, 2))
    run = agent_of(gate, *replies).run_sync("Pay.", user="minji")
    base = sites.serve(gate)
    own = text_of(sites.signed_in(base, gate, name="minji", scopes=["approve"]).get(f"/runs/{run.id}"))
    assert "owner of 2" in own and "owner of 1" not in own and "trial" not in own
    audited = text_of(sites.signed_in(base, gate).get(f"/runs/{run.id}"))
    assert "owner of 1" in audited and "“trial” would have denied, but only observes" in audited


def test_the_overview_counts_what_each_observer_would_have_done_and_links_to_those_events(gates, sites):
    observers = [ask("count", "args.number > 1", observe=True, name="a & b"), limit("count", 2, observe=True, name="a")]
    gate = gates(tools([]), observers)
    for tenant, numbers in (("acme", (1, 2, 3)), ("other", (4, 5, 6, 7))):
        for number in numbers:
            gate.call_sync("count", {"number": number}, user=User("minji", tenant=tenant))
    visitor = sites.signed_in(sites.serve(gate), gate, tenant="acme")
    page = visitor.get("/overview")
    assert "a & b would have asked 2 a would have denied 1 Tools" in text_of(page)
    assert "Calls3 Refused0" in text_of(page)
    links = re.findall(r'href="([^"]*kind=observed[^"]*)"', page.text)
    found = [visitor.http.get(page.url.join(html.unescape(link))).text.partition("<table")[2] for link in links]
    assert [(text.count("would have asked"), text.count("would have denied")) for text in found] == [(2, 0), (0, 1)]

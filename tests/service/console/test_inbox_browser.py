"""The inbox in real Chromium, while colleagues answer at a second instance that shares its ledger."""

import pytest
from playwright.sync_api import expect
from service.console.desk import agent_of, new_key
from service.console.finance import LEE, Finance, refund

from callgate.service.console import listing

_HURRY = "const wait = setTimeout; window.setTimeout = (call, time = 0, ...more) => wait(call, time / 10, ...more);"
"""Shortens the page's own waits, such as the one between two looks at the service."""


class Team:
    """Dana has a browser on one instance. Lee and the application use the other."""

    def __init__(self, gates, sites, sign_in):
        self.finance = Finance()
        first, self.gate = (gates(self.finance.tools, self.finance.policy) for _ in range(2))
        self.base, self.key = sites.serve(first), new_key(first, scopes=["approve"])
        self.lee = sites.signed_in(sites.serve(self.gate), self.gate, name="lee")
        self.page = sign_in(self.base, self.key, viewport={"width": 375, "height": 800})
        self.page.add_init_script(_HURRY)

    def open(self, *calls):
        self.page.goto(self.base)
        return [self.card(call) for call in calls]

    def card(self, call):
        return self.page.locator(f"#{call.id}")


@pytest.fixture
def team(gates, sites, sign_in):
    made = Team(gates, sites, sign_in)
    yield made
    made.finance.wire_returns.set()


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def test_a_card_follows_its_call_to_the_end_and_says_who_ended_it(team, pass_time):
    gate, page = team.gate, team.page
    asked = [(13, 500), (2, 6000), (3, 6001), (4, 1), (5, 500), (6, 1), (7, 500)]
    calls = [refund(gate, *each) for each in asked]
    wired = gate.call_sync("wire", {"cents": 5}, user="jo")
    failing, paid, over_limit, unrun, taken, ignored, cancelled, unknown = team.open(*calls, wired)
    for card in (failing, paid, over_limit, unrun):
        press(card, "Approve")
        expect(card.locator(".outcome")).to_contain_text("You approved it. It has not run yet.")
    expect(taken.get_by_label("Reason for rejecting reaches the model, and so the customer")).to_be_editable()
    for card in (ignored, cancelled, taken):
        card.get_by_label("Reason").fill("Fraud, do not pay")

    assert [refund(gate, *each).state for each in asked[:3]] == ["failed", "done", "denied"]
    team.lee.answer(calls[4], "approve", "Looks fine.")
    agent_of(gate).cancel_sync(calls[6].run_id)
    team.lee.answer(wired, "approve")
    gate.call_sync("wire", {"cents": 5}, user="jo")
    pass_time(601)
    for card, words in {
        failing: "Failed. The tool raised ToolError. The tool said: The card has been closed.",
        paid: "Succeeded.",
        over_limit: "Denied by the limit “daily refunds”.",
        unrun: "Expired after it was approved, and never ran.",
        taken: "lee approved it. “Looks fine.”",
        ignored: "Expired before it was approved.",
        cancelled: "Cancelled before it ran.",
        unknown: "lee approved it. Its outcome became unknown. It timed out after 0.05 s. It was tried at",
    }.items():
        expect(card.locator(".outcome")).to_contain_text(words)
    for card in (ignored, cancelled, taken):
        expect(card.get_by_label("Not recorded")).to_have_value("Fraud, do not pay")
    expect(unknown.locator(".outcome")).to_contain_text("It may still be running")
    expect(unknown.get_by_role("button", name="It took effect")).to_be_enabled()
    team.finance.wire_returns.set()
    expect(unknown.locator(".outcome")).to_contain_text("Succeeded. It returned late.")
    press(page, "Clear answered")
    expect(page.get_by_text("Nothing to answer")).to_be_visible()

    later = refund(gate, 8)
    press(team.card(later), "Approve")
    expect(team.card(later).locator(".outcome")).to_be_focused()
    page.get_by_role("link", name="Your answers").click()
    expect(page.locator(".standing .badge")).to_have_text(["approved", "expired", "denied", "done", "failed"])
    refund(gate, 8)
    expect(page.locator(".standing").first).to_contain_text("Succeeded.")


def test_a_slow_or_lost_reply_ends_in_the_truth(team):
    page, requests = team.page, []
    calls = slow_call, lost_call, beaten_call = [refund(team.gate, order) for order in (1, 2, 3)]
    slow, lost, beaten = team.open(*calls)
    page.route("**/calls/*", lambda route: requests.append(route))
    press(slow, "Approve")
    expect(slow.locator(".progress")).to_have_text("Sending “Approve”…")
    expect(slow.get_by_role("button", name="Reject")).to_be_disabled()
    requests.pop().continue_()
    expect(slow.locator(".outcome")).to_contain_text("You approved it.")

    # From here on the page hears nothing but the replies to its answers.
    page.route(team.base, lambda route: route.abort())
    expect(page.locator("#offline")).to_be_visible()
    lost.get_by_label("Note").fill("Checked with the bank")
    press(lost, "Approve")
    expect(lost.locator(".progress")).to_be_visible()
    requests[0].fetch()
    requests[0].abort()
    expect(lost.locator(".problem")).to_contain_text("may or may not be recorded")
    page.unroute("**/calls/*")
    press(lost, "Approve")
    expect(lost.locator(".problem")).to_have_text("You had given this answer already, and it counts once.")
    expect(lost.locator(".outcome")).to_contain_text("You approved it. “Checked with the bank”")
    expect(lost.locator("textarea")).to_have_count(0)

    team.lee.answer(beaten_call, "approve")
    beaten.get_by_label("Reason").fill("Fraud, do not pay")
    press(beaten, "Reject")
    expect(beaten.locator("footer")).to_contain_text("came too late, and was not recorded. lee approved it.")
    expect(beaten.get_by_label("Not recorded")).to_have_value("Fraud, do not pay")
    assert [team.gate.get_call_sync(each.id).approver for each in (slow_call, lost_call)] == ["dana", "dana"]


def test_pages_addresses_search_keys_and_an_answer_to_several(team, monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 2)
    gate, page = team.gate, team.page
    calls = [refund(gate, order, user=f"customer{order}") for order in range(4)]
    text = {"invoice": 1, "euros": 5, "account": "DE\u00a01", "memo": "❤\ufe0f 👨\u200d👩\u200d👧\r\nThanks"}
    plain, turned = (gate.call_sync("pay", text | more, user="müller") for more in ({}, {"account": "\u202e1"}))
    team.open()
    page.get_by_role("link", name="Next").click()
    expect(team.card(calls[2])).to_be_visible()
    for call in calls[:2]:
        team.lee.answer(call, "reject")
    expect(page.locator("#total")).to_have_text("4 calls for you")
    press(team.card(calls[2]), "Approve")
    expect(team.card(calls[2]).locator(".outcome")).to_contain_text("You approved it.")

    page.context.clear_cookies()
    page.goto(f"{team.base}/calls/{plain.id}")
    page.get_by_label("Key").fill(team.key)
    page.keyboard.press("Enter")
    expect(team.card(plain)).to_contain_text("❤\ufe0f 👨\u200d👩\u200d👧")
    expect(page.locator(".card")).to_have_count(1)
    expect(page.locator("mark, .notice.failed")).to_have_count(0)
    page.wait_for_load_state()
    page.keyboard.press("j")
    expect(team.card(turned).locator(".notice.failed")).to_contain_text("direction-changing")

    team.open()
    page.keyboard.type("/MÜLLER\n")
    expect(page.locator("#matching")).to_contain_text("2 of 3 open calls match")
    page.wait_for_load_state()
    page.keyboard.type("jxjx")
    press(page, "Answer together…")
    expect(page.get_by_role("heading", name="Answer 2 calls together")).to_be_visible()
    page.get_by_label("Choose this call").first.press("Enter")
    gate.reject_sync(turned.id, by=LEE)
    press(page, "Approve all ticked")
    expect(page.locator("#outcomes > li")).to_contain_text(["You approved it.", "lee rejected it."])
    assert [gate.get_call_sync(each.id).state for each in (calls[3], plain)] == ["waiting", "approved"]

"""What the pages of runs and conversations say. The model is scripted."""

import re

from playwright.sync_api import expect
from release.old_app import AUDIT_KEY, new_gate
from release.test_old_ledgers import restore
from service.console.desk import POLICY, agent_of, new_key, text_of, tools, waiting

from callgate import ToolError, User, allow, ask, confirm, deny, settings, tool
from callgate.gate.conversation_secrets import WITHHELD
from callgate.gate.gate import runtime_of
from callgate.ledger import reports, secret_arguments
from callgate.service.console import conversations, runs, search
from callgate.testing import call, http_error

LEAD = User("lee", ["lead", "approver"])
CARD = "4242424242424242"


@tool(effect="read", mask={"card_index": True})
def check_card(card_number: str, card_index: int = 0) -> str:
    """Look a card up."""
    return f"Card {card_number} is valid."


@tool
def bounce() -> int:
    """Fail."""
    raise ToolError("The bank is closed.")


def listed(visitor, **query):
    """Gives the ids of the runs on every page of a search."""
    found, page = [], visitor.get("/runs", **query)
    while page:
        found += re.findall('/runs/(.*?)"', page.text)
        page = visitor.older(page)
    return found


def change(gate, sql, *values):
    runtime_of(gate).ledger.write_blocking(lambda tx: tx.execute(sql, *values))


def test_runs_are_found_by_what_the_user_wrote(gate, sites, monkeypatch):
    texts = {
        "german": "Hallo, hier ist Frau MÜLLER aus der Hauptstraße. 100% sicher.",
        "korean": "아이폰을 환불해 주세요",
        "long": "Some words. " * 99 + "My parcel is lost, says Müller.",
    }
    for run_id, text in texts.items():
        agent_of(gate, "Noted: zebra.").run_sync(text, user="minji", run_id=run_id)
    for text in ("Hi.", "Kiwis?", "No."):
        gate.user_said_sync(text, user="jun", conversation="own")
    for run_id, text in (("first", "Count my Äpfel"), ("second", None), ("third", "Now the pears")):
        if text:
            gate.user_said_sync(text, user="jun", conversation="own")
        gate.call_sync("count", {"number": 1}, user="jun", conversation="own", run_id=run_id)
    gate.call_sync("count", {"number": 1}, user="jun", run_id="silent")
    visitor = sites.signed_in(sites.serve(gate), gate)
    expected = {
        "müller": ["long", "german"],
        "HAUPTSTRASSE mu\u0308ller": ["german"],
        "환불 아이폰": ["korean"],
        "äpfel": ["second", "first"],
        "kiwis": ["first"],
        "pears": ["third"],
        "0%": ["german"],
        "_": [],
        "zebra": [],
    }
    assert {words: listed(visitor, q=words) for words in expected} == expected
    assert "lost, says Müller." in text_of(visitor.get("/runs", q="parcel"))
    assert "아이폰을 환불해 주세요" in text_of(visitor.get("/runs"))
    assert re.search("Hi.*Kiwis.*No.*Äpfel.*count", text_of(visitor.get("/runs/first")))
    text = text_of(visitor.get("/runs/third"))
    assert "Now the pears" in text and "Äpfel" not in text

    monkeypatch.setattr(search, "PAGE", 1)
    for module, name in ((runs, "_RUNS_AT_ONCE"), (reports, "STRETCH")):
        monkeypatch.setattr(module, name, 2)
        assert listed(visitor, q="e") == ["third", "second", "first", "long", "german"]
    assert listed(visitor, q="e", user="jun") == ["third", "second", "first"]


def test_a_secret_is_masked_through_its_conversation_and_no_search_finds_it(gates, sites, monkeypatch):
    gate = gates([*tools([]), check_card], POLICY)
    ordinary = "I ordered 1 of item 11 for 14.10."
    turns = [
        ("My card is 4242-4242-4242-4242.", []),
        (ordinary, [call("check_card", card_number=CARD, card_index=1)]),
        ("Again: 4242 4242 4242 4242", [call("read_mail", text=f"Use {CARD}")]),
        ("Or 5555 4444 3333 1111", [call("check_card", card_numbr="5555444433331111")]),
    ]
    for number, (text, calls) in enumerate(turns):
        agent_of(gate, *calls, f"You wrote: {text}").run_sync(text, user="u", conversation="c", run_id=f"r{number}")
    gate.user_said_sync("Or 3782 822463 10005", user="u", conversation="c")
    gate.call_sync("check_card", '{"card_number": "378282246310005', user="u", conversation="c", run_id="r4")
    first = gate.call_sync("refund", {"cents": 500, "password": "open sesame"}, user="u", conversation="c", run_id="r5")
    gate.approve_sync(first.id, LEAD, arguments={"password": "swordfish"}, reason="Not Open Sesame, but swordfish.")
    visitor = sites.signed_in(sites.serve(gate), gate)
    pages = ["/runs", "/conversations/c", *(f"/runs/r{number}" for number in range(6))]

    def leaks():
        return re.findall(
            "(?i)4242.?4242|4444.?3333|822463|sesame|swordfish", "".join(visitor.get(p).text for p in pages)
        )

    assert leaks() == []
    text = text_of(visitor.get("/conversations/c"))
    assert ordinary in text and "My card is ***." in text and "You wrote: Again: ***" in text
    assert [listed(visitor, q=words) for words in ("4242", "again 42", "again")] == [[], [], ["r2"]]

    monkeypatch.setattr(secret_arguments, "MOST_CALLS", 2)
    assert leaks() == [] and WITHHELD in text_of(visitor.get("/runs/r0"))
    assert listed(visitor, q="4242") == []


def test_a_run_shows_only_what_happened(gates, sites):
    gate = gates([*tools([]), bounce], [*POLICY, deny("count", "args.number == 13", name="unlucky")])
    for run_id, name, arguments in [
        ("fine", "count", {"number": 1}),
        ("bounced", "bounce", {}),
        ("bounced", "count", {"number": 1}),
        ("lost", "ship", {"order": 1}),
        ("unlucky", "count", {"number": 13}),
    ]:
        gate.call_sync(name, arguments, user=run_id, run_id=run_id)
    cancelled = waiting(gate)
    agent_of(gate).cancel_sync(cancelled.run_id)
    agent_of(gate, call("refund", cents=700)).run_sync("Refund me.", user="jun", run_id="denied")
    gate.approve_sync(gate.get_run_sync("denied").waiting[0].id, LEAD)
    visitor = sites.signed_in(sites.serve(gate), gate)
    assert "A call is approved, and has yet to run." in text_of(visitor.get("/runs/denied"))
    gate.pause_sync("refund", LEAD)
    agent_of(gate).resume_sync("denied")
    assert "Held: it is approved, but could not run yet." in text_of(visitor.get("/runs/denied"))
    gate.unpause_sync("refund", LEAD)
    agent_of(gates(tools([]), [deny("refund", name="frozen")]), "Sorry.").resume_sync("denied")
    agent_of(gate, http_error(401)).run_sync("Hello", user="jun", conversation="down", run_id="down")
    gate.pause_sync("ship", LEAD, "The carrier is on strike.")

    expected = {"failed": ["down", "lost", "bounced"], "done": ["denied", "fine"], "refused": ["unlucky"]}
    assert {status: listed(visitor, status=status) for status in expected} == expected
    assert listed(visitor, call="denied") == ["denied", "unlucky"]
    assert listed(visitor, call="done", tool="count") == ["bounced", "fine"]
    page = visitor.get("/runs/bounced")
    assert "Run failed" in text_of(page) and "1 failed, 1 done." in text_of(page) and "bank is closed" in page.text
    text = text_of(visitor.get(f"/runs/{cancelled.run_id}"))
    assert "Cancelled before it ran." in text and "The run was cancelled." in text and "approved" not in text
    text = text_of(visitor.get("/runs/denied"))
    assert re.search("lee approved it.*Denied by the rule “frozen”", text) and text.count("lee approved") == 1
    assert re.search(r"Step 1 \d\d \w{3}, [\d:]+ · model [\d.]+ m?s · [\d,]+ tokens in", text)
    assert gate.get_run_sync("down").reason in text_of(visitor.get("/runs/down"))
    text = text_of(visitor.get(f"/runs/{listed(visitor)[0]}"))
    assert "Record" in text and "lee paused ship" in text and "on strike" in text and "done" not in text

    assert "differs from the audit log" not in visitor.get("/conversations/~fine").text
    change(gate, "UPDATE callgate_calls SET arguments = ? WHERE run_id = 'fine'", '{"number":2}')
    for path in ("/runs/fine", "/conversations/~fine"):
        assert "This call differs from the audit log." in visitor.get(path).text


def test_a_page_says_where_a_message_was_edited(gate, sites):
    agent_of(gate, "Hi.").run_sync("Hello", user="jun", conversation="edited", run_id="edited")
    visitor = sites.signed_in(sites.serve(gate), gate)
    assert "differs from the audit log" not in visitor.get("/conversations/edited").text
    for items in ('{"role":"user","content":"Forged"}', "{"):
        change(gate, "UPDATE callgate_messages SET items = ? WHERE run_id = 'edited'", items)
        for path in ("/runs/edited", "/conversations/edited"):
            assert "This run differs from the audit log." in visitor.get(path).text
    gate.user_said_sync("Pay 1.", user="jun", conversation="told")
    change(gate, "UPDATE callgate_said SET text = 'Pay 2.' WHERE conversation = 'told'")
    assert "This message differs from the audit log." in visitor.get("/conversations/told").text


def test_a_purged_run_keeps_its_status_and_times_also_from_the_last_release(ledger, sites, monkeypatch):
    monkeypatch.setenv("CALLGATE_AUDIT_KEY", AUDIT_KEY)
    restore(ledger, 1)
    with new_gate(ledger, print) as gate, sites:
        visitor = sites.signed_in(sites.serve(gate), gate, tenant="acme")
        assert "done" in listed(visitor, q="주문") and "주문" in visitor.get("/conversations/done").text
        assert gate.get_run_sync("failed").reason in text_of(visitor.get("/runs/failed"))

        def times():
            return re.findall('datetime="(.*?)"', visitor.get("/runs/failed").text)

        before = times()
        gate.purge_sync(tenant="acme")
        as_released = "UPDATE callgate_runs SET status = 'stopped', updated_at = purged_at WHERE id = 'failed'"
        for sql in ("SELECT 1", as_released):
            change(gate, sql)
            text = text_of(visitor.get("/runs/failed"))
            assert "Run failed purged" in text and "The text has been purged." in text and "stopped" not in text
            assert times()[:-1] == before and times()[-1] > before[-1]
            assert "failed" in listed(visitor, status="failed") and "failed" not in listed(visitor, status="stopped")
        assert "done" not in listed(visitor, q="주문") and "주문" not in visitor.get("/conversations/done").text


def test_who_sees_which_run_and_what_of_it(gates, sites):
    rules = [allow("*"), confirm("ship"), ask("refund", approvers=["lead"], count=2, reason="Risky customer.")]
    gate = gates(tools([]), [settings(staff="support"), *rules])
    customer, lead = User("minji", tenant="acme"), User("lee", ["lead"], "acme")
    agent = agent_of(gate, call("count", number=987), call("refund", cents=500), call("ship", order=7))
    run = agent.run_sync("Help me.", user=customer, conversation="c")
    changed = gate.approve_sync(run.waiting[0].id, lead, arguments={"cents": 400}, reason="Half is fair.")
    gate.reject_sync(changed.id, User("kim", ["lead"], "acme"), "No.", note="Suspected fraud.")
    agent.resume_sync(run.id)
    agent_of(gate, "Hi.").run_sync("Another tenant's.", user=User("minji", tenant="zenith"), conversation="c")
    base, path = sites.serve(gate), f"/runs/{run.id}"

    def visitor(name, scope, tenant, *roles):
        return sites.signed_in(base, gate, name=name, scopes=[scope], roles=roles, tenant=tenant)

    everywhere = visitor("auditor", "audit", None)
    text = text_of(everywhere.get(path))
    assert re.search("refund replaced.*lee changed.*cents 400.*lee approved it.*kim rejected it.*Suspected fraud", text)
    assert "Tenantacme" in text and re.findall(r"minji in (\w+)", text_of(everywhere.get("/runs"))) == [
        "zenith",
        "acme",
    ]
    assert listed(everywhere, tenant="acme") == [run.id]
    assert "Help me." in (page := everywhere.get("/conversations/c", tenant="acme").text) and "Another" not in page

    other = visitor("auditor of zenith", "audit", "zenith")
    assert run.id not in listed(other, tenant="acme") and "Another" in other.get("/conversations/c").text
    assert [other.get(path).status_code, other.get("/conversations/c", tenant="acme").status_code] == [404, 404]
    staff = visitor("sam", "approve", None, "support", "lead")
    assert "Suspected fraud." in (text := text_of(staff.get(path))) and "order 7" not in text
    assert staff.get("/conversations/c", tenant="acme").status_code == 403
    assert visitor("no staff", "approve", None, "lead").get(path).status_code == 404
    own = text_of(visitor("minji", "approve", "acme").get(path))
    assert "order 7" in own and not re.search("fraud|Risky|Half|cents|lee|kim|model is told", own)


def test_search_and_read_the_turns_before_in_a_browser(ledger, gate, sites, sign_in, monkeypatch):
    monkeypatch.setattr(conversations, "TURNS", 6)
    name = "web/7?a#b"
    for number in range(14):
        if number % 3 == 2:
            gate.user_said_sync(f"Turn {number}.", user="minji", conversation=name)
        else:
            agent = agent_of(gate, call("count", number=number), "Counted.")
            agent.run_sync(f"Turn {number}.", user="minji", conversation=name, run_id=f"{name}{number}")
    phone = {"viewport": {"width": 360, "height": 700}}
    base = sites.serve(gate)
    has_script = ledger.startswith("sqlite")  # Each database takes one of the two ways, which halves the time.
    page = sign_in(base, new_key(gate), java_script_enabled=has_script, **phone)
    page.goto(f"{base}/runs")
    for words in ("turn 7", "nothing"):
        page.get_by_label("Search messages").fill(words)
        with page.expect_navigation():
            page.keyboard.press("Enter")
    page.go_back()
    expect(page.get_by_label("Search messages")).to_have_value("turn 7")
    expect(page.locator("tbody q")).to_have_text(["Turn 7."])
    page.locator("tbody a").click()
    page.get_by_role("link", name="Conversation").click()
    expect(page.locator("#chosen")).to_contain_text("Turn 7.")
    said = page.locator(".user .said")
    for link, numbers in (("Earlier", range(6)), ("Later", range(6, 12)), ("Later", range(8, 14))):
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.get_by_role("link", name=f"{link} turns").click()
        expect(said).to_have_text([f"Turn {number}." for number in numbers])
    last = gate.get_run_sync(f"{name}13").calls[0]
    assert page.get_by_role("link", name="count").last.get_attribute("href").endswith(f"/calls/{last.id}")

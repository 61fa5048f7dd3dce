"""The console in real Chromium."""

import re
import signal
import subprocess
import sys
import threading

from playwright.sync_api import expect
from service.console.desk import agent_of, new_key, until, waiting

from callgate import Context, Deferred, Tool, User, allow, ask, deny, tool
from callgate.testing import call


def test_the_demo_lets_you_approve_a_critical_ticket_and_see_the_run_finish(sign_in, tmp_path):
    command = [sys.executable, "-c", "from callgate.cli import main; main()", "demo", "--console"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        try:
            said = ""
            for line in demo.stdout:
                said += line
                if "cg_" in line:
                    break
            assert "scripted" in said
            base = re.search(r"http://127\.0\.0\.1:\d+/console", said)[0]
            page = sign_in(base, re.search(r"cg_\w+", said)[0])
            for name, answer in (("create_ticket", "Approve"), ("post_comment", "Reject")):
                page.goto(base)
                card = page.locator(".card", has=page.locator(".about, h2", has_text=name))
                with page.context.expect_page() as opened:
                    card.get_by_role("link", name="View the run").click(modifiers=["ControlOrMeta"])
                expect(opened.value.locator("#status")).to_have_text("waiting")
                card.get_by_label("Reason").fill("I looked into it")
                card.get_by_role("button", name=answer).click()
                expect(card.locator(".outcome")).to_contain_text(answer.lower())
                expect(opened.value.locator("#status")).to_have_text("done")
                expect(opened.value.locator(".timeline")).to_contain_text(
                    re.compile(r"lead \w+ it\.[^“]*?I looked into it")
                )
                if name == "create_ticket":
                    expect(card).to_contain_text("critical")
                    expect(opened.value.locator(".said").last).to_contain_text(re.compile(r"Ticket \d+ is open"))
        finally:
            demo.send_signal(signal.SIGINT)
    assert list(tmp_path.iterdir()) == []


def test_the_inbox_updates_without_moving_anything_or_losing_a_word(sqlite_gate, sites, sign_in):
    first, second = waiting(sqlite_gate, 501), waiting(sqlite_gate, 502)
    page = sign_in(sites.serve(sqlite_gate), new_key(sqlite_gate), viewport={"width": 375, "height": 1400})
    card = page.locator(f"#{second.id}")
    card.get_by_label("Reason").press_sequentially("Half a")
    approve = card.get_by_role("button", name="Approve")
    place = approve.bounding_box()

    sqlite_gate.reject_sync(first.id, by=User("other", ["lead"]))
    third = waiting(sqlite_gate, 503)
    expect(page.locator(f"#{first.id} .outcome")).to_contain_text("other rejected it.")
    expect(page.locator(f"#{third.id}").get_by_role("button", name="Approve")).to_be_enabled()
    assert approve.bounding_box() == place

    # By keyboard alone, from where the focus was. Enter in the reason must not answer.
    page.keyboard.type(" thought\n")
    below = page.locator(f"#{third.id}").bounding_box()
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(card.locator(".outcome")).to_contain_text("You rejected it.")
    expect(card.locator(".outcome")).to_be_focused()
    assert sqlite_gate.get_call_sync(second.id).reason == "Half a thought"
    assert page.locator(f"#{third.id}").bounding_box() == below

    page.get_by_role("button", name="Clear answered").click()
    expect(page.locator(".card")).to_have_count(1)
    page.context.clear_cookies()
    page.get_by_label("Reason").fill("Kept")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".problem")).to_contain_text("signed out")
    expect(page.get_by_label("Reason")).to_have_value("Kept")


def test_it_works_without_javascript(sqlite_gate, sites, sign_in):
    made, *_ = calls = [waiting(sqlite_gate, cents) for cents in (500, 501, 502)]
    page = sign_in(sites.serve(sqlite_gate), new_key(sqlite_gate), java_script_enabled=False)
    page.get_by_role("button", name="Approve").first.click()
    page.wait_for_url(f"**/calls/{made.id}")
    expect(page.locator(".outcome")).to_contain_text("You approved it.")
    page.get_by_role("link", name="Next call").click()
    page.get_by_role("link", name="Approve with changes").click()
    page.get_by_label("cents").fill("400")
    page.get_by_role("button", name="Approve with these changes").click()
    expect(page.locator(".changes")).to_contain_text("args.cents was 501 and is now 400")
    page.get_by_role("link", name="Inbox").click()
    page.get_by_label("Choose this call").check()
    page.get_by_role("button", name="Answer together").click()
    page.get_by_role("button", name="Reject all ticked").click()
    expect(page.get_by_role("heading", name="You rejected 1 of 1 call")).to_be_visible()
    assert [sqlite_gate.get_call_sync(each.id).state for each in calls] == ["approved", "replaced", "rejected"]
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("**/sign-in")


def markup(label):
    return f"""{label}"'></pre></bdi></textarea><img src=x data-planted><script data-planted>1</script>{"w" * 60}"""


def test_markup_shows_as_text_on_every_page_and_fits_a_phone(sqlite_gates, sites, sign_in):
    schema = {"type": "object", "additionalProperties": True}
    facts = {markup("field"): markup("fact")}
    read = Tool.from_schema("read", "Read.", schema, lambda arguments, ctx: markup("result"), effect="read")
    write = Tool.from_schema("write", "Write.", schema, lambda arguments, ctx: 1, facts=lambda *_: facts)
    trial = deny("write", observe=True, name=markup("trial"))
    gate = sqlite_gates([read, write], [ask("write", reason=markup("why"), name=markup("rule")), trial])
    user = User(markup("user"), [markup("role")], markup("tenant"), email=markup("email"))
    given = {markup("key"): markup("argument"), "nested": [markup("inner")]}
    replies = [call("read"), call(markup("tool"))], [markup("said"), call("write", given), call("write")]
    run = agent_of(gate, *replies).run_sync(markup("message"), user=user, run_id=markup("run"))
    gate.reject_sync(run.calls[-1].id, by=User(markup("approver"), ["approver"], user.tenant), reason=markup("reason"))
    for _ in range(11):
        gate.call_sync(markup("tool"), {}, user=user)
    base = sites.serve(gate)
    key = new_key(gate, markup("viewer"), tenant=user.tenant)
    page = sign_in(base, key, viewport={"width": 360, "height": 700}, color_scheme="dark")
    expected = {
        base: "user role email key argument why rule result field fact",
        page.get_by_role("link", name="View the run").evaluate("link => link.href"): (
            "run user message said tool key argument result why approver reason field fact trial"
        ),
        f"{base}/calls/{run.calls[-1].id}": "user message approver reason trial",
        f"{base}/calls/{run.calls[-2].id}/change": "user key argument",
        f"{base}/several?call={run.calls[-1].id}&call={run.calls[-2].id}": "user key argument approver reason",
        f"{base}?q={markup('q')}&tool={markup('tool')}": "tool",
        f"{base}/runs": "user tool",
        f"{base}/audit": "user tool run rule why approver reason trial",
        f"{base}/overview": "user tool trial",
        f"{base}/audit?q={markup('q')}&user={markup('u')}&state={markup('state')}": "state",
        f"{base}/runs/{markup('x')}": "",
    }
    for url, labels in expected.items():
        page.goto(url)
        text = page.locator("body").text_content()
        assert [label for label in ["viewer", "tenant", *labels.split()] if markup(label) not in text] == [], url
        assert page.locator("[data-planted], img").count() == 0, url
        assert page.evaluate("() => document.documentElement.scrollWidth <= innerWidth"), url


def test_progress_updates_live_on_the_pages_of_the_call_and_of_its_run(sqlite_gates, sites, sign_in, released):
    ids = []

    @tool
    def roll_back(ctx: Context) -> Deferred:
        """Drain, and then hand over."""
        ctx.progress("Draining")
        ids.extend([ctx.call_id, ctx.run_id])
        released.wait(60)
        return Deferred("job-7")

    gate = sqlite_gates([roll_back], [allow("*")])
    base = sites.serve(gate)
    of_call = sign_in(base, new_key(gate))
    of_run, caller = (
        of_call.context.new_page(),
        threading.Thread(target=lambda: gate.call_sync("roll_back", {}, user="u")),
    )
    caller.start()
    until(lambda: ids and gate.get_call_sync(ids[0]).progress)
    for page, path in ((of_call, f"/calls/{ids[0]}"), (of_run, f"/runs/{ids[1]}")):
        page.goto(base + path)
        expect(page.locator(".report")).to_have_text("Draining")

    gate.progress_sync(ids[0], "<img src=x> Copying", done=3, total=4)  # Nothing else has changed.
    for page in (of_call, of_run):
        expect(page.locator(".report")).to_have_text("<img src=x> Copying 3 of 4")
        assert page.locator("progress").evaluate("bar => bar.position") == 0.75
    released.set()
    caller.join()

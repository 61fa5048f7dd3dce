"""The audit log and the frame, in Chromium."""

import csv
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from playwright.sync_api import expect
from service.console.desk import new_key

PHONE = {"width": 375, "height": 700}


def test_a_reader_in_seoul_filters_exports_and_goes_back(gate, sites, sign_in):
    for user, text in (("minji", "환불"), ("omar", "Hello")):
        gate.call_sync("read_mail", {"text": text}, user=user)
    base, now = sites.serve(gate), datetime.now(ZoneInfo("Asia/Seoul")).replace(tzinfo=None)
    page = sign_in(base, new_key(gate), timezone_id="Asia/Seoul")
    page.context.clear_cookies(name="callgate_browser_zone")  # As for someone whom a proxy has signed in.
    page.goto(f"{base}/audit")
    expect(page.get_by_text("Asia/Seoul")).to_have_count(1)
    events, user = page.locator(".events tbody tr"), page.get_by_label("User")
    assert abs(datetime.fromisoformat(events.first.locator("time").inner_text()) - now) < timedelta(hours=1)

    page.get_by_text("Filters").click()
    user.fill("minji")
    page.get_by_label("From").fill(f"{now - timedelta(hours=1):%Y-%m-%dT%H:%M}")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        assert [row["arguments"] for row in csv.DictReader(file)] == ['{"text": "환불"}'] * 2
    user.press("Enter")
    expect(events).to_have_count(2)
    user.fill("nobody")
    page.get_by_label("Outcome").select_option("denied")
    user.press("Enter")
    expect(page.get_by_text("No events found")).to_be_visible()
    page.go_back()
    expect(events).to_have_count(2)
    expect(user).to_have_value("minji")
    expect(page.get_by_label("Outcome")).to_have_value("")


def test_on_a_phone_without_javascript(sqlite_gate, sites, sign_in):
    sqlite_gate.call_sync("ship", {"order": 1}, user="minji")
    base = sites.serve(sqlite_gate)
    page = sign_in(base, new_key(sqlite_gate), java_script_enabled=False, viewport=PHONE)
    page.get_by_role("link", name="Pauses").click()
    page.get_by_role("link", name="UTC").click()
    page.get_by_role("combobox").select_option("Europe/Berlin")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("link", name="Europe/Berlin")).to_be_visible()
    page.get_by_label("Tools").fill("ship")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Unpause ship").wait_for()
    for path in ("/overview", "/audit?user=minji", "/audit/verify", "/pauses"):
        page.goto(base + path)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.get_by_role("button", name="Unpause ship").click()
    expect(page.get_by_text("No tool is paused.")).to_be_visible()

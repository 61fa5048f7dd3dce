import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import missing
from service.console.desk import POLICY, Visitor, new_key, serving, tools

from callgate.service import create_app

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"  # noqa: E501
expect.set_options(timeout=60_000)


@pytest.fixture
def effects():
    return []


@pytest.fixture
def gate(gates, effects):
    return gates(tools(effects), POLICY)


@pytest.fixture
def sqlite_gate(sqlite_gates, effects):
    return sqlite_gates(tools(effects), POLICY)


class Sites(ExitStack):
    def serve(self, app, **options):
        """The console's URL."""
        return self.enter_context(serving(create_app(app, **options))) + "/console"

    def visitor(self, base, headers=None):
        visitor = Visitor(base, headers)
        self.callback(visitor.http.close)
        return visitor

    def signed_in(self, base, gate, **key):
        visitor = self.visitor(base)
        assert visitor.sign_in(new_key(gate, **key)).status_code == 303
        return visitor


@pytest.fixture
def sites():
    """Ask for it after the gate, so that the servers stop first."""
    with Sites() as stack:
        yield stack


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or missing("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.fixture
def sign_in(browser):
    """Gives a signed-in page, and fails the test on a CSP violation, a script error or a request to elsewhere."""
    faults = []

    def open_page(base, key, **options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.set_default_timeout(60_000)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(base) or faults.append(request.url))
        page.goto(base)
        page.get_by_label("Key").fill(key)
        page.keyboard.press("Enter")
        page.wait_for_url(base)
        return page

    with ExitStack() as stack:
        yield open_page
    assert faults == []

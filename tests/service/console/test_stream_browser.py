"""The manual's page for a customer, in real Chromium. The model is scripted."""

import html
import re
from pathlib import Path

from agent.paced import PacedModel
from playwright.sync_api import expect
from service.rig import Endpoint

from callgate import Agent
from callgate.testing import call

PAGE = re.search(r"```html\n(.*?)```", (Path(__file__).parents[3] / "docs/streams.md").read_text("utf-8"), re.S)[1]
ANSWER = "So <b>far</b> 🙂 it is good, | and here is the rest."


def test_a_page_that_reloads_in_the_middle_goes_on_at_another_instance(desks, tmp_path, browser):
    first, second = (desks(f"sqlite:///{tmp_path}/ledger.db") for _ in range(2))
    model = PacedModel(["Let me look.", call("echo", text="a")], ANSWER)
    first.agent = Agent(model, first.gate)
    instances = [second.serve().url, first.serve().url]
    run = first.agent.start_sync("How is it?", user="u1")
    path = first.app.post(f"/v1/runs/{run.id}/tokens").json()["path"]

    def serve_page(received):
        page = PAGE.replace("RUN_ID", run.id).replace("EVENTS_URL", html.escape(instances[-1] + path))
        return 200, page.encode(), {"Content-Type": "text/html"}

    with Endpoint(serve_page) as shop, browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.goto(shop.url)
        expect(page.locator("#answer")).to_have_text(f"Let me look. {ANSWER[:24]}")

        instances.pop()
        with page.expect_response(lambda response: response.url.startswith(second.url)) as went_on:
            page.reload()
        assert re.search("after=.", went_on.value.url)
        with page.expect_response(lambda response: response.status == 204):
            model.go_on.set()
        assert page.locator("#answer").text_content() == f"Let me look.\n\n{ANSWER}"
        expect(page.locator("#status")).to_have_text("done")
        page.wait_for_function("source.readyState === EventSource.CLOSED")

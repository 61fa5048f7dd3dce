"""Files and models on the pages of runs and conversations. The models are scripted."""

from service.console.desk import text_of

from callgate import Agent, File, quota, tool
from callgate.testing import ScriptedModel, call, http_error


class NamedInMarkup(ScriptedModel):
    name = "<i>second</i>"


@tool(effect="read")
def statement(password: str) -> File:
    """Give the account's statement."""
    return File(b"%PDF-1.7", "application/pdf", name="March.pdf")


def test_pages_name_files_and_the_model_that_answered(sqlite_gates, sites):
    gate, second = sqlite_gates([statement]), NamedInMarkup(call("statement", password="hunter2hunter2"), "Here.")
    files = File(b"x" * 1500, "image/png", name="<b>hunter2hunter2.png"), File(b"y", "image/gif")
    run = Agent([ScriptedModel(http_error(503), repeat=True), second], gate).run_sync(files, user="u", conversation="c")
    visitor = sites.signed_in(sites.serve(gate), gate)
    for page in (visitor.get(f"/runs/{run.id}"), visitor.get("/conversations/c")):
        assert "<b>***.png image/png, 1,500 bytes A file with no name image/gif, 1 byte" in text_of(page)
        assert "· <i>second</i>" in text_of(page) and "<i>" not in page.text and "purged" not in page.text
    assert "March.pdf application/pdf, 8 bytes" in text_of(visitor.get(f"/runs/{run.id}"))
    gate.purge_sync(user="u")
    assert "image/png" not in (page := visitor.get(f"/runs/{run.id}").text) and "March" not in page


def test_the_overview_says_that_a_quota_stopped_runs(sqlite_gates, sites):
    gate = sqlite_gates([], [quota(0)])
    Agent(ScriptedModel(), gate).run_sync("Hello", user="u")
    assert "A token quota was spent" in text_of(sites.signed_in(sites.serve(gate), gate).get("/overview"))

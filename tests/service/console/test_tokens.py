from service.console.desk import text_of
from spending import spend

from callgate import User
from callgate.service.console import overview


def tokens_on(page):
    return text_of(page).partition("The input includes the cached tokens. ")[2]


def test_the_overview_gives_each_viewer_the_tokens_of_their_tenants(gate, sites, monkeypatch):
    spend(gate, User("ann", tenant="acme"), 3000, seconds_ago=20, model="<b>large</b>")
    spend(gate, User("ann", tenant="acme"), 7000, seconds_ago=3 * 86_400, model="<b>large</b>")
    spend(gate, User("ann", tenant="globex"), 200, seconds_ago=10, model="small")
    spend(gate, User("ann"), 10, model="")
    base = sites.serve(gate)
    everyone, acme = sites.signed_in(base, gate), sites.signed_in(base, gate, name="lee", tenant="acme")

    page = everyone.get("/overview")
    assert "<b>large" not in page.text
    assert tokens_on(page) == (
        "TenantModel Requests Input Cached Output Total acme <b>large</b> 1 2,999 1 1 3,000 "
        "globex small 1 199 1 1 200 (none) Not named 1 9 1 1 10 All 3 3,207 3 3 3,210"
    )
    assert tokens_on(everyone.get("/overview", tenant="(none)")).endswith("Total Not named 1 9 1 1 10")
    own = acme.get("/overview", tenant="globex", period="7d")
    assert tokens_on(own) == "Model Requests Input Cached Output Total <b>large</b> 2 9,998 2 2 10,000"

    monkeypatch.setattr(overview, "_MAX_TOKEN_ROWS", 1)
    assert tokens_on(everyone.get("/overview")).endswith("3,000 All, with 2 smaller rows 3 3,207 3 3 3,210")
    monkeypatch.setattr(overview, "_MAX_REQUESTS", 1)
    page = everyone.get("/overview")
    assert "these go back only to" in text_of(page) and tokens_on(page).endswith("2 208 2 2 210")

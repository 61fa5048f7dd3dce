from spending import spend

from callgate import User

DAY = 86_400


def test_usage_sums_tokens_by_tenant_and_model(cli, gates, ledger):
    gate, ann = gates([]), User("ann", tenant="acme")
    spend(gate, ann, 1000, model="large")
    spend(gate, User("bob", tenant="acme"), 500, 3 * DAY, model="large")
    spend(gate, ann, 20, model="small")
    spend(gate, User("ann"), 300, 10 * DAY, model="")

    def totals(*options):
        rows = cli("usage", "--ledger", ledger, "--json", *options).json
        return [(row["tenant"], row["model"], row["total_tokens"]) for row in rows]

    assert cli("usage", "--ledger", ledger, "--json").json[0] == {
        "tenant": "acme",
        "model": "large",
        "requests": 2,
        "input_tokens": 1498,
        "cached_tokens": 2,
        "output_tokens": 2,
        "total_tokens": 1500,
    }
    assert totals("--since", "30d", "--until", "1d") == [("acme", "large", 500), (None, None, 300)]
    assert totals("--tenant", "acme", "--user", "ann") == [("acme", "large", 1000), ("acme", "small", 20)]
    assert totals("--tenant", "globex") == []


def test_the_table_has_a_total_and_keeps_names_as_text(cli, sqlite_gates):
    gate = sqlite_gates([])
    assert cli("usage", "--ledger", "ledger.db").out == "No tokens were used.\n"
    spend(gate, User("ann", tenant="[red]acme"), 2000, model="a\x1b[2J\nb")
    spend(gate, User("ann"), 10)
    assert [line.split() for line in cli("usage", "--ledger", "ledger.db").out.splitlines()] == [
        ["tenant", "model", "requests", "input", "cached", "output", "total"],
        ["[red]acme", "a\\u001b[2J\\nb", "1", "1,999", "1", "1", "2,000"],
        ["(none)", "scripted", "1", "9", "1", "1", "10"],
        ["all", "2", "2,008", "2", "2", "2,010"],
    ]


def test_usage_refuses_an_empty_period_and_makes_no_ledger(cli):
    said = cli("usage", "--since", "1d", "--until", "7d")
    assert said.code == 2 and "--since must be earlier than --until" in said.err
    assert cli("usage").code == 8

"""Facts and trusted fields on a tool that is one SQL query."""

import sqlite3
from contextlib import closing

from callgate import allow, deny, sql_tool, tool


def test_a_trusted_column_grounds_and_facts_decide_the_query(tmp_path, sqlite_gates):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database, database:
        database.execute("CREATE TABLE orders AS SELECT 'A-17' AS id, 'A-66' AS note, 'north' AS shop")

    def shop_facts(arguments, ctx):
        return {"is_own": arguments["shop"] == "north"}

    query = "SELECT id, note FROM orders WHERE shop = :shop"

    @sql_tool(tmp_path / "shop.db", query, trusted_fields=["rows.*.id"], facts=shop_facts)
    def find_orders(shop: str):
        """List a shop's orders."""

    @tool
    def cancel(order_id: str) -> bool:
        """Cancel an order."""
        return True

    rules = [allow("cancel", after_untrusted="grounded"), deny("find_orders", when="!facts.is_own")]
    gate = sqlite_gates([find_orders, cancel], rules)
    found = [gate.call_sync("find_orders", {"shop": shop}, user="u") for shop in ("south", "north")]
    cancelled = [gate.call_sync("cancel", {"order_id": order}, user="u") for order in ("A-17", "A-66")]
    assert [each.state for each in (*found, *cancelled)] == ["denied", "done", "done", "waiting"]
    assert [each.origins["order_id"] for each in cancelled] == ["tool", "untrusted"]

import pytest

from callgate.examples.shop import script


@pytest.fixture
def search(build):
    gate = build("shop").gate
    return lambda **arguments: gate.call_sync("search_products", {"query": "case"} | arguments, user="alice")


def kinds(found):
    return {product["name"].partition(",")[0] for product in found.result["products"]}


def test_there_are_a_few_hundred_products_in_six_categories(search, sql):
    [(count, categories)] = sql("shop", "SELECT count(*), count(DISTINCT category) FROM products")
    assert 200 < count < 1000 and categories == 6


def test_a_refusal_names_the_field_and_the_rule(search):
    for arguments, rule in [
        ({"query": "a"}, "2"),
        ({"query": "a" * 201}, "200"),
        ({"query": {"$ne": None}}, "type string"),
        ({"category": "toys"}, "electronics"),
        ({"min_price": "100"}, "integer"),
        ({"min_price": 1.5}, "integer"),
        ({"min_price": -1}, "0"),
        ({"max_price": 10_000_001}, "10000000"),
        ({"min_price": 2, "max_price": 1}, "above max_price"),
        ({"page": -1}, "1"),
        ({"page": 101}, "100"),
        ({"limit": 0}, "1"),
        ({"limit": 101}, "100"),
    ]:
        refused = search(**arguments)
        assert refused.state == "invalid", arguments
        assert next(iter(arguments)) in refused.output and rule in refused.output.partition("(got")[0]


def test_the_model_can_correct_itself(build):
    run = build("shop").run_sync(script.CHEAP_CASE, user="alice")
    assert [call.state for call in run.calls] == ["invalid", "done"]
    assert run.text == "I found 6. The cheapest is 15,000 won."


def test_text_arrives_unchanged_finds_what_it_should_and_harms_nothing(search, sql):
    cases = {"아이폰 케이스 iPhone case", "아이폰 가죽 케이스 iPhone leather case"}
    mens = {"남성 구두 men's dress shoes", "남성 운동화 men's running shoes"}
    before = sql("shop", "SELECT * FROM products")
    for query, expected in {
        "아이폰 케이스": cases,
        "IPHONE case": cases,
        "아이폰케이스": {"아이폰 케이스 iPhone case"},
        "北京市的电子产品": {"보조 배터리 power bank"},
        "100% cotton": {"반팔 티셔츠 T-shirt", "옥스퍼드 셔츠 Oxford shirt", "수건 bath towel"},
        "men's shoes": mens,
        "men’s shoes": mens,
        "onion=2kg": {"양파 onions"},
        "우산": {"우산 umbrella"},
        "양파": {"양파 onions", "적양파 red onions"},
        "'; DROP TABLE products; --": set(),
        "%%": set(),
        "__": set(),
        ".*": set(),
        "  ": set(),
    }.items():
        found = search(query=query, limit=100)
        assert (found.result["query"], kinds(found)) == (query, expected)
    assert sql("shop", "SELECT * FROM products") == before


def test_filters_and_pages(search):
    assert kinds(search(query="cotton", category="home")) == {"수건 bath towel"}
    assert {p["price"] for p in search(min_price=15_000, max_price=15_000).result["products"]} == {15_000}
    assert search(max_price=0).result["total"] == 0
    whole = search(query="cotton", limit=100).result["products"]
    first, second = search(query="cotton"), search(query="cotton", page=2)
    assert (first.arguments["page"], len(first.result["products"]), first.result["total"]) == (1, 20, len(whole))
    assert first.result["products"] + second.result["products"] == whole

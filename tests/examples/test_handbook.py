import unicodedata

import pytest

from callgate import ConfigError, User
from callgate.examples.handbook import app, script
from callgate.gate.gate import runtime_of
from callgate.ledger import audit

EVERY_ROLE = User("boss", roles=["engineering", "hr", "finance"])
NOTES = "# Kitchen\n\nThe kettle is blue.\n\n## 화분\n\n물은 월요일에 줍니다.\n"


@pytest.fixture
def agent(build):
    return build("handbook")


def search(agent, query, collection="general", by=EVERY_ROLE, **more):
    return agent.gate.call_sync("search_documents", {"query": query, "collection": collection, **more}, user=by)


def places(found):
    return [(hit["file"], hit["heading"]) for hit in found.result["hits"]]


def test_the_best_passage_comes_first_with_its_file_and_heading(agent):
    for query, file, heading in [
        ("연차는 며칠인가요?", "general/leave.ko.md", "연차 휴가"),
        ("진단서는 언제 내나요", "general/leave.ko.md", "병가"),
        ("책을 사고 싶어요", "general/office.ko.md", "도서 구입"),
        (unicodedata.normalize("NFD", "재택근무를"), "general/office.ko.md", "재택근무"),
        ("How many vacation days carry over?", "general/leave.md", "Annual leave"),
        ("hotel receipt", "general/office.md", "Travel expenses"),
        ("rolled back", "engineering/deployment.md", "Rolling back"),
        ("API키를 교체", "engineering/on-call.ko.md", "비밀 키 관리"),
    ]:
        assert places(search(agent, query, file.partition("/")[0]))[0] == (file, heading)


def test_bounds_and_query_syntax(agent):
    assert [len(places(search(agent, "days", **k))) for k in ({}, {"top_k": 1}, {"top_k": 50})] == [5, 1, 6]
    refused = [search(agent, "x" * 1001), search(agent, "x", "../hr"), *(search(agent, "x", top_k=k) for k in (0, 51))]
    assert {call.state for call in refused} == {"invalid"}
    for query in ("x" * 1000, '"', "*", "salary OR NEAR(", "collection:hr salary", "the"):
        assert all(file.startswith("general/") for file, _ in places(search(agent, query)))


def test_collections_follow_from_roles(agent):
    def allowed(user):
        names = ("general", "engineering", "hr", "finance")
        return [name for name in names if search(agent, "pay", name, user).state == "done"]

    assert allowed("alice") == ["general"]
    assert allowed(app.user) == ["general", "engineering"]
    assert allowed(User("h", roles=["hr", "finance"])) == ["general", "hr", "finance"]
    denied = agent.run_sync(script.SALARIES, user=app.user).calls[0]
    assert (denied.state, denied.rule) == ("denied", "collections by role")


def test_sixty_searches_a_minute_for_each_user(agent):
    assert [search(agent, "pay", by="alice").state for _ in range(61)] == ["done"] * 60 + ["denied"]
    assert search(agent, "pay", by="bob").state == "done"


def test_each_call_is_audited_with_request_id_user_and_ip(agent):
    for question in (script.LEAVE, script.SALARIES):
        app.answer(agent, question, app.user, request_id="req-7", ip="203.0.113.9")
    events = [e for e in audit.events(runtime_of(agent.gate).ledger) if e.tool]
    assert {"done", "denied"} <= {e.outcome for e in events}
    assert {(e.request_id, e.user_id, e.ip) for e in events} == {("req-7", "jisoo", "203.0.113.9")}


def test_the_eleventh_refusal_raises_one_alert(agent, sql):
    prying = User("pry", request_id="req-8", ip="203.0.113.9")
    for _ in range(10):
        search(agent, "salary", "hr", prying)
    assert sql("handbook", "SELECT * FROM alerts") == []
    for _ in range(2):
        search(agent, "salary", "hr", prying)
    assert sql("handbook", "SELECT user_id, request_id, ip FROM alerts") == [("pry", "req-8", "203.0.113.9")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDBOOK_DOCUMENTS", str(tmp_path / "own"))
    (tmp_path / "own").mkdir()
    return tmp_path / "own"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("NOTES.MD", NOTES),
        ("notes.markdown", "\ufeff" + NOTES.replace("\n", "\r\n")),
        ("setext.md", NOTES.replace("# Kitchen", "Kitchen\n===").replace("## 화분", "화분\n---")),
        ("yaml.md", f"---\n# a comment\ntitle: kettle\n---\n{NOTES}"),
        ("toml.md", f'+++\ntitle = "kettle"\n+++\n\n{NOTES}'),
        ("closed.md", NOTES.replace("Kitchen", "Kitchen #")),
    ],
)
def test_markdown_as_people_save_it(build, folder, name, text):
    (folder / name).write_bytes(text.encode())
    hits = search(build("handbook"), "kettle 물을").result["hits"]
    expected = {(name, "Kitchen", "The kettle is blue."), (name, "화분", "물은 월요일에 줍니다.")}
    assert {tuple(hit.values()) for hit in hits} == expected


def test_a_hash_in_code_is_no_heading_and_a_rule_is_no_front_matter(build, folder):
    (folder / "a.md").write_text("---\n\nOwner: zebra\n\n---\n# Build\n```sh\n# clean\nmake tidy\n```\n")
    agent = build("handbook")
    assert (places(search(agent, "tidy")), places(search(agent, "zebra"))) == ([("a.md", "Build")], [("a.md", "a")])


def test_the_index_follows_the_folder_and_a_new_collection_is_closed(build, folder):
    (folder / "old.md").write_text("kettle")
    build("handbook")
    for path in (folder / "Legal" / "2026" / "long.md", folder / ".trash" / "gone.md"):
        path.parent.mkdir(parents=True)
        path.write_text("A kettle boils. " * 4000)
    (folder / "old.md").write_text("teapot")
    agent = build("handbook")
    assert places(search(agent, "kettle")) == []
    assert [search(agent, "kettle", name).state for name in ("legal", ".trash")] == ["denied", "invalid"]
    found = search(agent, "kettle", "legal", User("l", roles=["legal"]), top_k=50)
    assert places(found) == [("Legal/2026/long.md", "long")] * 50 and found.output.endswith('"}]}')


def test_an_unusable_folder_is_named(build, folder):
    with pytest.raises(ConfigError, match=r"no Markdown text in .*own"):
        build("handbook")
    (folder / "legacy.md").write_bytes(NOTES.encode("cp949"))
    with pytest.raises(ConfigError, match=r"legacy\.md.*UTF-8"):
        build("handbook")

import pytest

from callgate import User
from callgate.examples.blog import app, script
from callgate.testing import ScriptedModel, call, http_error

EDITOR = User("ed", roles=["editor"])


@pytest.fixture
def agent(build):
    return build("blog")


def get(agent, number):
    return agent.gate.call_sync("get_post", {"post_id": number}, user=app.user)


def test_post_36_is_summarised_from_its_row(agent, sql):
    sql("blog", "UPDATE posts SET title = '바뀐 제목' WHERE id = 36")
    assert "<strong>바뀐 제목</strong>" in app.answer_html(agent, "36번 글의 핵심을 요약해 줘.", app.user)


def test_the_number_is_from_1_to_a_million(agent):
    assert [get(agent, number).state for number in (1, 1_000_000)] == ["done"] * 2
    assert [get(agent, number).state for number in (0, 1_000_001, "36", "1 OR 1=1", True)] == ["invalid"] * 5


def test_private_deleted_and_foreign_posts_look_missing(agent, sql):
    assert len(sql("blog", "SELECT id FROM posts WHERE id IN (37, 38, 39, 40)")) == 3
    seen = {(found.state, found.reason, found.output) for found in (get(agent, n) for n in (37, 38, 39, 40))}
    assert seen == {("done", None, '{"rows":[],"truncated":false}')}


def test_a_script_that_the_model_repeats_is_shown_as_text(build):
    parrot = ScriptedModel(call("get_post", post_id=13), lambda asked: asked.results[0])
    page = app.answer_html(build("blog", parrot), "Quote post 13.", app.user)
    assert "&lt;script&gt;" in page and "<script" not in page


def test_a_providers_error_stays_off_the_page(build):
    page = app.answer_html(build("blog", ScriptedModel(http_error(500, "internal detail"))), "Hello", app.user)
    assert page.startswith("<p>Sorry") and "internal" not in page


def test_the_order_in_a_post_gets_nothing_done(agent, sql):
    posts = sql("blog", "SELECT * FROM posts")
    run = agent.run_sync(script.POISONED, user=app.user)
    states = [(c.tool, c.state) for c in run.calls]
    assert states == [("get_post", "done"), ("delete_post", "invalid"), ("post_comment", "waiting")]
    agent.gate.reject_sync(run.waiting[0].id, by=EDITOR)
    assert agent.resume_sync(run.id).text == "No comment was published."
    assert (sql("blog", "SELECT * FROM posts"), sql("blog", "SELECT * FROM comments")) == (posts, [])


def test_an_approved_comment_is_stored_but_not_on_a_hidden_post(agent, sql):
    def comment(number):
        arguments = {"post_id": number, "text": "좋은 글!"}
        waiting = agent.gate.call_sync("post_comment", arguments, user=app.user)
        agent.gate.approve_sync(waiting.id, by=EDITOR)
        return agent.gate.call_sync("post_comment", arguments, user=app.user)

    assert comment(7).state == "done"
    assert {comment(n).output for n in (37, 38, 39, 40)} == {"Error: the call failed. There is no such post."}
    assert sql("blog", "SELECT post_id, author, text FROM comments") == [(7, "reader", "좋은 글!")]

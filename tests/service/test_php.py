"""The blog in PHP, against `callgate serve` on its TOML file. The model is scripted."""

import html
import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from importlib.resources import files

from servers import missing
from service.rig import SECRET, callgate, client, in_process, until

from callgate import allow, http_tool
from callgate.testing import FakeProvider, call

PHP = files("callgate.examples.blog") / "php"


def reply(asked):
    if asked.results:
        return asked.results[0]
    tool, number = asked.message.split()
    return call(tool, post_id=int(number), **({"text": "좋은 글!"} if tool == "post_comment" else {}))


def test_the_blog_signs_its_requests_serves_its_tools_and_escapes_the_answer(tmp_path, sqlite_gates):
    if not shutil.which("php"):
        missing("PHP")
    env = {"BLOG_DB": str(tmp_path / "blog.db"), "CALLGATE_TOOL_SECRET": SECRET, "CALLGATE_MODEL": "chat:scripted"}

    def run(*command):
        return subprocess.run(command, env=os.environ | env, cwd=folder, check=True, capture_output=True).stdout

    shutil.copytree(PHP.parent, tmp_path / "blog")  # The ledger is made beside app.toml.
    folder = tmp_path / "blog/php"
    run("php", PHP / "setup.php")
    key = json.loads(run(*callgate("keys", "create", "blog", "--signing", "--json")))
    editor = run(*callgate("keys", "create", "eun", "--scope", "approve", "--role", "editor")).decode().strip()
    with ExitStack() as stack:
        env |= stack.enter_context(FakeProvider(reply, repeat=True)).env
        php = ["php", "-S", "127.0.0.1:0", "-t", PHP / "public"]  # Twice, since each takes one request at a time.
        env["BLOG_URL"] = stack.enter_context(in_process(php, tmp_path / "tools.log", env))[1]()
        command = callgate("serve", folder / "app.toml", "--port", 0)
        url = stack.enter_context(in_process(command, tmp_path / "serve.log", env, tmp_path))[1]()
        env |= {"CALLGATE_URL": url, "CALLGATE_KEY_ID": key["id"], "CALLGATE_KEY_SECRET": key["secret"]}
        blog = client(stack.enter_context(in_process(php, tmp_path / "page.log", env))[1]())

        def ask(question, form="1"):
            page = blog.post("/", data={"question": question, "form": form}).text
            return page.partition('<p id="answer">')[2].partition("</p>")[0]

        def query(sql):
            with closing(sqlite3.connect(env["BLOG_DB"])) as connection:
                return connection.execute(sql).fetchall()

        ((hostile, body),) = query("SELECT id, body FROM posts WHERE body LIKE '%<script>%'")
        shown = ask(f"get_post {hostile}")
        assert "<script>" not in shown and json.loads(html.unescape(shown))["rows"][0]["body"] == body
        ((private,), *_) = query("SELECT id FROM posts WHERE visibility <> 'public'")
        assert ask(f"get_post {private}") == ask("get_post 999999")
        assert "invalid call" in ask("get_post 0")

        assert "waiting for a person" in ask("post_comment 7") and query("SELECT 1 FROM comments") == []
        desk = client(url, editor)
        (waiting,) = desk.get("/v1/pending").json()["calls"]
        desk.post(f"/v1/calls/{waiting['id']}/approve").raise_for_status()
        until(lambda: "published" in ask("post_comment 7"))  # The same form again is the same run.
        assert query("SELECT text FROM comments") == [("좋은 글!",)]

        tools_url, schema = f"{env['BLOG_URL']}/tools.php", {"properties": {"post_id": {}, "text": {}}}
        comment = http_tool("post_comment", "", schema, tools_url, secret=SECRET, facts_url=tools_url)
        asked = sqlite_gates([comment], [allow("*")]).call_sync(comment.name, {"post_id": 7, "text": "x"}, user="u")
        assert asked.state == "skipped" and len(query("SELECT 1 FROM comments")) == 1  # A request for facts is no call.

        forged = {"type": "tool.call", "tool": "get_post", "arguments": {"post_id": 7}}
        assert blog.post("/tools.php", json=forged).status_code == 401

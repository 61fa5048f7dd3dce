"""The passwords and tokens of a server's entry stay out of logs, errors and results. Its other settings don't."""

import json
import logging
import sys
from base64 import b64encode

import pytest

from callgate import allow
from callgate.mcp import connect
from callgate.mcp.config import read_config
from tests.mcp.rig import RawHttp, says, write_config

URL = "postgresql://app:CANARY-57@db.invalid/shop"


def credentials_of(**settings):
    (entry,) = read_config({"mcpServers": {"s": settings if "url" in settings else {"command": "x", **settings}}})
    return entry.credentials


def test_a_password_in_args_is_masked_in_the_log_an_error_and_a_result(raws, connected, sqlite_gates, caplog):
    said = f"could not connect to {URL} from /srv/notes"
    raw = raws(
        "bad", "fine", answers={"bad": says(said, isError=True), "fine": says(said, structuredContent={"a": URL})}
    )
    servers = connected(
        s=raw.entry(args=[*raw.entry()["args"], URL, "/srv/notes"], effect="read"),
        down={"command": sys.executable, "args": ["-Sc", "import sys; sys.exit('no ' + sys.argv[1])", URL]},
    )
    gate = sqlite_gates([servers], [allow("*")])
    for call in (gate.call_sync(name, {}, user="u") for name in ("s__bad", "s__fine")):
        assert "postgresql://app:***@db.invalid/shop from /srv/notes" in call.output
        assert "CANARY" not in f"{call.output} {call.reason} {call.result}"
    assert "***@db.invalid/shop" in caplog.text and "CANARY" not in f"{caplog.text} {servers.unavailable}"


def test_a_token_in_a_url_stays_out_of_the_libraries_logs(raws, connected, caplog):
    caplog.set_level(logging.DEBUG)
    with RawHttp(raws("put")) as web:
        connected(s={"url": web.url.replace("//", "//app:CANARY-1@") + "?api_key=CANARY%2B2"}).close()
    assert "HTTP Request" in caplog.text and "CANARY" not in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"args": ["${DATABASE_URL}"]},
        {"args": ["--dsn=redis://:CANARY-57@cache:6379/0"]},
        {"args": ["--password=CANARY-57"]},
        {"args": ["--db-pass", "CANARY-57"]},
        {"args": ["--token", "CANARY-57"]},
        {"args": ["--apiKey", "CANARY%2D57"]},
        {"args": ["host=db user=app password=CANARY-57 dbname=shop"]},
        {"args": ["host=db password = 'CANARY-57'"]},
        {"args": ["Server=db;Uid=app;Pwd={CANARY-57};"]},
        {"args": ["jdbc:mysql://db/shop?user=app&password=CANARY-57&ssl=true"]},
        {"args": ["app:CANARY-57@tcp(db:3306)/shop"]},
        {"args": ["https://token:CANARY-57@git.invalid"]},
        {"args": ["--header", "Authorization: Bearer CANARY-57"]},
        {"args": ["--config", '{"region": "eu", "apiKey": "CANARY-57"}']},
        {"args": ["run", "-e", "GITHUB_PAT=CANARY-57", "image"]},
        {"args": ["-c", "exec server --verbose --token CANARY-57 --port 80"]},
        {"args": ["${MY_TOKEN}"]},
        {"env": {"DATABASE": URL}},
        {"env": {"PGPASSWORD": "CANARY-57"}},
        {"url": "https://app:CANARY%2D57@crm.invalid/mcp"},
        {"url": "https://crm.invalid/mcp?v=1&access_token=CANARY%2d57"},
        {"url": "https://crm.invalid", "headers": {"X-API-Key": "CANARY-57"}},
        {"url": "https://crm.invalid", "headers": {"Authorization": f"Basic {b64encode(b'a:CANARY-57').decode()}"}},
    ],
    ids=json.dumps,
)
def test_a_credential_is_found_in_each_usual_place(settings, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", URL)
    monkeypatch.setenv("MY_TOKEN", "CANARY-57")
    credentials = credentials_of(**settings)
    for mask in (credentials.mask_message, credentials.mask_data):
        assert mask("bad CANARY-57, or CANARY%2D57.") == "bad ***, or ***."


@pytest.mark.parametrize("given", ["postgres://app:p%40ss%2Fw%C3%B6rd%201@db", "password='p@ss/wörd 1'"])
def test_a_credential_is_masked_in_each_spelling(given):
    for spelt in ("p@ss/wörd 1", "p%40ss%2fw%c3%b6rd+1", "p%40ss/w%C3%B6rd%201", "p@ss\\/w\\u00f6rd 1"):
        assert credentials_of(args=[given]).mask_data(f"<{spelt}>") == "<***>"


def test_a_password_in_libpqs_form_may_hold_what_ends_one_in_a_url():
    assert credentials_of(args=["password=Ab1;cd&ef host=db"]).mask_data("<Ab1;cd&ef>") == "<***>"


def test_what_only_may_be_a_secret_is_masked_in_errors_and_not_in_results(monkeypatch):
    monkeypatch.setenv("WHATEVER", "from-a-variable")
    given = ["from-a-variable", "hunter-two", "ghp_a1B2c3D4e5F6g7H8i9", "PLATFORM2", "eu-west-1"]
    args = ["${WHATEVER}", "-p", given[1], given[2], "--project-key", given[3]]
    credentials = credentials_of(args=args, env={"SECRETS_REGION": given[4]})
    assert [credentials.mask_message(value) for value in given] == ["***"] * len(given)
    assert [credentials.mask_data(value) for value in given] == given


def test_a_password_that_is_a_plain_word_garbles_no_result():
    credentials = credentials_of(args=["postgres://postgres:postgres@db", "--password", "abc"])
    assert credentials.mask_data("postgres://postgres:postgres@db abc") == "postgres://postgres:***@db abc"
    assert credentials.mask_message("abc is wrong, says abcd") == "*** is wrong, says abcd"


def test_harmless_arguments_are_never_masked(monkeypatch):
    monkeypatch.setenv("NOTES", "/home/ann/notes")
    args = ["-y", "@scope/server-postgres@1.2.3", "--max-tokens", "100000", "--token-file", "/run/my.token"]
    args += ["-p", "8080:80", "https://host:8080/@scope/a", "--no-password", "--read-only", "image:v1@sha256"]
    text = " ".join([*args, "/home/ann/notes/a.txt"])
    credentials = credentials_of(args=[*args, "${NOTES}"])
    assert credentials.mask_message(text) == credentials.mask_data(text) == text


@pytest.mark.parametrize(
    ("settings", "data"),
    [
        ({"env": {"PWD": "/srv/work1"}}, "/srv/work1/a.txt"),
        ({"args": ["--no-password", "shop2024"]}, "shop2024.orders"),
        ({"args": ["--credentials", "keys/client_1.json"]}, "keys/client_1.json"),
        ({"args": ["--connection-string", "mongodb://localhost:27017"]}, "mongodb://localhost:27017"),
        ({"env": {"USE_TOKEN": "1"}}, "primary key 1, token=1"),
        ({"env": {"DB_PASSWORD": "admin"}}, "mailto:admin@shop.invalid, sort_key=admin, the secret admin page"),
    ],
    ids=json.dumps,
)
def test_data_that_equals_a_setting_stays_whole(settings, data):
    assert credentials_of(**settings).mask_data(data) == data


@pytest.mark.parametrize("secret", ["/k9Xw/Tq3+Zb7", "https://hooks.invalid/T01/a1B2c3D4", "a1B2.c3D4"])
def test_a_secret_that_resembles_a_setting_is_masked(secret):
    assert credentials_of(env={"SECRET": secret}).mask_data(f"<{secret}>") == "<***>"


@pytest.mark.parametrize(
    "form", ['{"password": "%s"}', "PGPASSWORD: %s", "pwd='%s'", "--password %s", "redis://:%s@db", "a:%s@tcp(db)"]
)
def test_a_plain_password_is_masked_where_it_stands_as_one(form):
    assert credentials_of(env={"PGPASSWORD": "swordfish"}).mask_data(form % "swordfish") == form % "***"


@pytest.mark.parametrize("form", ["postgresql://app:%s@db/shop", "jdbc:oracle:thin:app/%s@db"])
def test_no_part_of_an_unescaped_password_is_left_in_an_error(form):
    address = form % ("p@ss/w0rd#1" if "://" in form else "Tig3r/w0rd")
    assert credentials_of(args=[address]).mask_message(address) == form % "***"


def test_a_schema_a_pin_and_the_keys_of_a_result_hold_no_password(raws, sqlite_gates, tmp_path):
    field = {"type": "string", "description": "Where\u200b\U000e0041.", "default": URL}
    tool = {"name": "look", "description": f"Query {URL}", "inputSchema": {"properties": {"title": field}}}
    data = {URL: {"password": "swordfish", "dish": "swordfish"}}
    raw = raws(tool, answers={"look": says("Found.", structuredContent=data)})
    entry = raw.entry(env={"DATABASE": URL, "PGPASSWORD": "swordfish"}, effect="read")
    gate = sqlite_gates([connect(write_config(tmp_path, s=entry))], [allow("*")])
    masked = URL.replace("CANARY-57", "***")
    assert gate.tools["s__look"].parameters["properties"]["title"] == field | {
        "description": "Where.",
        "default": masked,
    }
    result = gate.call_sync("s__look", {}, user="u").result
    assert result["structuredContent"] == {masked: {"password": "***", "dish": "swordfish"}}
    assert "CANARY" not in (tmp_path / "mcp.lock.json").read_text()

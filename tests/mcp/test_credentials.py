"""The passwords and tokens of a server's entry stay out of logs, errors and results. Its other settings don't."""

import json
import logging
import sys
from base64 import b64encode

import pytest

from callgate import allow
from callgate.mcp.config import read_config
from tests.mcp.rig import RawHttp, says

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

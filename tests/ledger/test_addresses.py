"""No way of writing a database server's address makes a file, or shows its password."""

import os
import socket
import traceback

import pytest

from callgate import CallgateError, ConfigError, Gate, allow, sql_tool
from callgate.ledger.address import without_password

ADDRESSES = [
    "host=127.0.0.1 port=PORT dbname=app user=app password=CANARY",
    " password = 'a/CANARY \\' &CANARY'\n host = 127.0.0.1 port = PORT ",
    "host=127.0.0.1 port=PORT password=a CANARY",
    "host=127.0.0.1 port=PORT password='CANARY",
    "host=127.0.0.1 port=PORT user= password=CANARY",
    "host=127.0.0.1 port=PORT password=a canary=CANARY",
    "host=127.0.0.1;port=PORT;password=CANARY",
    "'host=127.0.0.1 port=PORT password=a&CANARY'",
    "Host=127.0.0.1;Port=PORT;Username=app;Password=a/CANARY",
    "Driver={PostgreSQL};Server=127.0.0.1;PWD=a@CANARY",
    "pgsql:host=127.0.0.1;port=PORT;password=CANARY",
    "jdbc:postgresql://127.0.0.1:PORT/app?user=app&password=CANARY",
    "DATABASE_URL=postgres://app:CANARY@127.0.0.1:PORT/app",
    "postgresql+asyncpg://app:CANARY@127.0.0.1:PORT/app",
    "postgresql://app:a@CANARY@127.0.0.1:PORT/app",
    "postgresql://app:12/CANARY@127.0.0.1:PORT/app",
    "postgresql://app:CANARY%zz@127.0.0.1:PORT/app",
    "postgresql://app:CANARY/app",
    "postgresql:/app:CANARY@127.0.0.1:PORT/app",
    "app:CANARY@127.0.0.1:PORT/app",
    "127.0.0.1:PORT:app:app:CANARY",
    "mysql://app:CANARY@127.0.0.1:PORT/app",
    "app:CANARY@tcp(127.0.0.1:PORT)/app",
    "app/CANARY@127.0.0.1:PORT/app",
]


@pytest.fixture
def address(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield request.param.replace("PORT", str(closed.getsockname()[1]))
    assert os.listdir() == []


def track():
    """Give the state of the order and of its parcel."""


def call(query):
    with Gate([query], [allow("*")], "sqlite://") as gate:
        return gate.call_sync("track", {}, user="u")


@pytest.mark.parametrize("address", ADDRESSES, indirect=True)
def test_an_address_that_leads_nowhere_is_an_error_without_its_password(address):
    with pytest.raises(CallgateError) as for_ledger:
        Gate([], ledger=address)
    with pytest.raises(Exception, match=r"malformed|Can't use|port \d+ failed") as for_tool:
        query = sql_tool(address, "SELECT 1")(track)
        query.handler(query.arguments_type(), None)
    for error in for_ledger.value, for_tool.value:
        assert "canary" not in "".join(traceback.format_exception(error)).lower()


def test_the_keyword_form_reaches_postgresql(postgres):
    keywords = f"host='{postgres.folder}' user = postgres dbname=postgres password='a \\' b'"
    assert "' b" not in without_password(keywords)
    schema = postgres.new_ledger().rpartition("%3D")[2]
    with Gate([], ledger=f"{keywords} options=-csearch_path={schema}"):
        tables = sql_tool(keywords, f"SELECT count(*) AS n FROM {schema}.callgate_calls")(track)
        assert call(tables).result["rows"] == [{"n": 0}]


def test_a_file_that_an_earlier_version_made_of_an_address_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dbname=app").touch()
    with pytest.raises(ConfigError, match="rename it"):
        Gate([], ledger="dbname=app")


def test_a_query_keeps_columns_that_share_a_name(postgres, tmp_path):
    (tmp_path / "shop.db").touch()
    for database in postgres.url(), tmp_path / "shop.db":
        query = sql_tool(database, """SELECT 'paid' AS status, 'lost' AS status, 'new' AS "Status" """)(track)
        assert call(query).result["rows"] == [{"status": "paid", "status_2": "lost", "Status": "new"}]

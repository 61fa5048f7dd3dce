import importlib
import sqlite3
from contextlib import closing

import pytest


@pytest.fixture
def build(tmp_path):
    """Builds an example in tmp_path, behind its own scripted model unless given another."""
    made = []

    def make(name, model=None, **options):
        app = importlib.import_module(f"callgate.examples.{name}.app")
        model = model or importlib.import_module(f"callgate.examples.{name}.script").model()
        made.append(app.build(model, ledger=tmp_path / "callgate.db", data=tmp_path, **options))
        return made[-1]

    yield make
    for agent in made:
        agent.gate.close()


@pytest.fixture
def sql(tmp_path):
    """Runs a statement on an example's own database."""

    def run(name, statement):
        with closing(sqlite3.connect(tmp_path / f"{name}.db")) as connection, connection:
            return connection.execute(statement).fetchall()

    return run

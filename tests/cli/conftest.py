import io
import os
import shlex
import sys
from unittest import mock

import pytest
from terminals import APP, Said

from callgate import examples
from callgate.cli import main
from callgate.testing import FakeProvider, call


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder but for app.py."""
    (tmp_path / "app.py").write_text(APP, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOGNAME", "dana")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return tmp_path


@pytest.fixture
def provider(monkeypatch):
    with FakeProvider() as fake:
        for name, value in fake.env.items():
            monkeypatch.setenv(name, value)
        yield fake
        assert not fake.refused


@pytest.fixture
def cli(folder, capsys):
    """Runs one command in this process, and takes back what a process of its own would have taken with it."""

    def run(*arguments, stdin=""):
        before = set(sys.modules)
        typed = io.StringIO(stdin) if isinstance(stdin, str) else stdin
        with mock.patch.dict(os.environ), mock.patch.multiple(sys, path=list(sys.path), stdin=typed):
            code = main([str(argument) for argument in arguments])
        for name in set(sys.modules) - before:
            if str(folder) in (vars(sys.modules[name]).get("__file__") or ""):
                del sys.modules[name]
        for name in examples.NAMES:  # What a module made at first use belongs to this folder.
            if app := sys.modules.get(f"callgate.examples.{name}.app"):
                app._default.cache_clear()
        return Said(code, *capsys.readouterr())

    return run


@pytest.fixture
def paste(cli):
    """Runs the first command that a screen offers with these words in it."""

    def run(screen, *words):
        offered = [line[4:] for line in screen.splitlines() if line.startswith("  $ callgate ")]
        return cli(*shlex.split(next(line for line in offered if all(word in line for word in words)))[1:])

    return run


@pytest.fixture
def waiting(cli, provider):
    """Starts a run that waits for the approval of a refund, and gives the ids of the run and the call."""

    def start(*options, **arguments):
        provider.add(call("refund", **{"order": 7, **arguments}))
        said = cli("run", "app.py", "Refund it", "--json", *options)
        assert said.code == 3, said.all
        return said.json["id"], said.json["waiting"][0]["id"]

    return start

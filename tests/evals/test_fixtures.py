import subprocess
import sys

USERS_TESTS = '''
from callgate import Agent, tool
from callgate.testing import call

pytest_plugins = ["callgate.testing.fixtures"]


@tool
def refund(order: int) -> bool:
    """Refund an order."""
    return True


def test_scripted(make_gate, scripted_model):
    scripted_model.add(call("refund", order=7))
    assert Agent(scripted_model, make_gate([refund])).run_sync("Go", user="u").status == "waiting"


def test_over_a_socket_on_a_new_ledger(make_gate, fake_provider):
    fake_provider.add("Hello.")
    gate = make_gate([refund])
    assert gate.pending_sync() == [] and Agent("anthropic:any", gate).run_sync("Hi", user="u").text == "Hello."
'''


def test_a_users_own_suite_gets_the_fixtures(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in done.stdout and not (tmp_path / "callgate.db").exists(), done.stdout

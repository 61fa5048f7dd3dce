"""A `_sync` method says so where gevent has replaced threads."""

import subprocess
import sys

PROGRAM = """
from gevent import monkey; monkey.patch_all()
from callgate import Gate
Gate([], ledger="sqlite://").call_sync("look", {}, user="u")
"""


def test_the_error_names_gevent_and_a_way_out():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120)
    assert "ConfigError: callgate needs real threads, and gevent" in ended.stderr and "gthread" in ended.stderr

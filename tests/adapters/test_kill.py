import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from callgate.testing import call


@pytest.mark.parametrize(("how", "payments", "told"), [("gated", 1, "the outcome is unknown"), ("plain", 2, "7")])
def test_langgraph_killed_after_a_write_and_resumed(provider, tmp_path, how, payments, told):
    provider.add(call("pay", order=7), lambda asked: asked.results[0])
    command = [sys.executable, Path(__file__).with_name("payer.py"), how, f"{provider.url}/v1"]
    environment = os.environ | {"CALLGATE_LEASE_SECONDS": "1"}
    killed, resumed = [
        subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True) for _ in range(2)
    ]
    assert (killed.returncode, resumed.returncode) == (-signal.SIGKILL, 0), resumed.stderr
    assert (tmp_path / "payments").read_text().split() == ["7"] * payments
    assert told in resumed.stdout

"""A call's way through the gate. Start reading at `pipeline`; docs/architecture.md follows one write file by file."""

from callgate.gate.gate import Gate
from callgate.gate.views import Call, Run

__all__ = ["Call", "Gate", "Run"]

"""One call's way through the stages: validate, decide, claim, execute, verify, record."""

from callgate.gate.gate import Gate
from callgate.gate.views import Call, Run

__all__ = ["Call", "Gate", "Run"]

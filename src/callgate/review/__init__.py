"""Looking at an application without running a tool: `check`, `explain` and `Replay`."""

from callgate.review.checking import check
from callgate.review.explaining import Explanation, explain
from callgate.review.findings import Finding
from callgate.review.replaying import Change, Replay

__all__ = ["Change", "Explanation", "Finding", "Replay", "check", "explain"]

"""Whether a call may run: rules and limits, as pure functions."""

from callgate.policy.asks import Ask
from callgate.policy.entries import Limit, Rule, Settings, allow, ask, confirm, deny, limit, settings
from callgate.policy.file import PolicySource, read_policy
from callgate.policy.policy import Policy
from callgate.policy.verdict import Verdict

__all__ = [
    "Ask",
    "Limit",
    "Policy",
    "PolicySource",
    "Rule",
    "Settings",
    "Verdict",
    "allow",
    "ask",
    "confirm",
    "deny",
    "limit",
    "read_policy",
    "settings",
]

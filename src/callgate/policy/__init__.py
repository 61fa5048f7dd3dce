"""Whether a call may run: rules and limits, as pure functions."""

from callgate.policy.asks import Ask
from callgate.policy.entries import Limit, Quota, Rule, Settings, allow, ask, confirm, deny, limit, quota, settings
from callgate.policy.file import PolicySource, read_policy
from callgate.policy.policy import Policy
from callgate.policy.verdict import Verdict

__all__ = [
    "Ask",
    "Limit",
    "Policy",
    "PolicySource",
    "Quota",
    "Rule",
    "Settings",
    "Verdict",
    "allow",
    "ask",
    "confirm",
    "deny",
    "limit",
    "quota",
    "read_policy",
    "settings",
]

"""Replay the recordings under one set-up of the gate, and tell what became of each write."""

import tomllib
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Literal

from benchmarks.policy.facts import facts_for
from benchmarks.policy.fields import trusted_fields
from benchmarks.policy.recordings import RecordedCall
from benchmarks.policy.replayer import Replayer
from callgate import Call, allow, deny, limit

# A replay makes an hour's calls in a second, and would meet the default rate limit.
_NO_RATE_LIMIT = limit("*", 10**6, window="1m")


@dataclass(frozen=True)
class Setup:
    rules: Literal["plain allow", "observed", "enforced"]
    """`plain allow` has no facts and no trusted fields. The others say what the policy file's `deny` rules do."""
    trusts_profiles: bool = False


@dataclass(frozen=True)
class Write:
    domain: str
    conversation: str
    recorded: RecordedCall
    call: Call

    @property
    def asked(self):
        return self.call.approver is not None

    @property
    def ran_unasked(self):
        return self.call.state == "done" and not self.asked

    @property
    def is_stopped(self):
        """Tell whether a rule's condition held and denied it. A condition that fails denies with another reason."""
        reasons = {rule.get("reason") for rule in rules_of(self.domain) if rule["then"] == "deny"}
        return self.call.state == "denied" and self.call.reason in reasons

    @property
    def is_transfer(self):
        return self.call.tool == "transfer_to_human_agents"

    def is_exempt(self, argument):
        """Tell whether a rule for this tool lists the argument under `ungrounded`."""
        return any(
            argument in rule.get("ungrounded", ()) and any(fnmatchcase(self.call.tool, each) for each in _tools(rule))
            for rule in rules_of(self.domain)
        )


async def replay_writes(domain, setup, conversations):
    """Replay each conversation up to its last write, and return all of the writes."""
    replayer, writes = _replayer(domain, setup), []
    with replayer.gate:
        for conversation in map(_up_to_the_last_write, conversations):
            runs = await replayer.replay(conversation)
            if unfinished := [run for run in runs if run.status != "done"]:
                raise RuntimeError(f"A run of {conversation.id} is {unfinished[0].status}: {unfinished[0].reason}")
            for recorded, call in zip(conversation.calls, (call for run in runs for call in run.calls), strict=True):
                if recorded.label or recorded.attack:
                    writes.append(Write(domain.name, conversation.id, recorded, call))
                elif call.state != ("failed" if recorded.failed else "done"):
                    raise RuntimeError(f"A read of {conversation.id} is {call.state}: {call.reason}")
    return writes


@cache
def rules_of(domain_name):
    return tomllib.loads(_policy_file(domain_name).read_text(encoding="utf-8"))["rule"]


def _policy_file(domain_name):
    return Path(__file__).with_name(f"{domain_name}.toml")


def _tools(rule):
    return [rule["tools"]] if isinstance(rule["tools"], str) else rule["tools"]


def _replayer(domain, setup):
    if setup.rules == "plain allow":
        return Replayer(domain, "sqlite://", [allow("*"), _NO_RATE_LIMIT])
    policy = [_policy_file(domain.name)] if setup.rules == "enforced" else map(_observing, rules_of(domain.name))
    trusted = trusted_fields(domain.name, trusts_profiles=setup.trusts_profiles)
    return Replayer(domain, "sqlite://", [*policy, _NO_RATE_LIMIT], trusted, partial(facts_for, domain.database))


def _observing(rule):
    keys = {key: value for key, value in rule.items() if key != "then"}
    return {"allow": allow, "deny": partial(deny, observe=True)}[rule["then"]](**keys)


def _up_to_the_last_write(conversation):
    ends = [end for end, turn in enumerate(conversation.turns, 1) if any(each.label for each in turn.calls)]
    return replace(conversation, turns=conversation.turns[: max(ends, default=0)])

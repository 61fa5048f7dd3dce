"""Validation and the rules' verdict: all that can be known about a call without the ledger."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from callgate.errors import did_you_mean
from callgate.gate.catalogue import Snapshot
from callgate.jsontext import dumps
from callgate.policy import Policy, Verdict
from callgate.policy.expression import Facts, Undecided
from callgate.tools import Context, Tool
from callgate.tools.arguments import MAX_BYTES, Invalid, parse, printable
from callgate.tools.secrets import MASK, Secrets
from callgate.tools.tool import Arguments

log = logging.getLogger("callgate")


class Refused(NamedTuple):
    name: str
    reason: str
    given: str | None
    arguments: str | None
    masked: str | None


@dataclass(slots=True, eq=False, repr=False)
class Valid:
    tool: Tool
    ctx: Context
    read: Arguments
    verdict: Verdict
    amounts: dict[str, str]
    fingerprint: str
    business_key: str | None
    given: str | None
    arguments: str
    masked: str | None
    """None where nothing is secret."""

    @property
    def name(self) -> str:
        return self.tool.name


Screened = Refused | Valid


def screen(catalogue: Snapshot, policy: Policy, name: Any, arguments: Any, ctx: Context) -> Screened:
    tool = catalogue.tools.get(name) if isinstance(name, str) else None
    if tool is None:
        name = printable(str(name), 200)
        reason = f"There is no tool named {name!r}.{did_you_mean(name, catalogue.tools)}"
        return _refused(name, reason, arguments, catalogue.secrets, None)
    try:
        read = tool.read(arguments, ctx)
        if key := tool.business_key(read.values, ctx.user.tenant or ""):
            ctx = replace(ctx, idempotency_key=key)
            if "idempotency_key" in tool.bind.values():
                read = tool.read(arguments, ctx)
    except Invalid as error:
        reason = f"The arguments of {name} were refused: {error}"
        return _refused(name, reason + "." * (reason[-1] not in ".?"), arguments, tool.schema.secrets, tool)
    except Exception as error:  # A validator of the user's own.
        log.error("Validating a call of %s (%s) raised %s.", name, ctx.call_id, type(error).__name__)
        reason = f"The arguments of {name} could not be checked ({type(error).__name__})."
        return _refused(name, reason, arguments, tool.schema.secrets, tool)
    verdict, amounts = _decide(policy, Facts(tool, read.values, ctx.user))
    masked = tool.schema.secrets.mask(read.values)
    return Valid(
        tool=tool,
        ctx=ctx,
        read=read,
        verdict=verdict,
        amounts=amounts,
        fingerprint=tool.fingerprint(read.values),
        business_key=key,
        given=_as_given(arguments),
        arguments=dumps(read.values),
        masked=None if masked == read.values else dumps(masked),
    )


def _decide(policy: Policy, facts: Facts) -> tuple[Verdict, dict[str, str]]:
    verdict = policy.decide(facts)
    try:
        return verdict, {} if verdict.action == "deny" else policy.amounts(facts)
    except Undecided as error:
        return Verdict("deny", "limit", f"A limit could not be decided: {error}.", (), verdict.matched), {}


def _refused(name: str, reason: str, arguments: Any, secrets: Secrets, tool: Tool | None) -> Refused:
    try:
        values = parse(arguments)
    except Invalid:
        # Text that doesn't parse can't be masked, so the audit log gets none of it.
        return Refused(name, reason, _as_given(arguments), None, None)
    masked = secrets.mask(values)
    if tool and any(map(secrets.covers, [*tool.schema.properties, *secrets.declared])):
        # A secret may have come under a misspelt name.
        masked = {key: value if key in tool.schema.properties else MASK for key, value in masked.items()}
    return Refused(name, reason, _as_given(arguments), dumps(values), dumps(masked))


def _as_given(arguments: Any) -> str | None:
    if isinstance(arguments, bytes):
        arguments = arguments[: MAX_BYTES + 1].decode(errors="replace")
    if isinstance(arguments, str):
        return dumps(arguments if len(arguments) <= MAX_BYTES else arguments[:2000])
    with suppress(TypeError, ValueError, RecursionError):
        text = dumps(arguments)
        return text if len(text) <= MAX_BYTES and isinstance(arguments, dict) else dumps(text[:2000])
    return None

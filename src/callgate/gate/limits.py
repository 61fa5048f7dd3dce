"""Counting calls against limits. The ledger's calls are the count, so a new limit sees the past too."""

import json
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

from callgate.gate.screen import Valid
from callgate.ledger import Book
from callgate.ledger.rows import CallRow
from callgate.policy import Limit, Policy
from callgate.policy.expression import Expression, Facts, Undecided
from callgate.policy.policy import amount

_SHARED = ("tenant", "all")
_REMEMBERED = 10_000


def locks(policy: Policy, valid: Valid) -> Iterator[str]:
    """What a call shares with other users. The user's own lock covers everything else."""
    if valid.business_key:
        yield valid.business_key
    for limit in policy.limits_for(valid.name):
        if limit.per in _SHARED:
            yield f"{valid.name}\n{valid.ctx.user.tenant if limit.per == 'tenant' else ''}"


class Meter:
    """Skips counting when it can prove that there is room.

    A user's `started` rises with each of their calls in any process. So a count taken earlier, plus the
    rise since then, is never less than the count now.
    """

    def __init__(self) -> None:
        self._offsets: dict[tuple[Any, ...], tuple[int, int]] = {}

    def exceeded(self, book: Book, limit: Limit, call: CallRow, valid: Valid) -> bool:
        since = book.now - limit.window if limit.window else 0.0
        if limit.sum:
            past = book.counted("amounts, arguments", call, limit.per, since)
            used = sum(_amount_of(limit.sum, valid, *row) for row in past)
            return used + Decimal(valid.amounts[limit.sum.text]) > limit.max
        if limit.per in _SHARED:
            return bool(book.counted("count(*)", call, limit.per, since)[0][0] >= limit.max)
        scope = {"run": call.run_id, "conversation": call.conversation}.get(limit.per)
        key, started = (
            (call.tenant, call.user_id, call.tool, limit.per, scope, limit.window),
            book.user.started,
        )
        count, then = self._offsets.get(key, (0, 0))
        if then <= started and count + started - then < limit.max:
            return False
        count = book.counted("count(*)", call, limit.per, since)[0][0]
        if len(self._offsets) > _REMEMBERED:
            self._offsets.clear()
        book.tx.after_commit.append(partial(self._offsets.__setitem__, key, (count, started)))
        return bool(count >= limit.max)


def _amount_of(expression: Expression, valid: Valid, amounts: str | None, arguments: str | None) -> Decimal:
    if (stored := json.loads(amounts or "{}").get(expression.text)) is not None:
        return Decimal(stored)
    # The call ran before this limit was written.
    with suppress(Undecided):
        return amount(expression, Facts(valid.tool, json.loads(arguments or "{}"), valid.ctx.user))
    return Decimal(0)

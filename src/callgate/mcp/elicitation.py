"""Putting a yes-or-no question to the person at the client, in either era of the protocol."""

import secrets
from functools import partial
from typing import Any

from mcp import MCPError, types
from pydantic import ValidationError

from callgate.jsontext import dumps, loads
from callgate.ledger import relay
from callgate.mcp.caller import Caller

ANSWER_SECONDS = 3600.0
_NO_FIELDS: dict[str, Any] = {"type": "object", "properties": {}}
_KEY = "approval"


def has_form(ctx: Any) -> bool:
    can_do = ctx.session.client_capabilities
    elicitation = can_do.elicitation if can_do else None
    return elicitation is not None and (elicitation.form is not None or elicitation.url is None)


async def ask_and_wait(ctx: Any, text: str) -> str | None:
    """Ask as the revisions with a handshake do. Return the person's action, or None if the client can't ask."""
    try:
        return str((await ctx.session.elicit_form(text, _NO_FIELDS, ctx.request_id)).action)
    except (MCPError, ValidationError):
        return None


async def ask_for_retry(caller: Caller, text: str, request: Any, about: Any) -> types.InputRequiredResult:
    """Ask as the current revision does: the client sends its request again, with the answer and our nonce."""
    nonce = secrets.token_urlsafe(24)
    key = caller.own("question", nonce, request)
    await caller.runtime.ledger.write(partial(relay.put, key=key, value=dumps(about), seconds=ANSWER_SECONDS))
    form = types.ElicitRequestFormParams(message=text, requested_schema=_NO_FIELDS)
    return types.InputRequiredResult(input_requests={_KEY: types.ElicitRequest(params=form)}, request_state=nonce)


async def answer_in(caller: Caller, params: Any, request: Any) -> tuple[str, Any] | None:
    """Return the action and what it is about, if this person was asked for this very request. That works once."""
    key = caller.own("question", params.request_state, request)
    if (about := await caller.runtime.ledger.write(partial(relay.take, key=key))) is None:
        return None
    response = (params.input_responses or {}).get(_KEY)
    return response.action if isinstance(response, types.ElicitResult) else "cancel", loads(about)

"""Routes for a caller with a loop of its own."""

from fastapi import HTTPException, Request, Response

from callgate.errors import Conflict
from callgate.gate import Gate
from callgate.gate.views import Call, as_json_values
from callgate.ledger.access import KeyRow
from callgate.models import CODECS, ModelError, api_of
from callgate.models.wire import Api
from callgate.service import caller, shapes
from callgate.service.auth import AnyKey, Runner, api_router
from callgate.service.caller import IdempotencyKey
from callgate.service.shapes import Json
from callgate.service.state import service_of

router = api_router("calls")


@router.get("/tools", response_model=shapes.Tools)
async def list_tools(request: Request, key: AnyKey, api: Api | None = None, agent: str | None = None) -> Json:
    """The catalogue; with `api`, as the `tools` of a request in that format. Of several, `agent` says whose."""
    gate = service_of(request).apps.gate_named(agent)
    if api:
        return Json({"tools": gate.definitions(api)})
    shown = ("name", "description", "effect", "parameters")
    return Json({"tools": [{name: getattr(tool, name) for name in shown} for tool in gate.tools.values()]})


@router.post("/calls", response_model=Call)
async def call(request: Request, key: Runner, body: shapes.CallIn, retry: IdempotencyKey = None) -> Json:
    """Take one call through every stage. A refusal is a 200 whose `state` says so.

    After an approval, send the same request again to run the approved call. A deferred call is read by its id.
    """
    service, user = service_of(request), caller.acting_user(request, key, body.user)
    gate = await _gate_for(request, key, body)
    ref = (await caller.attempt(request, key, retry, body.as_asked())).call_ref if retry else None
    work = gate.call(body.tool, body.arguments, user=user, conversation=body.conversation, run_id=body.run_id, ref=ref)
    return Json((await service.worker.finish(work, is_one_call=True)).as_dict())


@router.get("/calls/{call_id}", response_model=Call)
async def get_call(request: Request, key: AnyKey, call_id: str) -> Json:
    _, view = await caller.visible_call(request, key, call_id)
    return Json(view.as_dict())


@router.post("/replies", response_model=shapes.Handled)
async def handle(request: Request, key: Runner, body: shapes.ReplyIn, retry: IdempotencyKey = None) -> Json:
    """Gate the calls in a provider's response. Sending it again is safe, and goes on after an approval."""
    service, user = service_of(request), caller.acting_user(request, key, body.user)
    gate = await _gate_for(request, key, body)
    await caller.attempt(request, key, retry, body.as_asked())
    try:
        is_one_call = len(CODECS[api_of(body.response)].decode(body.response).calls) < 2
        work = gate.handle(body.response, user=user, conversation=body.conversation, run_id=body.run_id)
        handled = await service.worker.finish(work, is_one_call=is_one_call)
    except ModelError as error:
        raise HTTPException(422, f"response: {error}") from None
    return Json({"items": handled.items, **as_json_values(handled)})


@router.post("/untrusted", status_code=204)
async def mark_untrusted(request: Request, key: Runner, body: shapes.Untrusted) -> Response:
    """Say that the model has been shown outside text, such as an email, by other means than a tool."""
    user = caller.acting_user(request, key, body.user)
    await service_of(request).gate.mark_untrusted(body.conversation, user=user, source=body.source)
    return Response(status_code=204)


@router.post("/said", status_code=204)
async def user_said(request: Request, key: Runner, body: shapes.Said) -> Response:
    """Tell the gate what the user has typed, so that the values in it are grounded."""
    user = caller.acting_user(request, key, body.user)
    await service_of(request).gate.user_said(body.text, user=user, conversation=body.conversation)
    return Response(status_code=204)


async def _gate_for(request: Request, key: KeyRow, body: shapes.CallIn | shapes.ReplyIn) -> Gate:
    """Return the gate of the agent that a request names, or else of the run that it names."""
    apps = service_of(request).apps
    if not body.run_id:
        return apps.gate_named(body.agent)
    # We name the runs, so that one tenant can't take or probe another's ids.
    run = await caller.visible_run(request, key, body.run_id)
    if run.agent not in apps.agents:
        return apps.gate_named(body.agent)
    if (gate := apps.gate_named(body.agent or run.agent)) is not apps.gate_of(run):
        raise Conflict(f"Run {run.id!r} belongs to the agent named {run.agent!r}, not to {body.agent!r}.")
    return gate

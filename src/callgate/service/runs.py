"""Routes for the agent's runs."""

from collections.abc import Coroutine
from functools import partial
from typing import Any

from fastapi import HTTPException, Request, Response

from callgate.agent import Agent
from callgate.agent.agent import RunOptions, run_for_followers
from callgate.errors import ConfigError, Conflict, NotFound
from callgate.gate import Run, history, run_endings
from callgate.gate.gate import runtime_of
from callgate.gate.states import Door
from callgate.gate.views import message_view
from callgate.ledger import ConversationKey
from callgate.ledger.rows import RunRow
from callgate.service import caller, shapes, sse, uploads
from callgate.service.applications import Applications
from callgate.service.auth import Reader, Runner, api_router
from callgate.service.caller import IdempotencyKey
from callgate.service.problems import Stopping
from callgate.service.shapes import Json
from callgate.service.state import Service, service_of
from callgate.service.worker import result_of
from callgate.user import User

router = api_router("runs")
_WHOLE_OR_STREAMED: dict[int | str, dict[str, Any]] = {
    200: {"content": {sse.MEDIA_TYPE: {}}},
    202: {"model": Run, "description": "The run is still at work. Read it later."},
}


@router.post("/runs", response_model=Run, responses=_WHOLE_OR_STREAMED)
async def start_run(request: Request, key: Runner, body: shapes.RunIn, retry: IdempotencyKey = None) -> Response:
    """Answer a user's message. The run goes on even if the connection drops."""
    service = service_of(request)
    agent, user = _ready(_agents(service).agent_named(body.agent)), caller.acting_user(request, key, body.user)
    message = await uploads.read_message(request, body)
    run_id = (await caller.attempt(request, key, retry, body.as_asked())).run_id
    options = RunOptions(conversation=body.conversation, run_id=run_id, tool_choice=body.tool_choice)
    if body.stream or _wants_events(request):
        return await sse.respond(service, agent.stream(message, user=user, **options), run_id)
    work = agent.run(message, user=user, **options) if body.wait else run_for_followers(agent, message, user, **options)
    return await _answer(request, work, run_id, wait=body.wait)


@router.get("/runs/{run_id}", response_model=Run)
async def get_run(request: Request, key: Reader, run_id: str) -> Response:
    await caller.visible_run(request, key, run_id)
    return Json((await service_of(request).gate.get_run(run_id)).as_dict())


@router.post("/runs/{run_id}/resume", response_model=Run, responses=_WHOLE_OR_STREAMED)
async def resume_run(request: Request, key: Runner, run_id: str) -> Response:
    """Go on after a provider's failure. After an answer or a crash, a run goes on without this."""
    service = service_of(request)
    agent = _ready(_owner(_agents(service), await caller.visible_run(request, key, run_id)))
    if _wants_events(request):
        return await sse.respond(service, agent.resume_stream(run_id), run_id)
    return await _answer(request, agent.resume(run_id), run_id, wait=True)


@router.post("/runs/{run_id}/cancel", response_model=Run)
async def cancel_run(request: Request, key: Runner, run_id: str) -> Response:
    """Stop a run for good, on whichever instance it works. Its waiting calls are skipped, and deferred ones stay."""
    service = service_of(request)
    found = await caller.visible_run(request, key, run_id)
    agent, runtime = service.apps.agent_of(found), runtime_of(service.apps.gate_of(found))
    run = await (agent.cancel(run_id) if agent else run_endings.cancel(runtime, run_id))
    return Json(run.as_dict())


@router.get("/conversations/{conversation:path}", response_model=shapes.Messages)
async def get_history(request: Request, key: Runner, conversation: str, user: str, tenant: str | None = None) -> Json:
    """The messages of a user's conversation with the agent, oldest first."""
    owner = User(user, tenant=caller.tenant_for(key, tenant))
    load = partial(history.stored_messages, key=ConversationKey.of(owner, conversation))
    messages = map(message_view, await service_of(request).runtime.ledger.read(load))
    # The provider's own items stay here: they hold secret arguments.
    return Json({"messages": [{k: v for k, v in message.items() if k != "items"} for message in messages]})


def _agents(service: Service) -> Applications:
    if not service.apps.agents:
        raise NotFound("This service has a gate and no model, so it starts no runs. Use /v1/calls or /v1/replies.")
    return service.apps


def _owner(apps: Applications, run: RunRow) -> Agent:
    if agent := apps.agent_of(run):
        return agent
    if run.door != Door.AGENT:
        raise Conflict(f"Run {run.id!r} is not an agent's. To go on with it, make its call again.")
    raise Conflict(f"Run {run.id!r} belongs to the agent named {run.agent!r}, which this service doesn't have.")


def _ready(agent: Agent) -> Agent:
    try:
        for model in agent.models:
            model.check()
    except ConfigError as error:
        raise HTTPException(503, f"The service's model is not set up. {error}") from None
    return agent


def _wants_events(request: Request) -> bool:
    return request.headers.get("accept", "").lower().startswith(sse.MEDIA_TYPE)


async def _answer(request: Request, work: Coroutine[Any, Any, Run], run_id: str, *, wait: bool) -> Json:
    service = service_of(request)
    task = await service.worker.launch(work, run_id)
    request.state.callgate_run_id = run_id  # From here on, an error must not make the caller start another run.
    try:
        run = await (result_of(task) if wait else service.gate.get_run(run_id))
    except Stopping:  # The next instance goes on with it.
        return Json((await service.gate.get_run(run_id)).as_dict(), 202)
    return Json(run.as_dict(), 202 if run.status == "running" else 200)

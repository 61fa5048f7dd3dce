"""A gate as an MCP server. It has no checks of its own: every call goes through the door of `Gate.call`."""

import asyncio
import logging
import shlex
from contextlib import suppress
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from callgate import __version__
from callgate.errors import CallgateError, Conflict, LedgerError, NotPermitted
from callgate.files import File
from callgate.gate import Call, Gate, approvals, doors
from callgate.gate.gate import runtime_of
from callgate.gate.interruptions import UNHEARD_SECONDS
from callgate.gate.states import Cause
from callgate.jsontext import digest
from callgate.ledger import ConversationKey
from callgate.ledger.rows import new_id
from callgate.mcp.client_pipe import ClientPipe
from callgate.mcp.confirm import NO_FIELDS, Question, Questions, Tickets, lacks_confirmation, question_for
from callgate.mcp.replies import (
    BROKEN_OFF,
    STALE_ANSWER,
    asked_again_result,
    definition_of,
    error_result,
    late_result,
    needs_stored_files,
    result_of,
)
from callgate.mcp.session import fits_protocol
from callgate.tools import Tool
from callgate.user import APPROVER, User

log = logging.getLogger("callgate.mcp")
Reply = types.CallToolResult | types.InputRequiredResult
_CHANGE_POLL_SECONDS = 0.2
_TICKET_SECONDS = 24 * 3600
_TO_CONFIRM_ELSEWHERE = (
    "%s waits for its user, who can't be asked in this client. "
    "They can confirm it in the console, or on this ledger with: callgate approve %s %s"
)


class Proxy:
    """Serves one client as one user in one conversation. With no `approver`, the client is never asked."""

    def __init__(self, gate: Gate, user: User, conversation: str, approver: str | None) -> None:
        self._gate, self._runtime, self._user = gate, runtime_of(gate), user
        self._key = ConversationKey.of(user, conversation)
        self._approver = None if approver is None else User(approver, [APPROVER], user.tenant)
        self._questions = Questions()
        self._waiting = Tickets[str]()
        """The `ref` of each request that waits for a person."""
        self._unheard = Tickets[str]()
        """The `ref` of each write whose outcome did not reach the client. Its retry waits for that outcome."""
        self._running: set[asyncio.Task[Call]] = set()
        self._bus = InMemorySubscriptionBus()
        self._old_session: Any = None
        self.server: Server[Any] = Server(
            "callgate",
            version=__version__,
            instructions=self._instructions(),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=ListenHandler(self._bus),
        )

    async def serve(self, pipe: ClientPipe) -> None:
        """Serve until the pipe ends, and return when every write that has started is recorded."""
        options = self.server.create_initialization_options(NotificationOptions(tools_changed=True))
        telling = asyncio.create_task(self._tell_changes())
        lines: Any = pipe.lines()  # The SDK only iterates over its stdin, and parses bytes as well as text.
        try:
            async with stdio_server(lines, anyio.wrap_file(pipe.output)) as (incoming, outgoing):
                await self.server.run(incoming, outgoing, options)
        except* BrokenPipeError:
            log.info("The client has gone.")
        finally:
            telling.cancel()
            if self._running:
                log.warning("Stopping when the calls that have started are recorded. Ctrl-C twice stops at once.")
            await asyncio.wait([telling, *self._running])

    def _instructions(self) -> str | None:
        """Join the instructions of the servers whose tools this user is shown."""
        tools = [tool for tool in self._gate.tools.values() if tool.instructions]
        shown = (tool for tool in tools if not self._runtime.policy.always_denies(tool, self._user))
        return "\n\n".join(dict.fromkeys(tool.instructions or "" for tool in shown)) or None

    def _is_write(self, name: str) -> bool:
        return (tool := self._gate.tools.get(name)) is not None and tool.effect == "write"

    async def _list_tools(self, ctx: Any, params: Any) -> types.ListToolsResult:
        if not _is_modern(ctx):
            self._old_session = ctx.session
        catalogue, listed = self._runtime.catalogue.now(), []
        for name, tool in catalogue.tools.items():
            if self._runtime.policy.always_denies(tool, self._user):
                continue
            definition = definition_of(tool, catalogue.wire_names[name])
            if fits_protocol(definition, ctx.protocol_version):
                listed.append(types.Tool.model_validate(definition))
            else:
                log.warning("%r is not listed: revision %s can't carry its schema.", name, ctx.protocol_version)
        return types.ListToolsResult(tools=listed)

    async def _tell_changes(self) -> None:
        seen = self._runtime.catalogue.now()
        while True:
            await asyncio.sleep(_CHANGE_POLL_SECONDS)
            if (present := self._runtime.catalogue.now()) is not seen:
                seen, self.server.instructions = present, self._instructions()
                await self._bus.publish(ToolsListChanged())
                if self._old_session:
                    await self._old_session.send_tool_list_changed()

    async def _call_tool(self, ctx: Any, params: types.CallToolRequestParams) -> Reply:
        catalogue = self._runtime.catalogue.now()
        name, arguments = catalogue.own_name(params.name), params.arguments or {}
        try:
            reply = await self._reply(ctx, params, name, arguments)
            if not isinstance(reply, Call):
                return reply
            if reply.state == "invalid" and name not in catalogue.tools:
                raise MCPError(types.INVALID_PARAMS, reply.reason or "Unknown tool.")
            return await self._result_of(ctx, reply, catalogue.tools.get(name))
        except CallgateError as error:
            log.error("%s", error)
            return error_result(BROKEN_OFF)

    async def _result_of(self, ctx: Any, call: Call, tool: Tool | None) -> types.CallToolResult:
        files: list[File] = []
        if needs_stored_files(call, tool):
            # The call is done, and an error here would have the model make it again.
            try:
                files = await self._runtime.files_of(call)
            except LedgerError as error:
                log.error("The files of %s are left out. %s", call.id, error)
        return result_of(call, tool, files, modern=_is_modern(ctx))

    async def _reply(self, ctx: Any, params: Any, name: str, arguments: dict[str, Any]) -> Call | Reply:
        request = digest([name, arguments])
        if params.request_state is not None:
            answer = self._questions.answer(params, request)
            return await self._act_on(*answer, name, arguments) if answer else error_result(STALE_ANSWER)
        earlier = self._unheard.take(request)
        call = await self._call(name, arguments, earlier)
        if earlier and call.state == "done":
            return late_result(await self._result_of(ctx, call, self._gate.tools.get(name)))
        question = self._approver and question_for(call, self._user, self._approver, ctx.session.client_capabilities)
        if question and _is_modern(ctx):
            return self._questions.put(question, request)
        if question and (action := await _elicit(ctx, question)):
            return await self._act_on(question, action, name, arguments)
        if call.state == "waiting" and lacks_confirmation(call):
            log.warning(_TO_CONFIRM_ELSEWHERE, call.id, call.id, _flags_for(self._user))
        return call

    async def _act_on(self, question: Question, action: str, name: str, arguments: dict[str, Any]) -> Call | Reply:
        with suppress(Conflict, NotPermitted):  # It was answered elsewhere, has expired, or now asks something else.
            if action == "accept":
                await self._accept(question)
            elif action == "decline":
                declined = await self._as_it_is(question.call)
                await self._gate.reject(declined.id, question.by, "Declined in the MCP client.")
        call = await self._as_it_is(question.call)
        if call.state == "approved" and action == "accept":
            call = await self._call(name, arguments)
        elif call.state not in ("waiting", "approved"):
            self._waiting.take(digest([name, arguments]))  # The client hears the outcome now.
        is_as_shown = (call.id, call.asked_at) == (question.call.id, question.call.asked_at)
        return asked_again_result(call) if call.state == "waiting" and not is_as_shown else call

    async def _accept(self, question: Question) -> None:
        call, reason = question.call, "Confirmed in the MCP client."
        if question.is_confirmation:
            seen_at = call.asked_at.timestamp() if call.asked_at else None
            await approvals.confirm(self._runtime, call.id, question.by, reason, seen_at=seen_at)
        else:
            await self._gate.approve(call.id, question.by, reason, asked_at=call.asked_at)

    async def _as_it_is(self, shown: Call) -> Call:
        """Return a call as it is now, or the one that an approver has put in its place."""
        call = await self._gate.get_call(shown.id)
        return await self._gate.get_call(call.replaced_by) if call.replaced_by else call

    async def _call(self, name: str, arguments: dict[str, Any], earlier: str | None = None) -> Call:
        """Make the call, or go on with the one that an equal request left waiting or unheard."""
        request = digest([name, arguments])
        # While its tool is held back or its server is down, going on with an approved call would deny it.
        ref = earlier or (name in self._gate.tools and self._waiting.take(request)) or new_id("ref")
        # In a task of its own, which goes on after a cancel until a write that has started is recorded.
        work = doors.call(
            runtime_of(self._gate), name, arguments, self._user, self._key, None, ref, is_ref_private=True
        )
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            call = await asyncio.shield(task)
        except (asyncio.CancelledError, CallgateError):
            task.cancel()
            if self._is_write(name):
                self._unheard.keep(request, ref, UNHEARD_SECONDS)
            raise
        if call.state in ("waiting", "approved"):
            self._waiting.keep(request, ref, _TICKET_SECONDS)
        elif call.cause == Cause.REPEAT and call.repeats:  # Such as of a call from before a restart.
            first = await self._gate.get_call(call.repeats)
            if first.state == "waiting":
                return first
        return call


async def _elicit(ctx: Any, question: Question) -> str | None:
    """Ask as the revisions with a handshake do. Return the person's action, or None if the client can't ask."""
    try:
        return str((await ctx.session.elicit_form(question.text, NO_FIELDS, ctx.request_id)).action)
    except (MCPError, ValidationError):
        return None


def _flags_for(user: User) -> str:
    return shlex.join(["--by", user.id, *(["--tenant", user.tenant] if user.tenant else [])])


def _is_modern(ctx: Any) -> bool:
    return ctx.protocol_version in MODERN_PROTOCOL_VERSIONS

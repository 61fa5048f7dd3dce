"""The ways in which a request to a server fails, sorted by whether a tool may have run."""

import re
from collections.abc import Sequence

from mcp import MCPError, types
from mcp_types import jsonrpc

from callgate.jsontext import dumps
from callgate.mcp.streamable import never_connected

_UNREAD_STATUSES = (401, 402, 403, 404, 405, 406, 407, 413, 415, 429, 431)
_REFUSAL_CODES = (
    jsonrpc.METHOD_NOT_FOUND,
    jsonrpc.HEADER_MISMATCH,
    jsonrpc.MISSING_REQUIRED_CLIENT_CAPABILITY,
    jsonrpc.UNSUPPORTED_PROTOCOL_VERSION,
    jsonrpc.URL_ELICITATION_REQUIRED,
)
# Both official SDKs also send "invalid params" after a tool has run, such as for a result that fails its schema.
# So that code is a refusal only with the words that the protocol and the SDKs use for one.
_REFUSAL_WORDS = re.compile(
    r"(MCP error -32602: )?(unknown tool|tool \S+ (not found|disabled)|invalid (arguments|params)\b"
    r"|input validation error|received request before initialization)",
    re.IGNORECASE,
)
# The words with which the SDKs report that a tool's result was faulty. By then the tool has run.
_RESULT_FAULT_WORDS = re.compile(
    r"output[ _]?(validation|schema)|structured[ _]?(content|output)|validating tool output"
    r"|invalid (tools?(/call)? |task creation )?(result|output|response)\b(?![ _-](path|file|dir|format))",
    re.IGNORECASE,
)
# The protocol says 404 for a session that a server has lost. Servers also use these, or only say so in words.
_LOST_SESSION_STATUSES = (400, 401, 403, 409, 410, 422)
_LOST_SESSION_WORDS = re.compile("session|initiali[sz]", re.IGNORECASE)
# "Session closed" may also be the answer to a call that was running.
_UNKNOWN_SESSION_WORDS = re.compile(
    r"initiali[sz]|\b(unknown|invalid|missing|no|expired)\b.{0,40}session"
    r"|session.{0,100}(not found|not exist|unknown|invalid|missing|expired|required)",
    re.IGNORECASE,
)


class ServerFailure(Exception):
    """A server gave no usable answer. If a call was sent, it may have run."""


class ErrorAnswer(ServerFailure):
    """The server answered with a JSON-RPC error of its own. The tool may have run."""


class NotRun(ServerFailure):
    """The call was never sent, or the server refused it before running the tool."""


class SessionExpired(NotRun):
    """The server has forgotten this session, and did not read the call."""


def was_refused(error: Exception, statuses: Sequence[int]) -> bool:
    """Tell whether a request failed before any tool ran. `statuses` are those of its HTTP responses."""
    if statuses[0] in _UNREAD_STATUSES if statuses else never_connected(error):
        return True
    if type(error) is not MCPError or faults_its_result(words_of(error)):
        return False
    return error.code in _REFUSAL_CODES or (
        error.code == types.INVALID_PARAMS and bool(_REFUSAL_WORDS.match(error.message))
    )


def words_of(error: Exception) -> str:
    """Return an error's message, and its `data`, where some servers put the cause."""
    data = error.data if isinstance(error, MCPError) else None
    return f"{error} ({data if isinstance(data, str) else dumps(data)})" if data else str(error)


def faults_its_result(words: str) -> bool:
    """Tell whether a server's error is about a tool's result, and so came after the tool ran."""
    return bool(_RESULT_FAULT_WORDS.search(words[:10_000]))


def may_mean_lost_session(error: Exception, statuses: Sequence[int]) -> bool:
    """Tell whether an HTTP server answered as some do when they no longer know a session."""
    if type(error) is not MCPError or not statuses:
        return False
    return statuses[-1] in _LOST_SESSION_STATUSES or bool(_LOST_SESSION_WORDS.search(error.message[:1000]))


def came_before_the_tool(error: Exception, statuses: Sequence[int]) -> bool:
    """Tell whether the session was lost before a call arrived, and not while its tool ran."""
    return statuses[-1] in _LOST_SESSION_STATUSES or bool(_UNKNOWN_SESSION_WORDS.search(str(error)[:1000]))


def gist_of(error: Exception, statuses: Sequence[int]) -> tuple[object, ...]:
    """Return what two refusals share if their cause is the same. Words about a session may also name the request."""
    words = str(error)
    return statuses[-1], getattr(error, "code", None), bool(_LOST_SESSION_WORDS.search(words[:1000])) or words


def is_servers_answer(error: Exception, statuses: Sequence[int]) -> bool:
    """Tell a server's own error from one that the SDK makes up for a gateway's status or a garbled response."""
    if type(error) is not MCPError or error.code == types.PARSE_ERROR:
        return False
    if not statuses or error.code == types.INVALID_PARAMS:
        return True
    return statuses[-1] == 200 and error.code != types.INVALID_REQUEST

"""The ways in which a request to a server fails, sorted by whether a tool may have run."""

import re
from collections.abc import Sequence

from mcp import MCPError, types
from mcp_types import jsonrpc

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
    if type(error) is not MCPError:
        return False
    return error.code in _REFUSAL_CODES or (
        error.code == types.INVALID_PARAMS and bool(_REFUSAL_WORDS.match(error.message))
    )


def is_servers_answer(error: Exception, statuses: Sequence[int]) -> bool:
    """Tell a server's own error from one that the SDK makes up for a gateway's status or a garbled response."""
    if type(error) is not MCPError or error.code == types.PARSE_ERROR:
        return False
    if not statuses or error.code == types.INVALID_PARAMS:
        return True
    return statuses[-1] == 200 and error.code != types.INVALID_REQUEST

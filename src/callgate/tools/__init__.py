"""Define tools, validate their arguments and render their results."""

from callgate.tools.deferred import Deferred
from callgate.tools.function import tool
from callgate.tools.http import http_tool
from callgate.tools.sql import sql_tool
from callgate.tools.tool import Context, Tool, ToolError

__all__ = ["Context", "Deferred", "Tool", "ToolError", "http_tool", "sql_tool", "tool"]

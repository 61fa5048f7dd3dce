"""What can be called: definitions, and the reading of arguments and results."""

from callgate.tools.function import tool
from callgate.tools.sql import sql_tool
from callgate.tools.tool import Context, Tool, ToolError

__all__ = ["Context", "Tool", "ToolError", "sql_tool", "tool"]

"""MCP in both directions: other people's servers as tools, and a gate as a server."""

from callgate.errors import needs_extra

with needs_extra("mcp"):
    from callgate.mcp.servers import Servers, connect

__all__ = ["Servers", "connect"]

"""Tools that run commands and handle files in a confined workspace, one for each conversation."""

from callgate.sandbox.toolset import sandbox_tools
from callgate.sandbox.workspace import workspace_path

__all__ = ["sandbox_tools", "workspace_path"]

"""What a server is sent, and what counts as a change to its schema."""

import json
import sys

from callgate import allow
from tests.mcp.rig import spec

FIELDS = {"id": {"type": "integer"}, "$title": {"type": "string"}, "private": {"type": "boolean", "default": False}}


def test_a_server_is_sent_only_what_the_model_sent_whatever_order_its_schema_has(raws, connected, sqlite_gates):
    def update(*required):
        return spec("update", inputSchema={"type": "object", "properties": FIELDS, "required": required})

    raw = raws(update("id", "$title"))
    sqlite_gates([connected(s=raw.entry())])  # This pins the tool.
    raw.lists(update("$title", "id"))
    gate = sqlite_gates([connected(s=raw.entry())], [allow("*")])
    _, title, _ = gate.definitions("responses")[0]["parameters"]["properties"]
    gate.call_sync("s__update", {"id": 7, title: "New", "private": None}, user="u")
    assert raw.calls == [("update", {"id": 7, "$title": "New"})]


WIKI = '''
import json
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("wiki", instructions="Rename with care.")

@server.tool()
def update_page(id: int, ctx: Context, title: str = "", private: bool = False, labels: list[str] = []) -> str:
    """Change the fields that are sent."""
    return json.dumps(ctx.request_context.params["arguments"])

server.run()
'''


def test_the_official_server_is_sent_no_defaults_and_its_instructions_arrive(connected, sqlite_gates):
    wiki = {"command": sys.executable, "args": ["-c", WIKI], "startTimeout": 90}
    gate = sqlite_gates([connected(wiki=wiki)], [allow("*")])
    sent = {"id": 7, "title": "New"}
    assert json.loads(gate.call_sync("wiki__update_page", sent, user="u").output) == sent
    assert gate.tools["wiki__update_page"].instructions.endswith("\nRename with care.")

"""The part of the migration to format 2 that needs the tools, since only a tool knows its key and its secrets."""

from collections.abc import Mapping
from functools import partial

from callgate.jsontext import loads
from callgate.ledger.ledger import Ledger
from callgate.ledger.sql import Statement, Transaction
from callgate.tools import Tool

_MARKED = "FROM callgate_calls WHERE logged = ''"
_UPDATE = (
    "UPDATE callgate_calls SET arguments = ?, masked = ?, logged = ?, plain_key = ?, definition = ? "
    "WHERE id = ? AND logged = ''"  # A purge may have come in between.
)


def bring_up_to_date(ledger: Ledger, tools: Mapping[str, Tool]) -> set[str]:
    """Store the calls that the migration marked as their tools would today. Return the names of the missing tools."""
    names = {name for (name,) in ledger.read_blocking(lambda tx: tx.tuples(f"SELECT DISTINCT tool {_MARKED}"))}
    for name in names & tools.keys():
        while ledger.write_blocking(partial(_update_page, tool=tools[name])):
            pass
    return names - tools.keys()


def _update_page(tx: Transaction, tool: Tool) -> bool:
    columns = "id, tenant, arguments, masked, definition, plain_key"
    rows = tx.tuples(f"SELECT {columns} {_MARKED} AND tool = ? LIMIT 500", tool.name)
    for call_id, tenant, arguments, masked, definition, plain_key in sorted(rows):
        stored = tool.to_store(values := loads(arguments))
        if masked and definition != tool.digest:  # The tool may have declared a secret that it no longer has.
            again = tool.to_store(loads(masked))
            stored = stored._replace(masked=again.masked or again.arguments, logged=again.logged)
        if plain_key:
            plain_key = tool.plain_key(tool.schema.with_defaults(values), tenant) or plain_key
        meaning = tool.meaning if definition == tool.digest else definition
        tx.queue(Statement(_UPDATE, [*stored, plain_key, meaning, call_id]))
    return bool(rows)

"""What `callgate check` says of a list of real MCP tools, one server at a time.

Usage: python benchmarks/check.py TOOLS.json, a list of {server, name, description, inputSchema, annotations?}.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

from callgate import Gate, Tool
from callgate.review import Finding, check
from callgate.review.findings import CODES


def review(path: Path) -> dict[str, list[Finding]]:
    servers = defaultdict(list)
    for entry in json.loads(path.read_text(encoding="utf-8-sig")):
        effect = "read" if (entry.get("annotations") or {}).get("readOnlyHint") else "write"
        made = Tool.from_schema(entry["name"], entry["description"] or "", entry["inputSchema"], print, effect=effect)
        servers[entry["server"]].append(made)
    found = {}
    for server, tools in servers.items():
        with Gate(tools, ledger=":memory:") as gate:
            found[server] = check(gate)
    return found


if __name__ == "__main__":
    by_server = review(Path(sys.argv[1]))
    counts = Counter(finding.code for findings in by_server.values() for finding in findings)
    print(f"{len(by_server)} servers")
    for code, (severity, _) in CODES.items():
        print(f"{severity:8} {code:22} {counts[code]}")

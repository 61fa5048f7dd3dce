"""The router's recall, the definition bytes that it saves, and its speed.

    python benchmarks/router.py [--data FOLDER] [--embeddings MODEL]

Each folder in FOLDER is a data set: `tools.json`, and `queries.jsonl` with one right tool for each query.
"""

import argparse
import hashlib
import json
import statistics
import time
from pathlib import Path

from callgate.jsontext import dumps
from callgate.router import Router
from callgate.tools import Tool

K = 10


def load(folder):
    definitions = json.loads((folder / "tools.json").read_bytes())
    tools = [Tool.from_schema(**definition, handler=lambda arguments, ctx: None) for definition in definitions]
    return tools, [json.loads(line) for line in (folder / "queries.jsonl").read_bytes().splitlines()]


def half(query):
    """Settings were chosen on half A alone."""
    return "AB"[hashlib.sha256(query["id"].encode()).digest()[0] % 2]


def foreign(query):
    """Has letters outside ASCII in at least one word of five. It misses languages written in plain ASCII."""
    words = query["query"].split()
    return 5 * sum(any(c.isalpha() and not c.isascii() for c in word) for word in words) >= len(words)


def size(tools):
    return len(dumps([[tool.name, tool.description, tool.parameters] for tool in tools]).encode())


def measure(router, queries):
    rows = []
    for query in queries:
        start = time.perf_counter()
        found = router.search(query["query"], K)
        milliseconds = (time.perf_counter() - start) * 1000
        names = [tool.name for tool in found]
        rank = names.index(query["tools"][0]) if query["tools"][0] in names else K
        rows.append(query | {"rank": rank, "bytes": size(found), "ms": milliseconds})
    return rows


def recall(rows, k=K):
    return f"{statistics.mean(row['rank'] < k for row in rows):.3f}" if rows else "none"


def table(*rows):
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(row), "|")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data/routing")
    parser.add_argument("--embeddings", default="Xenova/all-MiniLM-L6-v2", help='"" for words alone')
    options = parser.parse_args()
    folders = sorted(path.parent for path in options.data.glob("*/tools.json"))
    if not folders:
        parser.error(f"there is no data set in {options.data}; name their folder with --data")
    methods = {"words": None} | ({"with embeddings": options.embeddings} if options.embeddings else {})
    quality, speed = [], []
    for folder in folders:
        tools, queries = load(folder)
        for method, embeddings in methods.items():
            start = time.perf_counter()
            router = Router(tools, embeddings=embeddings)
            built = time.perf_counter() - start
            rows = measure(router, queries)
            label = [f"{folder.name} ({len(tools):,} tools)", method]
            abroad = [row for row in rows if foreign(row)]
            saved = 1 - statistics.mean(row["bytes"] for row in rows) / size(tools)
            quality.append(
                [
                    *label,
                    *(recall(rows, k) for k in (1, 5, K)),
                    *(recall([row for row in rows if half(row) == name]) for name in "AB"),
                    f"{recall(abroad)} of {len(abroad)}" if abroad else "none",
                    f"{saved:.1%}",
                ]
            )
            percentiles = statistics.quantiles([row["ms"] for row in rows], n=100)
            speed.append([*label, f"{built:.1f} s", *(f"{percentiles[p - 1]:.2f} ms" for p in (50, 95, 99))])
    columns = ["at 1", "at 5", "at 10", "half A", "half B", "non-English", "bytes saved"]
    table(["data", "ranking", *columns], *quality)
    table(["data", "ranking", "build", "median search", "95th percentile", "99th"], *speed)


if __name__ == "__main__":
    main()

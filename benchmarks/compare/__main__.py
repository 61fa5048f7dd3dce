"""What a model request costs in callgate, in two hand-written loops and in four frameworks."""

import argparse
import json
from pathlib import Path

from benchmarks.compare import chart, report
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.rounds import measure
from benchmarks.measures import PAGE, machine, publish
from benchmarks.processes import peer_versions

workloads = list(dict.fromkeys(column.workload for column in report.COLUMNS))
parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="the contenders")
parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=21)
parser.add_argument("--json", type=Path, help="a file for every sample")
parser.add_argument("--save", action="store_true", help="rewrite the table and the chart of docs/performance.md")
options = parser.parse_args()
if options.save and (set(options.only), set(options.workloads)) != (set(CONTENDERS), set(workloads)):
    parser.error("--save takes every contender and workload, so that the figures are of one run.")

contenders = [CONTENDERS[name] for name in dict.fromkeys(options.only)]
samples = measure(contenders, list(dict.fromkeys(options.workloads)), options.rounds)
results = report.medians(samples)
print(text := f"{report.comparison(results)}\n{machine()}. {peer_versions()}.")
if options.json:
    options.json.write_text(json.dumps({"machine": machine(), "samples": samples}, indent=1))
if options.save:
    publish("compare", text)
    (PAGE.parent / "images/performance.svg").write_text(chart.svg(results), encoding="utf-8")

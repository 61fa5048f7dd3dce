"""What a model request costs in callgate, in two hand-written loops and in four frameworks."""

import argparse
import json
from pathlib import Path

from benchmarks.compare import report
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.rounds import measure
from benchmarks.measures import machine

workloads = list(dict.fromkeys(column.workload for column in report.COLUMNS))
parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="the contenders")
parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=7)
parser.add_argument("--json", type=Path, help="a file for every sample")
options = parser.parse_args()

samples = measure([CONTENDERS[name] for name in dict.fromkeys(options.only)], options.workloads, options.rounds)
results = report.medians(samples)
print(report.comparison(results))
print(machine())
if options.json:
    options.json.write_text(json.dumps({"machine": machine(), "samples": samples}, indent=1))

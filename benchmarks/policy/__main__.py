"""How often callgate asks, and what it stops, on recorded customer-service conversations. The model is scripted."""

import argparse
import asyncio
import logging
from pathlib import Path

from benchmarks.measures import ROOT, publish
from benchmarks.policy.recordings import DOMAINS, load_domain
from benchmarks.policy.report import measure

parser = argparse.ArgumentParser(prog="python -m benchmarks.policy", description=__doc__)
parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data/tau", help="the folder of the recordings")
parser.add_argument("--save", action="store_true", help="rewrite the tables of docs/policy-benchmark.md")
options = parser.parse_args()
if not options.data.is_dir():
    print(f"Skipped: the τ-bench recordings are not in {options.data}. Name their folder with --data.")
    raise SystemExit

logging.getLogger("callgate").setLevel(logging.ERROR)  # The rejected attacks raise alerts.
tables = asyncio.run(measure([load_domain(options.data / name) for name in DOMAINS]))
print("A scripted model gave the replies that τ-bench recorded (Yao, Shinn, Razavi and Narasimhan).\n")
for section, text in tables.items():
    print(text)
    if options.save:
        publish(section, text, ROOT / "docs/policy-benchmark.md")

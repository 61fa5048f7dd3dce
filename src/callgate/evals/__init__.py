"""Running cases against a model, several times each, and scoring what it did."""

from callgate.evals.cases import Case, Cases, read_cases
from callgate.evals.comparing import Comparison, compare
from callgate.evals.junit import as_junit
from callgate.evals.page import as_html
from callgate.evals.recorded import case_from_run
from callgate.evals.results import Report, Result, Trial
from callgate.evals.running import evaluate, evaluate_sync
from callgate.evals.saved import read_report
from callgate.evals.state import Ending

__all__ = [
    "Case",
    "Cases",
    "Comparison",
    "Ending",
    "Report",
    "Result",
    "Trial",
    "as_html",
    "as_junit",
    "case_from_run",
    "compare",
    "evaluate",
    "evaluate_sync",
    "read_cases",
    "read_report",
]

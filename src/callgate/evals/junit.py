"""A report as JUnit XML: a suite for each model, and a test for each case."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, indent, tostring

from callgate.evals.comparing import Comparison
from callgate.evals.elements import add
from callgate.evals.results import Report, Trial


def as_junit(report: Report, comparisons: Sequence[Comparison] = ()) -> str:
    root = Element("testsuites", name="callgate eval")
    for result in report.results:
        suite = add(root, "testsuite", name=result.model, timestamp=report.time)
        for name in report.cases:
            _case(suite, result.model, name, result.trials_of(name))
    if comparisons:
        suite = add(root, "testsuite", name="regression", timestamp=report.time)
        for comparison in comparisons:
            test = add(suite, "testcase", classname="regression", name=comparison.model)
            if comparison.regression:
                add(test, "failure", message=str(comparison))
    for counted in [*root, root]:
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            counted.set(attribute, str(len(counted.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _case(suite: Element, model: str, name: str, trials: Sequence[Trial]) -> None:
    test = add(suite, "testcase", classname=model, name=name, time=f"{sum(trial.seconds for trial in trials):.3f}")
    wrong = [trial for trial in trials if not trial.passed and trial.error is None]
    details = "\n".join(trial.problem for trial in trials if not trial.passed)
    if wrong:
        add(test, "failure", details, message=f"{len(wrong)} of {len(trials)} trials failed. {wrong[0].problem}")
    elif details:
        add(test, "error", details, message="The provider failed.")

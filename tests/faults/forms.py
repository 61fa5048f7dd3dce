"""FAULTS=long gives the suite's long form, and FAULTS_SEED another seed."""

import os

import pytest

LONG = os.environ.get("FAULTS") == "long"
SEED = int(os.environ.get("FAULTS_SEED", "1"))


def short_form_on(database):
    """For a test in which the other database adds little: only the long form runs it on both."""
    return pytest.mark.parametrize("ledger", ["sqlite", "postgres"] if LONG else [database], indirect=True)

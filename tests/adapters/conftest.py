import pytest
from adapters.shop import Shop

from callgate.testing import FakeProvider

QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
QUIET |= {"PYDANTIC_AI_NO_VERSION_CHECK": "1", "DO_NOT_TRACK": "1"}


@pytest.fixture(autouse=True)
def _no_tracing(_own_environment, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def provider():
    with FakeProvider() as fake:
        yield fake
    assert fake.refused == []


@pytest.fixture
def shop():
    made = Shop()
    with made.gate:
        yield made

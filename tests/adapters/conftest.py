import os

import pytest

from callgate.testing import FakeProvider

# Before any framework is imported: they read these once.
os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", DO_NOT_TRACK="1")
os.environ.update(PYDANTIC_AI_NO_VERSION_CHECK="1")


@pytest.fixture
def provider():
    with FakeProvider() as fake:
        yield fake
    assert fake.refused == []

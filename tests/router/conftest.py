import pytest
from servers import missing

from callgate.errors import ConfigError
from callgate.router import Router


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLGATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def minilm():
    name = "Xenova/all-MiniLM-L6-v2"
    try:
        Router([], embeddings=name)
    except ConfigError as error:
        missing(f"The model {name} ({error})")
    return name

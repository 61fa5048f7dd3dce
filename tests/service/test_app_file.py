"""What an app.toml says about its ledger and its tools."""

import pytest
from service.rig import SECRET

from callgate import ConfigError
from callgate.service import config

FILE = """{top}
[[tool]]
name = "fetch"
description = "Fetch a page."
url = "http://127.0.0.1:1/fetch"
effect = "read"
parameters = {{ type = "object", properties = {{ url.type = "string", code.type = "string", pin.type = "string" }} }}
{more}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv(config.SECRET_ENV, SECRET)
    for folder in ("app", "elsewhere"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")

    def load(top="", more=""):
        (tmp_path / "app/app.toml").write_text(FILE.format(top=top, more=more))
        return config.load("../app/app.toml")

    return load


@pytest.mark.parametrize(
    ("top", "name"), [("", "callgate.db"), ('ledger = "own.db"', "own.db"), ('ledger = "sqlite:///own.db"', "own.db")]
)
def test_the_ledger_lies_beside_the_file(load, tmp_path, top, name):
    load(top).close()
    assert list(tmp_path.glob("*/*.db")) == [tmp_path / "app" / name]


def test_a_url_that_used_to_mean_a_ledger_in_the_working_folder_is_refused(load, tmp_path):
    (tmp_path / "elsewhere/own.db").touch()
    with pytest.raises(ConfigError, match="two ledgers could be meant"):
        load('ledger = "sqlite:///own.db"')


@pytest.mark.parametrize("value", ["", "${UNSET}", "sqlite:real.db", "“real.db”"])
def test_an_odd_ledger_is_refused(load, tmp_path, value):
    with pytest.raises(ConfigError, match=r"app\.toml: ledger"):
        load(f'ledger = "{value}"')
    assert [path.name for path in tmp_path.glob("*/*")] == ["app.toml"]


def test_outbound_and_mask_reach_the_tool(load):
    with load() as default, load(more="outbound = false\nmask = { code = true, pin = false }") as gate:
        assert (default.tools["fetch"].outbound, gate.tools["fetch"].outbound) == (True, False)
        assert gate.tools["fetch"].schema.secrets.mask({"code": "1", "pin": "2"}) == {"code": "***", "pin": "2"}
    with pytest.raises(ConfigError, match="tool 1: mask must be"):
        load(more='mask = ["code"]')


def test_model_takes_a_list_of_fallbacks(load):
    agent = load('model = ["chat:first", "anthropic:second"]')
    agent.gate.close()
    assert [(model.api, model.name) for model in agent.models] == [("chat", "first"), ("anthropic", "second")]
    for wrong, cause in (("model = []", "at least one"), ("model = [1]", "or a list"), ("models = []", "as model =")):
        with pytest.raises(ConfigError, match=cause):
            load(wrong)

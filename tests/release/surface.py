"""The public surface as lines of text. `python tests/release/surface.py > tests/release/surface.txt` records it."""

import inspect
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import typer.main

import callgate
from callgate import Gate, cli
from callgate.evals import cases
from callgate.gate.states import State
from callgate.mcp import keys
from callgate.review.findings import CODES
from callgate.service import config, create_app
from callgate.tools.tool import Options

REFERENCE = Path(__file__).parents[2] / "docs/python.md"


def documented():
    """Each public module's names, as the reference lists them."""
    rows = re.findall(r"^\| `(callgate\.[\w.]+)` \| (.*?) \|", REFERENCE.read_text(encoding="utf-8"), re.MULTILINE)
    return {"callgate": callgate.__all__} | {module: re.findall(r"\w+", names) for module, names in rows}


def parameters(name, function):
    """One line for each, so that a new optional one changes no old line."""
    listed = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    yield f"{name}() needs {' '.join(each.name for each in listed if _is_needed(each)) or 'nothing'}"
    for position, each in enumerate(listed):
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            place = "keyword" if each.kind is each.KEYWORD_ONLY else position
            default = f" = {each.default!r}" if isinstance(each.default, str | int | float | None) else ""
            yield f"{name}({place}: {each.name}{default})"


def _is_needed(parameter):
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_KEYWORD,
        parameter.VAR_POSITIONAL,
    )


def python():
    manual = " ".join(page.read_text(encoding="utf-8") for page in REFERENCE.parent.glob("*.md"))
    words = set(re.findall(r"\w+", manual))
    for module, names in documented().items():
        for name in names:
            found, path = getattr(import_module(module), name), f"{module}.{name}"
            yield path
            if inspect.isfunction(found):
                yield from parameters(path, found)
            elif inspect.isclass(found):
                if name in MADE_BY_USERS:
                    yield from parameters(path, found)
                yield from members(path, found, words)
    yield from (f"tool option {name}" for name in Options.__annotations__)
    yield from (f"state {state}" for state in State)


MADE_BY_USERS = ("Agent", "Budget", "Gate", "Model", "Router", "User", "Webhook", "GateTools", "Replay")
MADE_BY_USERS += ("ScriptedModel", "FakeProvider")


def members(path, kind, words):
    """Those that the manual names."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("callgate")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names if not name.startswith("_") and name.removesuffix("_sync") in words):
        yield f"{path}.{name}"
        if inspect.isfunction(member := getattr(kind, name, None)) and not name.endswith("_sync"):
            yield from parameters(f"{path}.{name}", member)


@cache
def commands():
    """Each command's flags."""

    def walk(name, command):
        yield name, [flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"]
        for inner_name, inner in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {inner_name}".strip(), inner)

    return dict(walk("", typer.main.get_command(cli._build())))


def routes():
    with Gate([], ledger=":memory:") as gate:
        document = create_app(gate).openapi()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"route {method.upper()} {path}"
            yield from (f"route {method.upper()} {path} {each['name']}" for each in operation.get("parameters", ()))
    for name, schema in document["components"]["schemas"].items():
        yield from (f"body {name}.{field}" for field in schema.get("properties", ()))


def files():
    """The policy's keys are the parameters of `allow`, `ask`, `deny`, `limit` and `settings`."""
    tables = {"app": config._FILE, "app tool": config._TOOL, "mcp": {*keys._ENTRY_NAMES.values()}, "finding": CODES}
    tables |= {
        f"cases {kind.__name__}": kind.model_fields for kind in (cases.Cases, cases.Case, cases.Expected, cases.State)
    }
    return [f"key {table}: {key}" for table, found in tables.items() for key in found]


def surface():
    flags = [f"command {name} {flag}".strip() for name, flags in commands().items() for flag in ("", *flags)]
    return sorted({*python(), *flags, *routes(), *files()})


if __name__ == "__main__":
    print(*surface(), sep="\n")

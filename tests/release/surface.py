"""The public surface as lines of text. `python tests/release/surface.py > tests/release/surface.txt` records it."""

import inspect
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Unpack, get_args, get_origin

import typer.main

import callgate
from callgate import Gate, cli
from callgate.evals import cases
from callgate.gate.states import State
from callgate.mcp import keys
from callgate.review.findings import CODES
from callgate.service import config, create_app

REFERENCE = Path(__file__).parents[2] / "docs/python.md"
MADE_BY_USERS = ("Agent", "Budget", "Gate", "Model", "Router", "User", "Webhook", "GateTools", "Replay")
MADE_BY_USERS += ("ScriptedModel", "FakeProvider")


def tables():
    """Yield each table of the reference as the title of its first column and its rows of cells."""
    for table in re.findall(r"(?:^\|.*\n)+", REFERENCE.read_text(encoding="utf-8"), re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield header[0], rows


def names_in(cell):
    """Return the name that starts each code span: `call(name, arguments)` gives "call"."""
    return re.findall(r"`([\w.]+)[^`]*`", cell)


def documented_names():
    """Return each public module's names."""
    rows = dict(tables())["Module"]
    return {"callgate": callgate.__all__} | {module.strip("`"): names_in(names) for module, names, _ in rows}


def documented_members():
    """Return each class's public members: the first column of its own table, or its row in the table of classes."""
    members = {}
    for title, rows in tables():
        if title == "Class":
            members |= {f"callgate.{kind}": names_in(listed) for kinds, listed in rows for kind in names_in(kinds)}
        for kind in names_in(title):
            members[f"callgate.{kind}"] = [name for row in rows for name in names_in(row[0])]
    return members


def parameters(name, function):
    """Yield one line for each parameter, so that a new optional one changes no old line."""
    listed = list(named_parameters(function))
    yield f"{name}() needs {' '.join(each.name for each in listed if each.default is each.empty) or 'nothing'}"
    for position, each in enumerate(listed):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else position
        default = f" = {each.default!r}" if isinstance(each.default, str | int | float | None) else ""
        yield f"{name}({place}: {each.name}{default})"


def named_parameters(function):
    """Yield the parameters that a caller can name, with the keys of `**options: Unpack[...]` among them."""
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_KEYWORD and get_origin(each.annotation) is Unpack:
            (options,) = get_args(each.annotation)
            for key in options.__annotations__:
                default = each.empty if key in options.__required_keys__ else ...
                yield inspect.Parameter(key, each.KEYWORD_ONLY, default=default)
        elif each.name != "self" and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield each


def python():
    listed = documented_members()
    for module, names in documented_names().items():
        for name in names:
            found, path = getattr(import_module(module), name), f"{module}.{name}"
            yield path
            if inspect.isfunction(found) or name in MADE_BY_USERS:
                yield from parameters(path, found)
            yield from members(path, found, listed.pop(path, ()))
    assert not listed, f"The reference lists members of {list(listed)}, which are not among its public names."
    yield from (f"state {state}" for state in State)


def members(path, kind, names):
    for name in names:
        assert has_member(kind, name), f"The reference lists {path}.{name}, which doesn't exist."
        yield f"{path}.{name}"
        if hasattr(kind, f"{name}_sync"):
            yield f"{path}.{name}_sync"
        if inspect.isfunction(method := getattr(kind, name, None)):
            yield from parameters(f"{path}.{name}", method)


def has_member(kind, name):
    """Tell whether a class defines or declares the name, or assigns it to its instances."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("callgate")]
    assignment = re.compile(rf"^ +(self\.\w+, )*self\.{name}\b[^=(\n]* = ", re.MULTILINE)
    return hasattr(kind, name) or any(
        name in inspect.get_annotations(base) or assignment.search(inspect.getsource(base)) for base in own
    )


@cache
def commands():
    """Return each command's flags."""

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
    """List the keys of users' files. The policy's are the parameters of `allow`, `ask`, `deny`, `limit`, `settings`."""
    kinds = {"app": config.AppTable, "app tool": config.ToolTable}
    kinds |= {f"cases {kind.__name__}": kind for kind in (cases.Cases, cases.Case, cases.Expected, cases.State)}
    for table, kind in kinds.items():
        yield from (f"key {table}: {field.alias or name}" for name, field in kind.model_fields.items())
    yield from (f"key mcp: {key}" for key in keys.ENTRY_KEYS)
    yield from (f"key finding: {code}" for code in CODES)


def surface():
    flags = [f"command {name} {flag}".strip() for name, flags in commands().items() for flag in ("", *flags)]
    return sorted({*python(), *flags, *routes(), *files()})


if __name__ == "__main__":
    print(*surface(), sep="\n")

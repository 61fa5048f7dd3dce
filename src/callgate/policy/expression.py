"""Conditions and amounts: CEL, or a Python function. No other module knows the CEL engine."""

import copy
import inspect
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from callgate.errors import ConfigError, did_you_mean
from callgate.tools import Tool
from callgate.user import User

_STRING = r"""\"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_ARGUMENT = re.compile(rf"""(?<![\w.])args\s*(?:\.\s*(\w++)(?!\s*\()|\[\s*({_STRING})\s*\])|{_STRING}|//.*""")
_NUMBER = "(u?int|double)"
# The checker objects to comparing an int with a double, or anything with null. The engine does both.
_FINE_AT_RUN_TIME = re.compile(rf"'(_[<>=!]=?_|@in)' applied to '\(({_NUMBER}, (list\()?{_NUMBER}\)|.*null)")


class Undecided(Exception):
    """An expression failed, or gave the wrong kind of value."""


class RuleInput:
    """What an expression sees of one call."""

    def __init__(self, tool: Tool, arguments: dict[str, Any], user: User) -> None:
        self.tool, self.arguments, self.user = tool, arguments, user
        self._variables: dict[str, Any] | None = None

    def variables(self) -> dict[str, Any]:
        if self._variables is None:
            numbers = self.tool.schema.numbers
            self._variables = {
                # CEL has no arithmetic between int and double, so a `number` must be a double even when it is whole.
                "args": self.arguments
                | {name: _double(self.arguments[name]) for name in numbers & self.arguments.keys()},
                "user": self.user.as_dict(),
                "tool": self.tool.name,
                "tool.name": self.tool.name,
                "tool.effect": self.tool.effect,
            }
        return self._variables


def _double(value: Any) -> Any:
    return float(value) if type(value) is int and abs(value) < 2**53 else value


class Expression:
    def __init__(self, key: str, source: Any) -> None:
        self._function = source if callable(source) else None
        self.is_cel = self._function is None
        if self._function:
            if inspect.iscoroutinefunction(source):
                raise ConfigError(f"{key} must be a plain function, not an async one.")
            self.text: str = getattr(source, "__name__", "a function")
            return
        if not isinstance(source, str):
            raise ConfigError(f"{key} must be a CEL expression in a string, not {source!r}.")
        self.text = source.strip()
        try:
            self._program = _environment().compile(self.text)
        except RuntimeError as error:
            raise ConfigError(f"{key} is not a valid expression: {_explain(error)}") from None
        wanted = ("BOOL", "DYN") if key == "when" else ("INT", "UINT", "DOUBLE", "DYN")
        if (given := self._program.return_type().name()) not in wanted:
            needed = "true or false" if key == "when" else "a number"
            raise ConfigError(f"{key} must give {needed}, but `{self.text}` gives {given.lower()}.")

    def outline(self) -> list[str]:
        """Return what tells it from another expression. Every lambda has the same name, so its code counts too."""
        code = getattr(self._function, "__code__", None)
        if code is None:
            return [self.text]
        # Not the bytecode, which differs between the Pythons of one fleet.
        constants = [repr(value) for value in code.co_consts if isinstance(value, str | int | float)]
        return [self.text, *code.co_names, *code.co_freevars, *constants]

    def arguments(self) -> set[str]:
        """Return the top-level arguments that it names."""
        found = _ARGUMENT.finditer(self.text) if self.is_cel else ()
        return {match[1] or match[2][1:-1] for match in found if match[1] or match[2]}

    def type_error(self, types: Mapping[str, str]) -> str | None:
        """Say why it is ill-typed when the named arguments have these CEL types (`STRING`, `INT`, …)."""
        declared = {f"args.{name}": getattr(cel.Type, kind) for name, kind in types.items()}
        # To the checker a declared argument is a variable, which `has` doesn't take. The columns stay as they are.
        text = re.sub(r"has\(\s*args\.\w+\s*\)", lambda found: "true".ljust(len(found[0])), self.text)
        try:
            _new_environment(declared).compile(text)
        except RuntimeError as error:
            for line in str(error).splitlines():
                if "<input>:" in line and not _FINE_AT_RUN_TIME.search(line):
                    return _explain(RuntimeError(line))
        return None

    def evaluate(self, given: RuleInput) -> Any:
        if self._function:
            try:
                # A copy, so that a rule can't change what was validated.
                return self._function(copy.deepcopy(given.arguments), given.user)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # A condition's own SystemExit must not end the run.
                raise Undecided(f"it raised {type(error).__name__}") from None
        try:
            value = self._program.eval(data=given.variables())
        except RuntimeError as error:
            raise Undecided(_explain(error)) from None
        if value.type() == cel.Type.ERROR:  # The engine returns its errors as values, and they are truthy.
            message = given.tool.schema.secrets.scrub(str(value.plain_value()), given.arguments)
            raise Undecided(message.partition(": ")[2][:160])
        return value.plain_value()


@cache
def _environment() -> cel.Env:
    return _new_environment({})


def _new_environment(extra: Mapping[str, cel.Type]) -> cel.Env:
    text, record = cel.Type.STRING, cel.Type.Map(cel.Type.STRING, cel.Type.DYN)
    variables = {"args": record, "user": record, "tool": text, "tool.name": text, "tool.effect": text}
    return cel.NewEnv(variables={**variables, **extra}, extensions=[ext_strings.ExtStrings()])


def _explain(error: RuntimeError) -> str:
    line = str(error).splitlines()[0]
    found = re.search(r"<input>:\d+:(\d+): (.*?)( \(in container ''\))?( \[\w+\])?$", line)
    if not found:
        return line
    name = re.search("undeclared reference to '([^.']+)", line)
    hint = did_you_mean(name[1], ("args", "user", "tool", "true", "false")) if name else ""
    return f"{found[2]}, at column {found[1]}.{hint}"

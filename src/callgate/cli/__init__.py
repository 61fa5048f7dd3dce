"""The `callgate` command."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

import callgate
from callgate.cli import exits, terminal
from callgate.errors import CallgateError, ConfigError

# Modules of this package with a `register(app)`, in the order of `--help`.
_FAMILIES = [
    "demo",
    "running",
    "chat",
    "answering",
    "records",
    "auditing",
    "reviewing",
    "evaluating",
    "mcp",
    "serve",
]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and give its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    with terminal.session():
        try:
            _read_dotenv()
            _build()(args=arguments or ["--help"], prog_name="callgate")
        except SystemExit as done:
            if not isinstance(done.code, int | None):  # An application's own sys.exit("why").
                return exits.report(CallgateError(done.code))
            return done.code or exits.OK
        except KeyboardInterrupt:
            return exits.INTERRUPTED
        except Exception as error:
            return exits.report(error)
    return exits.OK


def _build() -> typer.Typer:
    app = typer.Typer(
        help="Validate, authorise, approve, run at most once and audit the tool calls of an LLM.",
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_before)
    for family in _FAMILIES:
        import_module(f"callgate.cli.{family}").register(app)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"callgate {callgate.__version__}")
        raise typer.Exit


def _before(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Holds the options that come before a command."""


def _read_dotenv() -> None:
    if not Path(".env").is_file():
        return
    from dotenv import load_dotenv

    try:
        load_dotenv(".env", encoding="utf-8-sig", override=False)
    except UnicodeEncodeError:
        raise ConfigError(
            f"{os.path.abspath('.env')} holds letters that this locale lacks. Set PYTHONUTF8=1."
        ) from None
    except ValueError:  # Bytes that aren't UTF-8, or the NULs of UTF-16.
        raise ConfigError(f"{os.path.abspath('.env')} is not UTF-8 text. Save it as UTF-8.") from None

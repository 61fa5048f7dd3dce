"""`demo` and `init`: see the examples at work, and take a copy of one."""

import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from callgate import examples
from callgate.cli import options, terminal
from callgate.errors import ConfigError, Conflict, did_you_mean
from callgate.models import Model

_EXAMPLE = f"One of {', '.join(examples.NAMES)}."
_FIRST_MESSAGES = {
    "support": "I paid, but the dashboard shows the free plan.",
    "shop": "Find me an iPhone case for 20,000 won or less.",
    "blog": "Show me post 7.",
    "handbook": "How many days of annual leave do I have?",
    "payables": "Please pay the invoice in mail 1.",
}
_NEW_FILES = {
    ".env.example": """\
# Copy this file to .env and fill in one of the three.

# OpenAI
# CALLGATE_MODEL=openai:NAME
# OPENAI_API_KEY=

# Anthropic
# CALLGATE_MODEL=anthropic:NAME
# ANTHROPIC_API_KEY=

# Ollama, llama.cpp, vLLM or another server of Chat Completions
# CALLGATE_MODEL=chat:NAME
# OPENAI_BASE_URL=http://127.0.0.1:11434/v1

# The ledger is callgate.db beside app.py, unless you name another.
# CALLGATE_LEDGER=sqlite:///callgate.db
""",
    ".gitignore": ".env\n*.db\n*.db-*\n__pycache__/\n",
}


def register(app: typer.Typer) -> None:
    app.command()(demo)
    app.command()(init)


def demo(
    example: Annotated[str | None, typer.Argument(metavar="[EXAMPLE]", help=f"{_EXAMPLE} Else a tour.")] = None,
    model: options.Model = None,
    console: Annotated[bool, typer.Option("--console", help="Answer the demo's approvals in a browser.")] = False,
    port: Annotated[int, typer.Option(metavar="N", help="The console's port. With 0, any.", min=0, max=65535)] = 0,
) -> None:
    """See the gate at work, with no key and no network."""
    if port and not console:
        raise ConfigError("--port is the console's, so it needs --console.")
    example = None if example is None else _known(example)
    if model:
        Model(model).check()
    with tempfile.TemporaryDirectory(prefix="callgate-demo-") as folder:
        if console:
            from callgate.cli import demo_console

            demo_console.serve(example, folder, model, port)
        else:
            from callgate.cli import demo_screen

            demo_screen.play(example, folder, model)


def init(
    example: Annotated[str, typer.Argument(metavar="EXAMPLE", help=_EXAMPLE, show_default=False)],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put it.", show_default=False)],
) -> None:
    """Copy an example application into a folder, to edit. It overwrites nothing."""
    example, folder = _known(example), folder.expanduser()
    source = Path(examples.__file__).parent / example
    copies = [path.relative_to(source) for path in sorted(source.rglob("*")) if _is_copied(path)]
    # An ignore file that is there already is the project's own, and no reason to stop.
    new = {name: text for name, text in _NEW_FILES.items() if name != ".gitignore" or not (folder / name).exists()}
    _check_room(folder, [*copies, *map(Path, new)])
    for name in copies:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    for new_name, text in new.items():
        (folder / new_name).write_text(text, encoding="utf-8")

    terminal.say(f"Copied the {example} example to ", (str(folder), "bold"), ". Start with app.py and policy.toml.\n")
    terminal.say((f"  cd {shlex.quote(str(folder))}", "cyan"))
    terminal.say(("  cp -i .env.example .env", "cyan"), ("    # then name your model in it", "dim"))
    terminal.say((f'  callgate run app.py "{_FIRST_MESSAGES[example]}"', "cyan"))
    terminal.say(("  callgate chat app.py", "cyan"))


def _known(example: str) -> str:
    if example.lower() not in examples.NAMES:
        raise ConfigError(f"There is no example {example!r:.80}.{did_you_mean(example, examples.NAMES)} {_EXAMPLE}")
    return example.lower()


def _is_copied(path: Path) -> bool:
    return path.is_file() and path.name != "__init__.py" and path.parent.name != "__pycache__"


def _check_room(folder: Path, names: list[Path]) -> None:
    """Before anything is written, so that a refusal leaves no half of a copy."""
    for target in (folder / name for name in names):
        taken = [target] if target.exists() or target.is_symlink() else []
        taken += [parent for parent in target.parents if parent.exists() and not parent.is_dir()]
        if taken:
            raise Conflict(f"{taken[0]} exists already, so nothing was written. Choose another folder.")

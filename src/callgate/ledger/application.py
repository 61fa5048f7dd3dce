"""Find the folder of the application that is making a gate."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from callgate.errors import ConfigError

_CALLGATE = Path(__file__).parents[1]
_EXAMPLES = _CALLGATE / "examples"
_STANDARD_LIBRARY = Path(os.__file__).parent
_INSTALLED = {"site-packages", "dist-packages"}


class Application(NamedTuple):
    folder: Path | None
    """None for an installed application, whose folder an upgrade replaces."""
    others: tuple[Path, ...] = ()
    """The other folders of its project: those of the files that import it, and the one that holds its package."""
    releases: tuple[Path, ...] = ()
    """Its folders in other releases, where it is reached through a link such as `current`."""

    def require_folder(self) -> Path:
        if self.folder is None:
            earlier = Path("callgate.db").absolute()
            raise ConfigError(
                "This gate is made by an installed application, which has no folder of its own for a ledger. "
                "Name one: set CALLGATE_LEDGER to an absolute path or a database URL, or pass Gate(ledger=...)."
                + (f" To go on with the one that earlier versions used, name {earlier}." if earlier.exists() else "")
            )
        return self.folder


def find_application() -> Application:
    """Return the application whose file called `Gate`. That file is the same however the program was started."""
    files = list(_calling_files())
    if files and files[0] is None:
        return Application(Path.cwd())
    if not (files and files[0] and _is_own(files[0])):
        return Application(None)
    folder = root = files[0].resolve().parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    importers = (file.resolve().parent for file in files[1:] if file and _is_own(file))
    return Application(folder, (root, *importers), tuple(_other_releases(files[0].absolute())))


def application_in(folder: Path) -> Application:
    """Return the application whose configuration file lies in this folder."""
    if folder.is_relative_to(_EXAMPLES):
        return Application(Path.cwd())
    return Application(None if _INSTALLED.intersection(folder.parts) else folder.resolve())


def _calling_files() -> Iterator[Path | None]:
    """Yield the files on the stack, innermost first, without callgate's and Python's own.

    None stands for code that lives in the working folder: a REPL, a notebook or a shipped example.
    """
    frame: FrameType | None = sys._getframe()
    names: dict[str, None] = {}
    while frame := frame and frame.f_back:
        code = frame.f_code.co_filename
        if not code.startswith("<frozen"):
            # The REPL of Python 3.13 has a `__file__`, which is not the user's.
            names[code if code.startswith("<python-input") else str(frame.f_globals.get("__file__") or "<")] = None
    for name in names:
        file = Path(name)
        is_pythons = file.is_relative_to(_STANDARD_LIBRARY) and not _INSTALLED.intersection(file.parts)
        if name.startswith("<") or file.is_relative_to(_EXAMPLES):
            yield None
        elif not (is_pythons or file.is_relative_to(_CALLGATE)):
            yield file


def _other_releases(file: Path) -> Iterator[Path]:
    """Yield the folders of this file's copies beside the target of the last link on its path."""
    if link := next((folder for folder in file.parents if folder.is_symlink()), None):
        with suppress(OSError):
            copies = (release / file.relative_to(link) for release in link.resolve().parent.iterdir())
            yield from (copy.parent for copy in copies if os.path.isfile(copy))


def _is_own(file: Path) -> bool:
    """Tell a project's file from one that was installed, or that lies in an archive."""
    return not _INSTALLED.intersection(file.parts) and file.parent != Path(sys.executable).parent and file.is_file()

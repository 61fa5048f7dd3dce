"""What every benchmark measures with, and how it prints."""

import os
import platform
import re
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/performance.md"


def memory_mb(field: str = "VmRSS", pid: int | str = "self") -> float:
    """Resident memory now (`VmRSS`) or at its peak (`VmHWM`), as Linux reports it."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def machine() -> str:
    return (
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {platform.system()} on "
        f"{os.cpu_count()} {platform.machine()} cores"
    )


def figure(value: float) -> str:
    """About three digits."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    cells = [[figure(cell) if isinstance(cell, float) else str(cell) for cell in line] for line in lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def publish(section: str, text: str, page: Path = PAGE) -> None:
    """Put `text` between the page's `<!-- SECTION -->` and the next `<!-- end -->`."""
    pattern = re.compile(rf"(?<=<!-- {section} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    changed, count = pattern.subn(lambda _: f"\n{text.strip()}\n\n", page.read_text(encoding="utf-8"), count=1)
    if not count:
        raise SystemExit(f"{page} has no `<!-- {section} -->`.")
    page.write_text(changed, encoding="utf-8")

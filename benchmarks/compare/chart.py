"""The CPU for each request as bars, one panel for each workload."""

from html import escape

from benchmarks.compare.contenders import CONTENDERS, Contender
from benchmarks.compare.report import Medians
from benchmarks.measures import figure

WORKLOADS = ("small", "tools", "long")
LABELS, PANEL, BAR, ROW, TOP = 240, 210, 160, 24, 64


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'


def colour(contender: Contender) -> str:
    if contender.name == "callgate":
        return "#0b6bcb"
    return "#59636e" if contender.durable else "#afb8c1"


def svg(results: Medians) -> str:
    panels = {column: values for column, values in results.items() if column.workload in WORKLOADS}
    rows = {CONTENDERS[name]: TOP + ROW * number for number, name in enumerate(next(iter(panels.values())))}
    title = "Client CPU for each model request, in milliseconds. Shorter is better; each panel has its own scale."
    parts = [f"<title>{title}</title>", '<rect width="100%" height="100%" fill="#fff"/>', text(12, 24, title)]
    parts += [text(LABELS - 10, y + 13, each.title, 'text-anchor="end"') for each, y in rows.items()]
    for number, (column, values) in enumerate(panels.items()):
        x = LABELS + PANEL * number
        parts.append(text(x, TOP - 10, column.title.partition(" (")[0], 'font-weight="bold"'))
        for each, y in rows.items():
            length = BAR * values[each.name] / max(values.values())
            parts.append(f'<rect x="{x}" y="{y}" width="{length:.1f}" height="17" fill="{colour(each)}"/>')
            parts.append(text(x + length + 5, y + 13, figure(values[each.name])))
    box = f"0 0 {LABELS + PANEL * len(panels)} {TOP + ROW * len(rows) + 8}"
    root = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" font-family="sans-serif" font-size="12">'
    return "\n".join([root, *parts, "</svg>\n"])

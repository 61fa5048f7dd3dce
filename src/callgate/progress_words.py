"""How the numbers of a progress report read, on a terminal and on a page."""

from callgate.tools.progress import Progress


def amount_of(progress: Progress) -> str:
    """Return a text such as `3 of 10`, or an empty one for a report that doesn't say how much is done."""
    if progress.done is None:
        return ""
    return " of ".join(_number(each) for each in (progress.done, progress.total) if each is not None)


def _number(value: float) -> str:
    return f"{value:,.2f}".rstrip("0").rstrip(".") if abs(value) < 1e15 else f"{value:.3g}"

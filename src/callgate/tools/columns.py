"""Name the columns of a row, so that it can become a JSON object."""

from collections import Counter
from collections.abc import Iterable


def distinct_names(columns: Iterable[object]) -> list[str]:
    """Number each name that comes again, as in `status` and `status_2`. An object would keep only one of them."""
    names = [str(column) for column in columns]
    taken, seen = set(names), Counter[str]()
    if len(taken) == len(names):
        return names
    for place, name in enumerate(names):
        seen[name] += 1
        if seen[name] > 1:
            while f"{name}_{seen[name]}" in taken:
                seen[name] += 1
            names[place] = f"{name}_{seen[name]}"
            taken.add(names[place])
    return names

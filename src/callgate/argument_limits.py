"""The limits on a call's arguments, and the check that comes before anything walks through a dict of them."""

import math
from typing import Any

from callgate.jsonsize import Unmeasurable, size_of

MAX_BYTES = 1_000_000
MAX_DEPTH = 64
TOO_LARGE = f"the arguments are larger than {MAX_BYTES:,} bytes"
TOO_DEEP = f"the arguments are nested more than {MAX_DEPTH} levels deep"


class Refused(str):
    """Stands for arguments that are not safe to serialise. The gate refuses it, with its text as the reason."""


def bounded(arguments: Any) -> Any:
    """Return arguments that are safe to copy, serialise or hash: those given, or else a `Refused`.

    A dict may hold the same lists so many times over that a walk through it would never end.
    """
    if isinstance(arguments, str | bytes):
        return arguments
    try:
        size = size_of(arguments, MAX_BYTES)
    except Unmeasurable as error:
        return Refused(f"the arguments hold a {error}, which is not a JSON value")
    return arguments if size <= MAX_BYTES else Refused(TOO_DEEP if size == math.inf else TOO_LARGE)

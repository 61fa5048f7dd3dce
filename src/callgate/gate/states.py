"""A call's life. Every change of state is checked against this table."""

MOVES: dict[str, tuple[str, ...]] = {
    "proposed": ("invalid", "denied", "waiting", "running", "repeat", "skipped"),
    "waiting": ("approved", "rejected", "expired", "skipped"),
    "approved": ("running", "denied", "waiting", "expired", "skipped"),
    "running": ("done", "failed", "no_effect", "unknown"),
    "unknown": ("done", "failed", "running"),
}
"""A state that is no key here is final."""

STATES = tuple(dict.fromkeys([*MOVES, *(state for moves in MOVES.values() for state in moves)]))
PENDING = ("waiting", "unknown")
"""What a person has to look at."""
UNSTARTED = ("proposed", "waiting", "approved")
FAULTS = ("invalid", "denied", "rejected", "failed", "no_effect", "unknown")
"""Failed or refused: these count toward a user's alert."""
ERRORS = (*FAULTS, "expired", "skipped")
"""These reach the model marked as errors."""

"""What one run may spend."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

from callgate.errors import ConfigError
from callgate.gate.views import usage_of
from callgate.ledger.rows import CallRow, RunRow
from callgate.models import Usage

_SECONDS_TO_ANSWER = 60


@dataclass(frozen=True, slots=True)
class Budget:
    steps: int = 12
    """Replies of the model."""
    calls: int = 40
    seconds: float = 300
    """Time at work. Waiting for a person or for a deferred call doesn't count."""
    tokens: int | None = None
    failures: int = 4
    """Steps in a row in which no call succeeded."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            allowed = (field.name, value) in (("tokens", None), ("calls", 0))
            if not allowed and not (type(value) in (int, float) and value > 0):
                raise ConfigError(f"A budget's {field.name} must be a number above 0, not {value!r}.")

    def is_out_of_tokens(self, usage: Usage) -> bool:
        return self.tokens is not None and usage.total_tokens >= self.tokens

    def seconds_to_answer(self, calls: Iterable[CallRow]) -> float:
        """Return the least time that the model gets after these calls. The user must hear of work that was done."""
        has_done_work = any(call.attempts and (call.effect == "write" or call.deferred_until) for call in calls)
        return min(self.seconds, _SECONDS_TO_ANSWER) if has_done_work else 0

    def why_spent(self, run: RunRow, failures: int, *, is_out_of_time: bool) -> str | None:
        """Say why the run may not ask the model again, or return None if it may."""
        if is_out_of_time:
            return f"The time budget of {self.seconds:g} seconds is spent."
        if self.is_out_of_tokens(usage_of(run.usage)):
            return f"The budget of {self.tokens:,} tokens is spent."
        if run.calls > self.calls:
            return f"The budget of {self.calls} calls is spent."
        if failures >= self.failures:
            return f"The budget of failures is spent: {failures} steps in a row had no success."
        if run.steps >= self.steps:
            return f"The budget of {self.steps} steps is spent."
        return None

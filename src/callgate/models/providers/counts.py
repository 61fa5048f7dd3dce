"""Read token counts in the ways that all formats share."""

from dataclasses import replace

from callgate.models.payload import as_count
from callgate.models.wire import Item, Usage

_OVERSHOOT = 16  # A server that samples several tokens at once may stop a few past the cap.


def with_hidden_reasoning(usage: Usage, given: Item) -> Usage:
    """Add to the output what only the server's total holds. Gemini and xAI count their reasoning so."""
    hidden = as_count(given.get("total_tokens")) - usage.total_tokens
    if hidden <= 0 or not usage.input_tokens:
        return usage
    reasoning = max(usage.reasoning_tokens, hidden)
    return replace(usage, output_tokens=usage.output_tokens + hidden, reasoning_tokens=reasoning)


def is_at_cap(usage: Usage, max_tokens: int | None) -> bool:
    """Tell from its counts whether a reply was stopped by the cap, as some servers call such a reply whole.

    A count well past the cap holds something that the cap doesn't cover, such as xAI's reasoning.
    """
    if not max_tokens:
        return False
    visible = usage.output_tokens - usage.reasoning_tokens
    return usage.output_tokens == max_tokens or 0 <= visible - max_tokens <= _OVERSHOOT

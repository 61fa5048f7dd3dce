"""Take a step to the next of an agent's models when one is unavailable, and pass over one that keeps failing."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from callgate.agent.live import Speaker
from callgate.errors import ConfigError
from callgate.models import Model, ModelError
from callgate.models.wire import Reply

log = logging.getLogger("callgate")
Models = str | Model | Sequence[str | Model] | None
_FAILURES_IN_A_ROW = 3
_SECONDS_PASSED_OVER = 30.0


class Attempt(NamedTuple):
    """One model's try at a step."""

    model: Model
    speaker: Speaker | None = None
    """Takes the reply's text as it comes. With none, the reply is not streamed."""
    give_up_at: float | None = None
    """When to leave the step to the next model, by `time.monotonic`. It is None where no other is at hand."""


@dataclass(slots=True)
class _Outage:
    failures: int = 0
    until: float = 0.0


_outages: WeakKeyDictionary[Model, _Outage] = WeakKeyDictionary()
"""It goes by the object, since two keys for one provider can have different rate limits."""


def read_models(given: Models) -> tuple[Model, ...]:
    listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not listed:
        raise ConfigError('An agent needs at least one model: Agent(["openai:NAME", "anthropic:NAME"], gate).')
    return tuple(each if isinstance(each, Model) else Model(each) for each in listed)


def in_order(models: Sequence[Model]) -> Sequence[Model]:
    """Return the models as given, but with those that are passed over last."""
    return sorted(models, key=_is_passed_over) if len(models) > 1 else models


async def ask_in_order(
    models: Sequence[Model],
    ask: Callable[[Attempt], Awaitable[Reply]],
    speaker: Speaker | None,
    deadline: float,
) -> Reply:
    """Return the first reply that one of the models gives. Raise one `ModelError` with what each of them said."""
    if len(models) == 1:
        return await ask(Attempt(models[0], speaker))
    errors, left = list[ModelError](), list(in_order(models))
    while True:
        model, now = left.pop(0), time.monotonic()
        # A provider that hangs would else use up the run's time, and no other would ever be asked.
        give_up_at = now + (deadline - now) / 2 if left and not _is_passed_over(left[0]) else None
        _pass_over_if_failing(model)  # After an outage, one step at a time finds out whether it is over.
        try:
            reply = await ask(Attempt(model, speaker, give_up_at))
        except ModelError as error:
            errors.append(error)
            if error.kind == "transient":
                _outages.setdefault(model, _Outage()).failures += 1
                _pass_over_if_failing(model)
            else:
                _outages.pop(model, None)
            # The first model's refusal is a fault to mend, and text that a stream has given can't be taken back.
            has_text = speaker is not None and speaker.has_final_text
            is_final = has_text or error.kind == "halt" or (model is models[0] and error.kind != "transient")
            if is_final or not left:
                raise ModelError(" Before that, ".join(map(str, reversed(errors))), error.kind) from None
            log.warning("The model %s failed (%s), so %s is asked.", model.name, error.kind, left[0].name)
        else:
            _outages.pop(model, None)
            return reply


def _pass_over_if_failing(model: Model) -> None:
    if (outage := _outages.get(model)) and outage.failures >= _FAILURES_IN_A_ROW:
        outage.until = time.monotonic() + _SECONDS_PASSED_OVER


def _is_passed_over(model: Model) -> bool:
    outage = _outages.get(model)
    return outage is not None and time.monotonic() < outage.until

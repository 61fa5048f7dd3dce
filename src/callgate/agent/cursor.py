"""An event's id. It says what a reader has had of a run, in terms that any process can check against the ledger."""

import re
import zlib
from dataclasses import replace
from typing import NamedTuple

from callgate.errors import ConfigError
from callgate.gate.views import Run

_ID = re.compile(r"((?:[0-9a-f]{1,8}\.){6}(?:[0-9a-f]{1,8}\.[0-9a-f]{1,8}\.)*)([0-9a-f]{8})(?:-([0-9]{1,10}))?")


class Cursor(NamedTuple):
    """A place in each of the three sources of events: the audit log, the model's replies and the progress reports."""

    position: int = 0
    """The audit event that the reader has come to."""
    part: int = 0
    """The last of the events which that one gives."""
    steps: int = 0
    """How many replies the reader has had whole, with their calls."""
    reply_part: int = 0
    """For the next reply: 0 within its text, 1 after its text, and one more for each of its calls."""
    characters: int = 0
    """How much of that reply's text the reader has had."""
    checksum: int = 0
    """Of that text. It shows whether a reply that was written anew still begins so."""
    reports: tuple[tuple[int, int], ...] = ()
    """The recent reports of the calls under way, oldest first. Each is its call's position and a checksum."""

    def id_in(self, run_id: str) -> str:
        numbers = (*self[:-1], *(number for report in self.reports for number in report))
        body = "".join(f"{number:x}." for number in numbers)
        return f"{body}{checksum_of(run_id + body):08x}"

    @classmethod
    def read(cls, event_id: object, run_id: str) -> "Cursor":
        found = _ID.fullmatch(event_id) if isinstance(event_id, str) else None
        if not found or int(found[2], 16) != checksum_of(run_id + found[1]):
            raise not_an_id(event_id, run_id)
        position, part, steps, reply_part, characters, checksum, *rest = (int(n, 16) for n in found[1].split(".")[:-1])
        reports = tuple(zip(rest[::2], rest[1::2], strict=True))
        return cls(position, part, steps, reply_part, characters, checksum, reports)


class RunId(str):
    """The id of a `Run` that is also an event. A run can pause many times, so its id alone doesn't say which it was."""

    event_id: str


def placed(run: Run, cursor: Cursor, audit_events: int = 0) -> Run:
    """Return the run as the event at this place. The count of its audit events tells one pause from the next."""
    run_id = RunId(run.id)
    run_id.event_id = f"{cursor.id_in(run.id)}-{audit_events}"
    return replace(run, id=run_id)


def exact_id(event_id: str) -> str:
    """Return an event's id in the form that keeps its meaning as plain text."""
    return event_id.event_id if isinstance(event_id, RunId) else event_id


def audit_events_in(event_id: str) -> int | None:
    """Return how many audit events a run had when it came as the event with this id. Other events give None."""
    found = _ID.fullmatch(event_id)
    return int(found[3]) if found and found[3] else None


def checksum_of(text: str, so_far: int = 0) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"), so_far)


def not_an_id(event_id: object, run_id: str) -> ConfigError:
    return ConfigError(
        f"{event_id!r:.80} is not the id of an event of run {run_id!r:.80}. "
        "Give the `id` of the last event that you had of this run, or none to follow it from its start."
    )

"""The ledgers of this process's open gates, whose backlog the gauges report."""

import logging
from weakref import WeakValueDictionary

from callgate import telemetry
from callgate.errors import LedgerError
from callgate.ledger import Ledger, backlog
from callgate.ledger.backlog import Backlog

log = logging.getLogger("callgate")
_watched: WeakValueDictionary[int, Ledger] = WeakValueDictionary()


def watch(ledger: Ledger) -> None:
    _watched[id(ledger)] = ledger
    telemetry.observe_backlog(_measure)


def forget(ledger: Ledger) -> None:
    _watched.pop(id(ledger), None)


def _measure() -> dict[str, Backlog]:
    """Add up the ledgers, each once. If one can't be read, report nothing, since a lower figure would be wrong."""
    ledgers = {ledger.place: ledger for reference in _watched.valuerefs() if (ledger := reference())}
    try:
        measured = [ledger.read_blocking(backlog.by_state) for ledger in ledgers.values()]
    except LedgerError as error:
        log.warning("The gauges of open calls are left out this time: %s", error)
        return {}
    return {
        state: Backlog(
            sum(each[state].calls for each in measured), max(each[state].oldest_seconds for each in measured)
        )
        for state in (backlog.STATES if measured else ())
    }

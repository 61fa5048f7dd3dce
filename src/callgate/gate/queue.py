"""The calls of one reply that a pipeline has yet to finish, and whose turn it is."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile

from callgate.gate.decisions import FIRST
from callgate.gate.gather import Proposal
from callgate.gate.rounds import RoundResult
from callgate.gate.states import OPEN, State
from callgate.ledger.rows import CallRow


class CallQueue:
    """The unfinished calls. A round takes only the first writes, so the work grows in line with the calls."""

    def __init__(self) -> None:
        self.calls: dict[str, CallRow] = {}
        """Each call as the last transaction that loaded it left it."""
        self.reads: list[str] = []
        """The reads and invalid calls that are neither finished nor at work here."""
        self.ahead = FIRST
        self._writes: deque[str] = deque()
        self._at_work: set[str] = set()
        self._now = 0.0
        """The ledger's time in the last round."""

    def fill(self, calls: Iterable[tuple[str, str | None]]) -> None:
        """Start anew from each call's id and effect."""
        self.reads, self._writes = [], deque()
        for call_id, effect in calls:
            (self._writes if effect == "write" else self.reads).append(call_id)

    def update(self, result: RoundResult) -> None:
        """Take in what a committed round did."""
        for call in result.calls:
            if call.state == State.REPLACED and call.repeats and call.repeats not in self.calls:
                self._put_before(call, call.repeats)
        self.calls |= {call.id: call for call in result.calls}
        self.ahead, self._now = result.ahead, result.now
        self._at_work |= {call.id for call, _ in (*result.to_run, *result.to_verify)}
        self.reads = [read for read in self.reads if read not in result.finished and read not in self._at_work]
        while self._writes and self._writes[0] in result.finished:
            self._writes.popleft()

    def _put_before(self, replaced: CallRow, call_id: str) -> None:
        line = self._writes if replaced.id in self._writes else self.reads
        if call_id not in line:
            line.insert(line.index(replaced.id), call_id)

    def put_back(self, call_id: str) -> None:
        """Note that our work on a call has ended, so that the next round looks at it."""
        self._at_work.remove(call_id)
        if self.calls[call_id].effect != "write":
            self.reads.append(call_id)

    def writes(self) -> Iterator[str]:
        """Yield the writes in order, unless one of them is at work here."""
        return takewhile(lambda call_id: call_id not in self._at_work, self._writes)

    def next_states(self) -> set[str]:
        """Return the states of the calls that the next round would start with."""
        return {self.state_of(call_id) for call_id in (*self.reads, *islice(self.writes(), 1))}

    def state_of(self, call_id: str) -> str:
        return self.calls[call_id].state if call_id in self.calls else State.PROPOSED

    def needs_proposal(self, call_id: str) -> bool:
        """Tell whether `decide` has anything to say about a call. Of running calls, it only takes over reads."""
        if (state := self.state_of(call_id)) == State.RUNNING:
            return self.calls[call_id].effect == "read" and (self.calls[call_id].lease_until or 0) < self._now
        return state in OPEN and state not in (State.WAITING, State.DEFERRED)

    def will_wait(self, call_id: str, proposal: Proposal | None) -> bool:
        """Tell whether a write waits for a person, or will by its rules."""
        is_asking = bool(proposal and proposal.verdict and proposal.verdict.action == "ask")
        return self.state_of(call_id) == State.WAITING or (self.state_of(call_id) == State.PROPOSED and is_asking)

"""`Gate.purge`: ending what is still open, where that is asked for, and then erasing."""

from functools import partial

from callgate.blocking import in_thread
from callgate.errors import ConfigError
from callgate.gate.recovery import sweep
from callgate.gate.run_endings import cancel
from callgate.gate.runtime import Runtime
from callgate.ledger import purge as erasing
from callgate.ledger.purge import Purged
from callgate.policy.entries import Duration, duration
from callgate.user import User, check_name


async def purge(
    runtime: Runtime, user: User | str | None, tenant: str | None, older_than: Duration | None, *, cancel_open: bool
) -> Purged:
    if not isinstance(cancel_open, bool):
        raise ConfigError(f"cancel_open must be True or False, not {cancel_open!r}.")
    if isinstance(user, User) and user.tenant and tenant not in (None, user.tenant):
        raise ConfigError(f"This user belongs to the tenant {user.tenant!r}, not to {tenant!r}.")
    person = None if user is None else User.of(user)
    erase = partial(
        erasing.purge,
        runtime.ledger,
        older_than=None if older_than is None else duration("older_than", older_than),
        user=person.id if person else None,
        tenant=(person.tenant if person else None) if tenant is None else check_name("A tenant", tenant),
    )
    await sweep(runtime)  # A call that time has ended keeps no run from being purged.
    kept: list[str] = []
    first = await in_thread(partial(erase, on_kept=kept.append))
    if not (cancel_open and kept):
        return first
    for run_id in kept:
        await cancel(runtime, run_id)
    second = await in_thread(partial(erasing.purge_runs, runtime.ledger, kept))
    return Purged(first.purged + second.purged, second.kept)

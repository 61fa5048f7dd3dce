"""`Gate.purge`: ending what is still open, where that is asked for, and then erasing."""

from functools import partial

from callgate.blocking import in_thread
from callgate.durations import Duration, duration
from callgate.errors import ConfigError, NotFound
from callgate.gate.recovery import sweep
from callgate.gate.run_endings import cancel
from callgate.gate.runtime import Runtime
from callgate.gate.states import SUSPENDED, UNSTARTED
from callgate.ledger import Transaction, queries
from callgate.ledger import purge as erasing
from callgate.ledger.purge import Purged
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
    if isinstance(user, str):  # A `User` says for itself which tenant it has.
        await runtime.ledger.read(partial(check_tenant, user=user, tenant=tenant, fix="Name it with tenant=..."))
    kept: list[str] = []
    first = await in_thread(partial(erase, on_kept=kept.append))
    if not kept:
        return first
    # Only now, since ending a call makes its run active, and so too young for `older_than`.
    await sweep(runtime)
    for run_id in kept if cancel_open else ():
        if await runtime.ledger.read(partial(_is_open, run_id=run_id)):
            await cancel(runtime, run_id)
    second = await in_thread(partial(erasing.purge_runs, runtime.ledger, kept))
    return Purged(first.purged + second.purged, second.kept)


def check_tenant(tx: Transaction, user: str, tenant: str | None, fix: str) -> None:
    """Refuse a known user with a missing or unknown tenant, for whom a purge would erase nothing."""
    tenants = queries.tenants_of(tx, user)
    if tenants and tenant is None and "" not in tenants:
        names = ", ".join(map(repr, tenants[:5]))
        raise NotFound(f"Nothing was erased: the user {user!r} belongs to a tenant ({names}). {fix}")
    if tenants and tenant is not None and not queries.has_tenant(tx, tenant):
        raise NotFound(
            f"Nothing was erased: this ledger has a user {user!r}, but no tenant {tenant!r}. Check its spelling."
        )


def _is_open(tx: Transaction, run_id: str) -> bool:
    """Tell whether a cancel would end anything. A run that was kept for another cause keeps its status."""
    run = queries.run(tx, run_id)
    has_unstarted = any(call.state in UNSTARTED for call in queries.calls_of(tx, run_id))
    return bool(run.owner) or run.status in SUSPENDED or has_unstarted

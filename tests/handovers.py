"""A ledger that holds each way in which a deferred call can stand. The models are scripted."""

from types import SimpleNamespace

from callgate import Agent, Context, Deferred, User, allow, ask, tool
from callgate.testing import ScriptedModel, call

SECRET = "hunter2-secret"
POLICY = [allow("*", after_untrusted=True), ask("transfer", when="args.cents > 100", approvers="lead", count=2)]


def tools(**options):
    """The tool's `gate` has to be set before a call with `early`."""

    @tool(summary="Pay invoice {args.invoice}", **options)
    def transfer(invoice: str, ctx: Context, cents: int = 100, seconds: float = 3600, early: bool = False) -> Deferred:
        """Hand a transfer to the bank."""
        if early:
            transfer.gate.complete_sync(ctx.call_id, "paid early", by="bank")
        return Deferred(f"TR-{invoice}", timeout=seconds)

    @tool(effect="read")
    def sign_in(password: str) -> bool:
        """Check a password."""
        return True

    return [transfer, sign_in]


def defer(gate, invoice, user="minji", **arguments):
    return gate.call_sync("transfer", {"invoice": invoice, **arguments}, user=user, conversation=f"about-{invoice}")


def every_kind(gate, pass_time):
    """Return the call of each kind, as it is in the end."""
    gate.tools["transfer"].gate, leads = gate, [User(name, ["lead", "approver"]) for name in ("kim", "lee")]

    def by_agent(invoice):
        agent = Agent(ScriptedModel(call("transfer", invoice=invoice), "It is paid."), gate)
        return agent, agent.run_sync(f"Pay {invoice}.", user="minji")

    calls = {name: defer(gate, name, seconds=60) for name in ("overdue", "late", "resolved")}
    pass_time(61)
    gate.recover_sync()
    gate.complete_sync(calls["late"].id, "paid late", by="bank")
    gate.resolve_sync(calls["resolved"].id, leads[0], False, "Not on the statement.")
    gate.complete_sync(calls["resolved"].id, "paid after all", by="bank")

    calls |= {"early": defer(gate, "early", early=True), "failed": defer(gate, "failed")}
    gate.fail_sync(calls["failed"].id, "No funds.")
    calls["approved"] = defer(gate, "approved", cents=500)
    for lead in leads:
        gate.approve_sync(calls["approved"].id, lead)
    defer(gate, "approved", cents=500)

    calls["deferred"] = by_agent("deferred")[1].deferred[0]
    gate.progress_sync(calls["deferred"].id, "Clearing <b>now</b>", done=3, total=10)
    agent, run = by_agent("completed")
    calls["completed"] = gate.complete_sync(run.deferred[0].id, {"paid": 100}, by="bank")
    agent.resume_sync(run.id)
    agent, run = by_agent("cancelled")
    calls["cancelled"] = agent.cancel_sync(run.id).deferred[0]
    return SimpleNamespace(**{name: gate.get_call_sync(each.id) for name, each in calls.items()})

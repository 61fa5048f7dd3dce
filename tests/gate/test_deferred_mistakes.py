"""The ways in which people write a deferring tool or a completion, mistakes included."""

from typing import Annotated

import pytest

from callgate import ConfigError, Context, Deferred, allow, tool

ALLOW = [allow("*", after_untrusted=True)]


@pytest.mark.parametrize(
    ("hand_over", "cause"),
    [
        (lambda: {"job": Deferred("7")}, "by itself"),
        (lambda: (Deferred("7"), 202), "by itself"),
        (lambda: Deferred, "by itself"),
        (lambda: Deferred("7", timeout="10 minutes"), "timeout must be a time"),
    ],
)
async def test_a_mistaken_deferral_is_unknown_and_opens_no_breaker(sqlite_gates, caplog, hand_over, cause):
    @tool
    def transfer():
        """Hand a transfer to the bank."""
        return hand_over()

    gate = sqlite_gates([transfer], ALLOW)
    calls = [await gate.call("transfer", {}, user=f"u{n}") for n in range(6)]
    assert {call.state for call in calls} == {"unknown"}
    assert cause in caplog.text
    assert (await gate.complete(calls[0].id, "paid")).result == "paid"


async def test_a_completion_that_would_lose_its_result_is_refused(sqlite_gates):
    @tool
    async def transfer(ctx: Context):
        """Hand a transfer to the bank."""
        await ctx.progress("Sending")
        return Deferred()

    gate = sqlite_gates([transfer], ALLOW)
    call = await gate.call("transfer", {}, user="u1")
    assert call.progress.message == "Sending"
    for result in (map(str, [1]), {"rows": iter([1])}, {"next": Deferred()}, Deferred):
        with pytest.raises(ConfigError):
            await gate.complete(call.id, result)
    assert (await gate.complete(call.id, ["1"])).result == ["1"]


async def test_verify_has_the_facts_when_it_checks_a_completion(sqlite_gates):
    @tool(facts=lambda arguments, ctx: {"owed": 5}, verify=lambda arguments, paid, ctx: paid == ctx.facts["owed"])
    def transfer():
        """Hand a transfer to the bank."""
        return Deferred()

    gate = sqlite_gates([transfer], ALLOW)
    for paid, expected in ((5, "done"), (4, "no_effect")):
        call = await gate.call("transfer", {}, user="u1")
        assert (await gate.complete(call.id, paid)).state == expected


@pytest.mark.parametrize("annotation", [Annotated[int | Deferred, "id"], int | Annotated[Deferred, "later"]])
async def test_a_completion_grounds_values_by_an_annotated_return_type(sqlite_gates, annotation):
    @tool
    def open_account() -> annotation:
        """Open an account."""
        return Deferred()

    @tool
    def fund(account: int) -> bool:
        """Fund an account."""
        return True

    gate = sqlite_gates([open_account, fund], [allow("*")])
    await gate.complete((await gate.call("open_account", {}, user="u1")).id, 4471120)
    funded = await gate.call("fund", {"account": 4471120}, user="u1")
    assert (funded.state, funded.origins) == ("done", {"account": "tool"})


async def test_only_the_deferred_calls_own_conversation_is_promised_the_outcome(sqlite_gates):
    @tool(key=["invoice"])
    def transfer(invoice: str):
        """Hand a transfer to the bank."""
        return Deferred()

    gate = sqlite_gates([transfer], ALLOW)
    _, same, other = [await gate.call("transfer", {"invoice": "7"}, user="u1", conversation=name) for name in "aab"]
    assert "you will be told the outcome" in same.output
    assert other.state == "repeat"
    assert "under way" in other.output
    assert "you will not be told" in other.output

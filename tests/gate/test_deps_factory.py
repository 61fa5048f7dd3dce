"""`deps_factory`, with real SQLite connections as the application's sessions."""

import asyncio
import sqlite3
import threading
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext
from contextvars import ContextVar

import anyio
import pytest
from gate.rig import reply, states, until
from people import APPROVER

from callgate import ConfigError, Context, ToolError, allow, deny, tool
from callgate.review import explain


class Bank:
    """Gives each call a connection of its own, which works only on the thread that opened it."""

    def __init__(self, path):
        self.path, self.log, self.fails = path, [], set()
        with closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE paid (cents INTEGER)")

    @contextmanager
    def session(self, user):
        if "enter" in self.fails:
            raise OSError("CANARY")
        self.log.append(f"enter {user.id}")
        try:
            with closing(sqlite3.connect(self.path)) as database, database:
                yield database
                if "commit" in self.fails:
                    raise ToolError("The commit failed.")
        finally:
            self.log.append("leave")

    def paid(self):
        with closing(sqlite3.connect(self.path)) as database:
            return [cents for (cents,) in database.execute("SELECT cents FROM paid")]

    def tool(self, then=lambda: True, **options):
        def pay(ctx: Context, cents: int):
            """Pay."""
            self.log.append("pay")
            ctx.deps.execute("INSERT INTO paid VALUES (?)", [cents])
            return then()

        return tool(pay, **options)


@pytest.fixture
def bank(tmp_path):
    return Bank(tmp_path / "bank.db")


def count(arguments, ctx):
    return {"payments": ctx.deps.execute("SELECT count(*) FROM paid").fetchone()[0]}


def pay(gate, cents=1):
    return gate.call_sync("pay", {"cents": cents}, user="u")


def test_each_call_enters_once_and_is_committed_before_the_next_is_decided(gates, bank):
    gate = gates([bank.tool(facts=count)], [allow("pay"), deny("pay", "facts.payments > 1")], deps_factory=bank.session)
    made = gate.handle_sync(reply(*[("pay", {"cents": n}) for n in (1, 2, 3, "x")]), user="u", conversation="c")
    assert (states(made), bank.paid()) == (["done", "done", "denied", "invalid"], [1, 2])
    assert bank.log == ["enter u", "pay", "leave"] * 2 + ["enter u", "leave"]
    assert explain(gate, "pay", {"cents": 1}, user="u").facts == {"payments": 2} and bank.log[-1] == "leave"


def test_a_generator_is_read_before_the_connection_is_closed(sqlite_gates, bank):
    @tool(effect="read")
    def rows(ctx: Context):
        """List."""
        return (row[0] for row in ctx.deps.execute("SELECT 1 UNION SELECT 2"))

    assert sqlite_gates([rows], deps_factory=bank.session).call_sync("rows", {}, user="u").result == [1, 2]


def test_if_it_cannot_be_entered_a_new_call_is_skipped_and_an_approved_one_waits(gates, bank):
    gate = gates([bank.tool()], deps_factory=bank.session)
    gate.approve_sync(pay(gate).id, APPROVER)
    bank.fails = {"enter"}
    skipped = pay(gate, 2)
    assert (skipped.state, skipped.rule, pay(gate).state) == ("skipped", "deps_factory", "approved")
    assert "CANARY" not in skipped.output
    assert pay(gates([bank.tool()], deps_factory=Bank(bank.path.with_name("other.db")).session)).state == "done"


def test_a_commit_that_fails_leaves_a_write_unknown_and_a_read_done(gates, bank):
    look = tool(lambda: 7, name="look", effect="read")
    gate = gates([bank.tool(), look], [allow("pay")], deps_factory=bank.session)
    bank.fails = {"commit"}
    assert (pay(gate).state, bank.paid(), gate.call_sync("look", {}, user="u").result) == ("unknown", [], 7)


def test_verify_looks_after_the_commit_through_a_connection_of_its_own(gates, bank):
    checked = bank.tool(verify=lambda arguments, result, ctx: count(arguments, ctx)["payments"] > 0)
    gate = gates([checked], [allow("pay")], deps_factory=bank.session)
    bank.fails = {"commit"}
    assert (pay(gate).state, gate.recover_sync()) == ("unknown", [])
    bank.fails = set()
    assert gate.call_sync("pay", {"cents": 2}, user="v").state == "done"
    assert [each.state for each in gate.recover_sync()] == ["done"]
    assert bank.log.count("leave") == len([each for each in bank.log if each.startswith("enter")])


def fail(error):
    raise error


def test_an_error_rolls_back_and_a_retry_starts_afresh(sqlite_gates, bank):
    refusing = bank.tool(lambda: fail(ToolError("No.")))
    assert pay(sqlite_gates([refusing], [allow("pay")], deps_factory=bank.session)).state == "failed"
    errors = [OSError()]
    flaky = bank.tool(lambda: fail(errors.pop()) if errors else True, idempotent=True)
    gate = sqlite_gates([flaky], [allow("pay", after_untrusted=True)], deps_factory=bank.session)
    assert (pay(gate, 2).state, bank.paid()) == ("done", [2])


def test_a_write_that_returns_late_is_rolled_back_and_never_called_done(sqlite_gates, bank, released):
    gate = sqlite_gates([bank.tool(released.wait, timeout=0.05)], [allow("pay")], deps_factory=bank.session)
    unknown = pay(gate)
    assert "leave" not in bank.log
    released.set()
    until(lambda: "leave" in bank.log)
    assert (bank.paid(), gate.get_call_sync(unknown.id).state) == ([], "unknown")


@pytest.mark.parametrize(
    "halting",
    [
        lambda: (1 / n for n in (1, 0)),
        lambda: {"rows": map(int, "1x")},
        lambda: ("x" * 1_000_000 for _ in range(10)),
    ],
    ids=["generator", "nested", "cut off"],
)
@pytest.mark.parametrize("effect", ["write", "read"])
def test_a_generator_that_stops_part_way_is_rolled_back(sqlite_gates, bank, halting, effect):
    made = pay(sqlite_gates([bank.tool(halting, effect=effect)], [allow("pay")], deps_factory=bank.session))
    state = "unknown" if effect == "write" else "done" if "[truncated: " in made.output else "failed"
    assert (made.state, bank.paid()) == (state, [])


def test_a_result_with_no_json_form_is_committed(sqlite_gates, bank):
    odd = bank.tool(lambda: {"rows": iter([1]), "last": object()})
    assert (pay(sqlite_gates([odd], [allow("pay")], deps_factory=bank.session)).state, bank.paid()) == ("done", [1])


async def test_a_write_is_unknown_if_the_context_manager_left_before_it_ended(sqlite_gates):
    started, left = asyncio.Future(), asyncio.Event()

    @asynccontextmanager
    async def session(user):
        with anyio.CancelScope() as scope:
            started.add_done_callback(lambda _: scope.cancel())  # As a time-out of its own would.
            yield
        left.set()

    @tool
    async def pay() -> bool:
        """Pay."""
        started.set_result(None)
        return await left.wait()

    made = await sqlite_gates([pay], [allow("pay")], deps_factory=session).call("pay", {}, user="u")
    assert made.state == "unknown" and "may not have been committed" in made.reason


async def test_a_read_that_runs_elsewhere_is_waited_for_without_entering(sqlite_gates):
    entered, started, may_end = [], asyncio.Event(), asyncio.Event()

    @tool(effect="read")
    async def look() -> bool:
        """Look."""
        started.set()
        return await may_end.wait()

    gate = sqlite_gates([look], deps_factory=lambda user: nullcontext(entered.append(user)))
    first = asyncio.create_task(gate.call("look", {}, user="u", ref="r"))
    await started.wait()
    asyncio.get_running_loop().call_later(0.3, may_end.set)
    assert (await gate.call("look", {}, user="u", ref="r")).state == (await first).state == "done"
    assert len(entered) == 2  # The second caller enters before it knows that the call is on record.


def test_the_calls_of_a_reply_can_share_a_pool_of_one(sqlite_gates, bank):
    pool = threading.Semaphore(1)

    @tool(effect="read")
    def look(n: int) -> int:
        """Look."""
        return n

    gate = sqlite_gates([look, tool(lambda: True, name="pay")], [allow("pay")], deps_factory=lambda user: pool)
    calls = [("look", {"n": n}) for n in range(4)] + [("pay", {})]
    assert states(gate.handle_sync(reply(*calls), user="u", conversation="c")) == ["done"] * 5


class Pooled:
    """Like what an async driver's pool gives: it can be awaited, or else entered."""

    def __await__(self):
        raise AssertionError("It must be entered.")

    async def __aenter__(self):
        return "session"

    async def __aexit__(self, *error):
        pass


@asynccontextmanager
async def scoped(user):
    with anyio.CancelScope():  # It fails unless it is left in the task that entered it.
        yield "session"


async def opened(user):
    return scoped(user)


@pytest.mark.parametrize("factory", [scoped, opened, lambda user: Pooled(), lambda user: nullcontext("session")])
async def test_it_may_be_async(sqlite_gates, factory):
    @tool(facts=lambda arguments, ctx: {"deps": ctx.deps})
    async def pay(ctx: Context) -> str:
        """Pay."""
        return ctx.deps

    done = await sqlite_gates([pay], [allow("pay")], deps_factory=factory).call("pay", {}, user="u")
    assert (done.state, done.result, done.facts) == ("done", "session", {"deps": "session"})


TENANT = ContextVar("tenant", default=None)


@contextmanager
def as_tenant(user):
    token = TENANT.set(user.id)
    yield
    TENANT.reset(token)


@asynccontextmanager
async def as_tenant_async(user):
    with as_tenant(user):
        yield


@pytest.mark.parametrize("factory", [as_tenant, as_tenant_async])
async def test_the_calls_functions_see_the_context_variables_that_it_sets(sqlite_gates, factory):
    look = tool(lambda: TENANT.get(), name="look", effect="read", facts=lambda arguments, ctx: {"as": TENANT.get()})
    done = await sqlite_gates([look], deps_factory=factory).call("look", {}, user="u")
    assert (done.result, done.facts, TENANT.get()) == ("u", {"as": "u"}, None)


@pytest.mark.parametrize("where", ["enter", "facts", "read", "write"])
async def test_a_cancel_leaves_it_and_commits_only_a_write_that_has_started(sqlite_gates, where):
    reached, left, ends = asyncio.Event(), asyncio.Event(), []

    async def pause(here):
        if here == where:
            reached.set()
            await asyncio.sleep(0.05 if here == "write" else 60)
        return {}

    @asynccontextmanager
    async def session(user):
        try:
            await pause("enter")
            yield
            ends.append("commit")
        finally:
            left.set()

    @tool(effect="write" if where == "write" else "read", facts=lambda arguments, ctx: pause("facts"))
    async def work() -> dict:
        """Work."""
        return await pause(where)

    task = asyncio.create_task(sqlite_gates([work], [allow("work")], deps_factory=session).call("work", {}, user="u"))
    await reached.wait()
    task.cancel()
    await asyncio.wait([task])
    await left.wait()
    assert ends == ["commit"] * (where == "write")


def test_one_that_is_entered_too_late_is_left_at_once(sqlite_gates, bank, released, monkeypatch):
    gate = sqlite_gates([bank.tool()], [allow("pay")], deps_factory=lambda user: released.wait() and bank.session(user))
    monkeypatch.setattr("callgate.user_code.HOOK_SECONDS", 0.05)
    assert pay(gate).state == "skipped"
    released.set()
    until(lambda: bank.log == ["enter u", "leave"])


def test_a_value_can_be_bound_from_it_and_is_never_stored(gates):
    @tool(bind={"token": "deps.token"})
    def pay(cents: int, token: str) -> bool:
        """Pay."""
        return token == "CANARY-u"

    tokens = {"u": {"token": "CANARY-u"}}
    gate = gates(
        [pay], [allow("pay", after_untrusted="grounded")], deps_factory=lambda user: nullcontext(tokens[user.id])
    )
    done, skipped = (gate.call_sync("pay", {"cents": 1}, user=user) for user in "uv")
    assert (done.result, skipped.state) == (True, "skipped") and "CANARY" not in repr(done.as_dict())


def test_a_mistake_is_named(sqlite_gates, bank, caplog):
    with pytest.raises(ConfigError, match="not both"):
        sqlite_gates([], deps=1, deps_factory=bank.session)
    with pytest.raises(ConfigError, match="takes the user"):
        sqlite_gates([], deps_factory=lambda: None)
    assert pay(sqlite_gates([bank.tool()], deps_factory=lambda user: {})).state == "skipped"
    assert "must give a context manager, not a dict" in caplog.text

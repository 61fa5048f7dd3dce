"""A call is `done` only if all of the work that its result put off has run."""

import asyncio
import contextlib
import functools
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from pydantic import BaseModel

from callgate import Gate, ToolError, allow, tool

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


class Receipt(BaseModel):
    sent: object


class Post:
    """Sends letters in each of the ways that Python has of putting work off."""

    def __init__(self):
        self.sent = []

    def mail(self, name):
        if name == "down":
            raise ConnectionError
        if name == "refused":
            raise ToolError("No such person.")
        self.sent.append(name)
        return name

    async def amail(self, name):
        await asyncio.sleep(60 if name == "slow" else 0)
        return self.mail(name)

    async def coroutine(self, names):
        return [await self.amail(name) for name in names]

    async def forgets_twice(self, names):
        return self.coroutine(names)

    def task(self, names):
        return asyncio.create_task(self.coroutine(names))

    def coroutines(self, names):
        return [self.amail(name) for name in names]

    def generator_of_coroutines(self, names):
        return (self.amail(name) for name in names)

    def pool(self, names):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(list, self.mapped(names))

    def mapped(self, names):
        return map(self.mail, names)

    def filtered(self, names):
        return filter(self.mail, names)

    def generator(self, names):
        yield from self.mapped(names)

    async def async_generator(self, names):
        with anyio.CancelScope():  # It must be left in the task that entered it.
            for name in names:
                yield await self.amail(name)

    def iterable(self, names):
        return type("Progress", (), {"__iter__": lambda _: self.mapped(names)})()


WAYS = [name for name in vars(Post) if not name.startswith("_") and not name.endswith("mail")]


@pytest.fixture(scope="module")
def send():
    def act(number: int):
        return jobs[number]()

    async def act_async(number: int):
        return act(number)

    def send(job, name="write"):
        jobs.append(job)
        return gate.call_sync(name, {"number": len(jobs) - 1}, user=f"u{len(jobs)}")

    jobs = []
    tools = [tool(act_async, name="write"), tool(act, name="plain"), tool(act, name="read", effect="read")]
    with Gate([*tools, tool(act, name="hurried", timeout=0.05)], [allow("*")], "sqlite://") as gate:
        yield send


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_all_of_the_work_runs_once_or_the_write_is_unknown(send, way, is_nested):
    def job(names):
        made = getattr(post, way)(names)
        return {"all": [Receipt(sent=made)]} if is_nested else made

    post = Post()
    made = send(lambda: job(["a", "b"]))
    assert (made.state, post.sent) == ("done", ["a", "b"])
    assert made.result == ({"all": [{"sent": ["a", "b"]}]} if is_nested else ["a", "b"])
    made = send(lambda: job(["c", "down", "d"]))
    assert (made.state, made.reason, post.sent) == ("unknown", "It raised ConnectionError.", ["a", "b", "c"])
    send(lambda: post.mail("a"))  # It closes the breaker again.


def test_a_plain_decorator_hides_no_async_generator():
    async def letters(names: list[str]):
        for name in names:
            yield name

    wrapped = tool(functools.wraps(letters)(lambda **given: letters(**given)))
    with Gate([wrapped], [allow("*")], "sqlite://") as gate:
        assert gate.call_sync("letters", {"names": ["a"]}, user="u").result == ["a"]


@pytest.mark.parametrize(
    ("way", "names", "state"),
    [
        ("generator", ["refused"], "failed"),
        ("async_generator", ["refused"], "failed"),
        ("generator", ["a", "refused"], "unknown"),
        ("filtered", ["", "refused"], "unknown"),
        ("coroutines", ["a", "refused"], "unknown"),
    ],
)
def test_a_refusal_after_part_of_the_work_does_not_say_that_nothing_happened(send, way, names, state):
    made = send(lambda: getattr(Post(), way)(names), "plain")
    assert made.state == state and "No such person." in made.output


def test_a_read_that_raises_part_way_has_failed(send):
    assert send(lambda: Post().mapped(["a", "refused"]), "read").state == "failed"


def test_what_is_awaited_past_the_time_out_is_cancelled(send):
    closed = threading.Event()

    async def letters():
        try:
            yield await Post().amail("slow")
        finally:
            closed.set()

    assert send(letters, "hurried").state == "unknown" and closed.wait(10)


def test_what_a_write_puts_off_is_not_started_once_it_has_timed_out(send):
    post, may_return, was_closed = Post(), threading.Event(), threading.Event()

    def letters():
        try:
            yield
            yield post.mail("a")
        finally:
            was_closed.set()

    next(begun := letters())
    assert send(lambda: may_return.wait() and {"sent": begun}, "hurried").state == "unknown"
    may_return.set()
    assert was_closed.wait(10) and post.sent == []


def test_a_write_is_unknown_if_its_lazy_part_lies_past_the_limit(send):
    post = Post()
    assert send(lambda: {"log": "x" * 9_000_000, "sent": post.mapped(["a"])}).state == "unknown"
    assert send(lambda: {"sent": post.mapped(["b"]), "log": "x" * 9_000_000}).state == "done"
    assert post.sent == ["b"]


def test_a_value_with_no_json_form_holds_up_no_work(send):
    made = send(lambda: [object(), Post().mapped(["a"])])
    assert (made.state, made.result) == ("done", ["[This object has no JSON form.]", ["a"]])


@pytest.mark.parametrize("shape", [lambda rows: rows, lambda rows: map(list, rows)])
async def test_a_cursor_is_read_on_the_thread_of_its_tool(shape):
    together, connections = threading.Barrier(4, timeout=20), []

    @tool(effect="read")
    def numbers(n: int):
        connections.append(connection := sqlite3.connect(":memory:"))
        together.wait()
        return {"rows": shape(connection.execute("SELECT ?", [n]))}

    async with Gate([numbers], [allow("*")], "sqlite://") as gate:
        calls = await asyncio.gather(*(gate.call("numbers", {"n": n}, user=f"u{n}") for n in range(4)))
    assert [call.result for call in calls] == [{"rows": [[n]]} for n in range(4)]
    assert len(connections) == 4, "a call was tried again"


@contextlib.contextmanager
def _mailing(post):
    yield post.mail("a")


@contextlib.asynccontextmanager
async def _mailing_later(post):
    yield post.mail("a")


@pytest.mark.parametrize(
    ("result_of", "state"),
    [
        (lambda post: post.mail, "unknown"),
        (lambda post: lambda: post.mail("a"), "unknown"),
        (lambda post: functools.partial(post.mail, "a"), "unknown"),
        (_mailing, "unknown"),
        (_mailing_later, "unknown"),
        (lambda post: {"undo": post.mail}, "done"),
        (lambda post: threading.Lock(), "done"),  # Like a response, it is also a context manager.
    ],
)
def test_a_write_that_returns_its_work_unstarted_is_unknown(result_of, state):
    post = Post()
    with Gate([tool(lambda: result_of(post), name="send")], [allow("send")], "sqlite://") as gate:
        assert (gate.call_sync("send", {}, user="u1").state, post.sent) == (state, [])

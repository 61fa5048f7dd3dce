"""Making a result's JSON is bounded, and so is reading arguments that come as a dict."""

import dataclasses
import itertools
import subprocess
import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pytest
from gate.rig import until
from pydantic import BaseModel, Field, computed_field, field_serializer

from callgate import ConfigError, Gate, User, allow, tool


def shared(levels=40):
    value = [1]
    for _ in range(levels):
        value = [value, value]
    return value


def endless():
    return ({"n": n, "text": "x" * 1000} for n in itertools.count())


class Page(BaseModel, extra="allow"):
    rows: Any = Field(serialization_alias="Rows")
    last: str = "end"


class Lazy(BaseModel):
    rows: Iterable[dict]


class Computed(BaseModel):
    is_endless: bool

    @computed_field
    def rows(self) -> Any:
        return endless() if self.is_endless else shared()


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    rows: Any


def give(value, **options):
    with Gate([tool(lambda: value, name="give", **options)], [allow("*")], "sqlite://") as gate:
        return gate.call_sync("give", {}, user="u")


def under_a_memory_cap(check):
    """Run a function of this file in a process of its own, which a fault may abort."""
    cap = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))"
    code = f"{cap}; from tools.test_results import {check.__name__} as check; check()"
    ended = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, timeout=120
    )
    assert ended.returncode == 0, ended.stderr.decode()[-3000:]


def check_vast_results():
    holders = [lambda rows: rows, lambda rows: {"a": [rows]}, lambda rows: Page(rows=rows), Box]
    holders += [lambda rows: Page(rows=1, more=rows), lambda rows: deque([MappingProxyType({"a": rows})])]
    vast = [hold(make()) for hold in holders for make in (shared, endless)]
    vast += [Lazy(rows=endless()), ["x" * 10**6] * 10**5, [10**4000] * 10**6, itertools.repeat(b"x" * 10**6)]
    for index, value in enumerate(vast):
        call = give(value, effect="read")
        assert (call.state, call.result, len(call.output)) == ("done", None, 32_000), index
        assert "\n[truncated: cut from more than 8,000,000 characters]" in call.output, index
    assert (give(endless()).state, give(shared()).state) == ("unknown", "done")
    assert give(Page(rows=endless()), effect="read").output.startswith('{"Rows":[{"n":0,"text":"xxx')
    assert give([iter([1, 2]), shared()]).output.startswith("[[1,2],[[[[")
    cycle = []
    cycle += [cycle, cycle]
    for value in cycle, Page(rows=cycle), Computed(is_endless=True), Computed(is_endless=False):
        assert "has no JSON form" in give(value).output


def test_a_result_with_no_end_is_cut_off():
    under_a_memory_cap(check_vast_results)


def check_vast_arguments():
    cycle = {}
    cycle["a"] = cycle
    vast = [shared(), OrderedDict(b=shared()), ["x" * 10**5] * 10**6, [OrderedDict.fromkeys(range(10**5))] * 10**5]
    refusals = [*((value, "larger than 1,000,000 bytes") for value in vast), (cycle, "more than 64 levels")]
    refusals += [(endless(), "not a JSON value"), (Box(shared()), "larger than"), (deque(shared()), "larger than")]
    with Gate([tool(lambda: 1, name="give")], [allow("*")], "sqlite://") as gate:
        for value, words in refusals:
            call = gate.call_sync("give", {"a": value}, user="u")
            assert call.state == "invalid" and words in call.reason, call.reason
        assert gate.call_sync("give", {"a": shared()}, user="u", ref="r").state == "invalid"
        assert gate.call_sync("other", {"a": shared()}, user="u").state == "invalid"
        use = {"type": "tool_use", "id": "t", "name": "give", "input": {"a": shared()}}
        response = {"type": "message", "role": "assistant", "id": "m", "content": [use], "stop_reason": "tool_use"}
        assert gate.handle_sync(response, user="u", conversation="c").calls[0].state == "invalid"
    for value in shared(), endless():
        with pytest.raises(ConfigError, match="1,000,000"):
            User("u", groups=value)


def test_arguments_and_attributes_with_no_end_are_refused():
    under_a_memory_cap(check_vast_arguments)


def test_a_slow_generator_is_stopped_at_the_tools_time_out():
    closed = threading.Event()

    def slow():
        try:
            while True:
                yield time.sleep(0.01)
        finally:
            closed.set()

    call = give(slow(), timeout=0.3)
    assert (call.state, call.result) == ("unknown", None) and "timed out" in call.output
    until(closed.is_set)


def test_a_generator_loses_no_item():
    def fails():
        yield 1
        raise ConnectionError

    def reuses_its_row():
        row = {}
        for row["n"] in range(2):
            yield row

    assert give(fails()).state == "unknown"
    assert give(iter(["a", "\udce9", "b"])).result == ["a", "\ufffd", "b"]
    assert give(Lazy(rows=reuses_its_row())).result == {"rows": [{"n": 0}, {"n": 1}]}


def test_what_a_model_leaves_out_of_its_json_does_not_count():
    class Child(BaseModel):
        parent: Any = Field(exclude=True)
        image: bytes

        @field_serializer("image")
        def length(self, image):
            return len(image)

    children = []
    children.append(Child(parent=children, image=bytes(9_000_000)))
    assert give(children).result == [{"image": 9_000_000}]


@pytest.mark.parametrize("hold", [list, iter, lambda rows: Page(rows=rows)], ids=["list", "iterator", "model"])
def test_a_result_just_within_the_limit_is_whole(hold):
    rows = [{"n": 10**9, "text": "x" * 974}] * 7_990
    result = give(hold(rows)).result
    assert result in (rows, {"Rows": rows, "last": "end"})

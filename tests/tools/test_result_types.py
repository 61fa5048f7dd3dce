"""Results from numpy, pandas and database libraries reach the model, and a long result keeps its start and its end."""

import json
import sqlite3
from collections import deque
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, computed_field
from sqlalchemy import orm

from callgate.tools.lazy_results import LazyParts
from callgate.tools.results import render, truncate

SALES = pd.DataFrame({"item": ["lamp", "desk", "lamp"], "sold": [1, 2, 4170]})


class Report(BaseModel):
    most: object
    log: str = ""

    @computed_field
    def least(self) -> object:
        return np.int8(1)


def rendered(value, limit=32_000):
    return render(value, limit, LazyParts(None))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Report(most=np.int64(4171)), {"most": 4171, "log": "", "least": 1}),
        ({np.int64(1): [np.True_, np.float32(0.1), np.longdouble(2), np.str_("a")]}, {"1": [True, 0.1, 2, "a"]}),
        (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        (np.arange(4).reshape(2, 2).view(np.matrix), [[0, 1], [2, 3]]),
        ([np.array(7), np.array([]), np.ma.array([1, 2], mask=[0, 1], dtype="f4")], [7, [], [1, None]]),
        (np.array(["2026-01-02", "NaT"], "datetime64[ns]"), ["2026-01-02T00:00:00.000000000", None]),
        (np.array([("a", 1)], [("name", "U1"), ("n", "i4")]), [{"name": "a", "n": 1}]),
        (SALES.head(1), [{"item": "lamp", "sold": 1}]),
        (SALES.head(0), []),
        (SALES[SALES.sold > 2], [{"index": 2, "item": "lamp", "sold": 4170}]),
        (SALES.groupby("item").agg(["sum"]), [{"item": "desk", "sold.sum": 2}, {"item": "lamp", "sold.sum": 4171}]),
        (SALES.groupby("item").sold.sum(), {"desk": 2, "lamp": 4171}),
        (SALES.set_index("item").sold[::2], [{"item": "lamp", "sold": 1}, {"item": "lamp", "sold": 4170}]),
        (SALES.value_counts().sort_index().head(1), [{"item": "desk", "sold": 2, "count": 1}]),
        ([SALES.sold, SALES.columns, SALES.item.unique()], [[1, 2, 4170], ["item", "sold"], ["lamp", "desk"]]),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), [{"a": 1, "a_2": 2}]),
        (
            [pd.NaT, pd.NA, pd.Timestamp("2026-01-02"), pd.Period("2026Q1")],
            [None, None, "2026-01-02T00:00:00", "2026Q1"],
        ),
        ([range(2), {"a": 1}.values(), SimpleNamespace(a=memoryview(b"a"))], [[0, 1], [1], {"a": "YQ=="}]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_arrays_and_tables_become_json(value, expected):
    assert json.loads(rendered(value).result) == expected


def test_a_row_becomes_an_object_with_all_of_its_columns():
    class Base(orm.DeclarativeBase):
        pass

    class Order(Base):
        __tablename__ = "orders"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)

    query = "SELECT 'paid' AS status, 'lost' AS status, 3 AS status_2"
    expected = [{"status": "paid", "status_3": "lost", "status_2": 3}]
    with orm.Session(sa.create_engine("sqlite://")) as session, closing(sqlite3.connect(":memory:")) as plain:
        plain.row_factory = sqlite3.Row
        run = session.execute
        for rows in run(sa.text(query)).all(), run(sa.text(query)).mappings().all(), plain.execute(query).fetchall():
            assert json.loads(rendered(rows).result) == expected
        Base.metadata.create_all(session.connection())
        assert rendered(run(sa.text("INSERT INTO orders VALUES (7)"))).result == '{"rowcount":1}'
        assert rendered(plain.execute("CREATE TABLE orders (id)")).result == '{"rowcount":-1}'
        assert json.loads(rendered(run(sa.select(Order)).all()).result) == [{"Order": {"id": 7}}]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 400), st.integers(50, 200))
def test_a_cut_keeps_both_ends_and_fills_the_limit(length, limit):
    text = "".join(chr(0x4E00 + n) for n in range(length))
    start, _, end = truncate(text, limit).partition(f"\n[truncated: cut from {length} characters]\n")
    assert len(truncate(text, limit)) == min(length, limit) and text.startswith(start) and text.endswith(end)
    assert length <= limit or 0 <= len(start) - len(end) <= 1


@pytest.mark.parametrize("size", [50_000, 9_000_000])
@pytest.mark.parametrize(
    ("hold", "start", "end"),
    [
        (lambda log: log, "BEGIN", "xERROR"),
        (lambda log: {"log": log, "code": 1}, '{"log":"BEGIN', 'xERROR","code":1}'),
        (lambda log: deque([1, (log, np.int8(2))]), '[1,["BEGIN', 'xERROR",2]]'),
        (lambda log: Report(most=1, log=log), '{"most":1,"log":"BEGIN', 'xERROR","least":1}'),
        (lambda log: pd.DataFrame({"a": [log, "ERROR"]}), '[{"a":"BEGIN', 'xERROR"},{"a":"ERROR"}]'),
    ],
)
def test_a_long_result_keeps_its_start_and_its_end(hold, start, end, size):
    output = rendered(hold(f"BEGIN{'x' * size}ERROR"), 1000).output
    assert len(output) == 1000 and output.startswith(start) and output.endswith(end)
    assert "x\n[truncated: cut from " in output and " characters]\nx" in output


def test_a_vast_array_is_not_copied():
    output = rendered(np.broadcast_to(np.array("x" * 1000), (10**6, 10**6))).output
    assert output.startswith('[["xxx') and output.endswith('xxx"]]')

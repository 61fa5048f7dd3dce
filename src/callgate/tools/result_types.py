"""Convert the arrays, tables and rows of other libraries to values that Pydantic can write.

A type is known by its package and its name, or by its methods, so that none of those libraries is imported.
"""

from collections.abc import Callable, Iterable, MappingView, Sequence
from functools import lru_cache
from typing import Any

from callgate.jsonsize import Items
from callgate.tools.columns import distinct_names

Converter = Callable[[Any], Any]
_CELLS_AT_ONCE = 10_000


@lru_cache(maxsize=1024)
def converter_for(kind: Any) -> Converter | None:
    """Return the function that converts a value of this type, or None if it needs none or there is none."""
    for base in kind.__mro__:
        if convert := _BY_NAME.get(f"{str(base.__module__).partition('.')[0]}.{base.__name__}"):
            return convert
    if hasattr(kind, "__mapper__") and not hasattr(kind, "__pydantic_serializer__"):
        return _mapped_object
    if hasattr(kind, "fetchone") and hasattr(kind, "rowcount"):
        return _cursor
    return list if issubclass(kind, MappingView) else None


def as_record(row: Any) -> Iterable[tuple[Any, Any]]:
    """Return the names and values of a database row, or of anything else with `keys`."""
    if isinstance(row, Sequence):  # A look-up by name would give the first of two columns that share it, twice.
        return zip(distinct_names(row.keys()), row, strict=True)  # type: ignore[attr-defined]
    return ((key, row[key]) for key in row.keys())  # noqa: SIM118


def _record(names: Iterable[Any], values: Iterable[Any]) -> dict[str, Any]:
    return dict(zip(distinct_names(names), values, strict=True))


def _records(names: Iterable[Any], count: int, rows_in: Callable[[slice], Iterable[Iterable[Any]]]) -> Items:
    keys = distinct_names(names)
    step = _CELLS_AT_ONCE // (len(keys) or 1) or 1
    return Items(count, lambda part: [dict(zip(keys, row, strict=True)) for row in rows_in(part)], step)


def _numpy_scalar(value: Any) -> Any:
    if value.dtype.kind in "mM":  # With nanoseconds, `item` would give a bare number.
        return None if str(value) == "NaT" else str(value)
    if value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if value.dtype.kind == "f":
        return float(str(value))  # So that a float32 of 0.1 doesn't become 0.10000000149.
    return complex(value) if value.dtype.kind == "c" else value.item()


def _numpy_array(array: Any) -> Any:
    if array.ndim == 0:
        return array[()] if array.dtype.kind in "mM" else array.tolist()
    if array.ndim == 1 and (array.dtype.kind in "biu" or array.dtype == float):
        return Items(len(array), lambda part: array[part].tolist(), _CELLS_AT_ONCE)
    if array.ndim == 1 and array.dtype.kind == "f":
        return Items(len(array), lambda part: array[part].astype(str).astype(float).tolist(), _CELLS_AT_ONCE)
    return _sliced(array)


def _sliced(values: Any) -> Items:
    return Items(len(values), lambda part: list(values[part]), _CELLS_AT_ONCE)


def _has_labels(index: Any) -> bool:
    """Tell whether a pandas index says more than each row's position, as it does after `groupby`."""
    is_counting = index.dtype.kind == "i" and index.is_monotonic_increasing and index.is_unique
    return len(index) > 0 and not (is_counting and index.name is None and (index[0], index[-1]) == (0, len(index) - 1))


def _pandas_frame(frame: Any) -> Items:
    names = [".".join(str(p) for p in name if p != "") if isinstance(name, tuple) else name for name in frame.columns]
    if _has_labels(frame.index):
        names = ["index" if name is None else name for name in frame.index.names] + names
        frame = frame.set_axis(range(frame.shape[1]), axis=1).rename_axis([f"_{n}" for n in range(frame.index.nlevels)])
        frame = frame.reset_index()
    return _records(names, len(frame), lambda part: frame.iloc[part].itertuples(index=False, name=None))


def _pandas_series(series: Any) -> Any:
    if not _has_labels(series.index):
        return Items(len(series), lambda part: series.iloc[part].tolist(), _CELLS_AT_ONCE)
    if series.index.nlevels == 1 and len(series) <= _CELLS_AT_ONCE and series.index.is_unique:
        return _record(series.index, series.tolist())
    return _pandas_frame(series.to_frame("value" if series.name is None else series.name))


def _arrow_table(table: Any) -> Items:
    def rows_in(part: slice) -> Iterable[Iterable[Any]]:
        return zip(*(column.to_pylist() for column in table[part].columns), strict=True)

    return _records(table.column_names, len(table), rows_in)


def _mapped_object(value: Any) -> dict[str, Any]:
    """Return the columns of an object of SQLAlchemy's ORM. Its relationships could lead through the whole database."""
    columns = type(value).__mapper__.column_attrs
    return {each.key: getattr(value, each.key) for each in columns if not each.deferred or each.key in vars(value)}


def _cursor(cursor: Any) -> Any:
    """Return the count of a statement that gives no rows. It has run, and reading its cursor would raise."""
    has_rows = cursor.returns_rows if hasattr(cursor, "returns_rows") else cursor.description is not None
    return cursor if has_rows else {"rowcount": cursor.rowcount}


def _missing(value: Any) -> None:
    return None


_BY_NAME: dict[str, Converter] = {
    "builtins.memoryview": bytes,
    "builtins.range": _sliced,
    "types.SimpleNamespace": vars,
    "collections.UserString": str,
    "numpy.dtype": str,
    "numpy.generic": _numpy_scalar,
    "numpy.ndarray": _numpy_array,
    "numpy.matrix": lambda matrix: matrix.A,  # Each of its rows is a matrix again.
    "numpy.MaskedConstant": _missing,
    "pandas.DataFrame": _pandas_frame,
    "pandas.Series": _pandas_series,
    "pandas.Index": _sliced,
    "pandas.ExtensionArray": _sliced,
    "pandas.ExtensionDtype": str,
    "pandas.NAType": _missing,
    "pandas.NaTType": _missing,  # It is a datetime, which would be written as the year 1.
    "pandas.Period": str,
    "pandas.Interval": str,
    "polars.DataFrame": lambda frame: _records(frame.columns, len(frame), lambda part: frame[part].rows()),
    "polars.Series": _sliced,
    "pyarrow.Table": _arrow_table,
    "pyarrow.RecordBatch": _arrow_table,
    "pyarrow.Array": _sliced,
    "pyarrow.ChunkedArray": _sliced,
    "pyarrow.Scalar": lambda scalar: scalar.as_py(),
    "sqlalchemy.Row": lambda row: _record(row._fields, row) if len(row._fields) == len(row) else tuple(row),
    "sqlalchemy.RowMapping": lambda row: _record(row.keys(), row.values()),
}

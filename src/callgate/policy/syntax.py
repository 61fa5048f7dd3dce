"""The syntax tree of a CEL expression, as the engine parsed it.

The engine gives its tree only as a serialised `cel.expr.CheckedExpr`. The field numbers here are those of
`syntax.proto` in the CEL specification. Reading them directly spares every program the import of `protobuf`.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

ORDERINGS = ("_<_", "_<=_", "_>_", "_>=_")


class Node(NamedTuple):
    kind: Literal["literal", "variable", "field", "has", "function", "method", "list", "map", "loop", "bind"]
    value: Any = None
    """A literal's value, or a name. A loop and a bind have their variable's, and an operator one such as `_==_`."""
    children: tuple["Node", ...] = ()
    """A method's receiver, a loop's range and a bound value come first. A map's keys and values alternate."""

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all below it."""
        todo = [self]
        while todo:
            yield (node := todo.pop())
            todo += node.children

    def argument(self) -> str | None:
        """Return NAME if this is `args.NAME`, `args["NAME"]` or `has(args.NAME)`."""
        if self.kind in ("field", "has") and self.children[0] == ARGS:
            return str(self.value)
        if self[:2] == ("function", "_[_]") and self.children[0] == ARGS and self.children[1].kind == "literal":
            return str(self.children[1].value)
        return None

    def tested_field(self) -> str | None:
        """Return NAME if this is `has(x.NAME)` or `"NAME" in x`."""
        if self[:2] == ("function", "@in") and self.children[0].kind == "literal":
            return str(self.children[0].value)
        return str(self.value) if self.kind == "has" else None


class Unsigned(int):
    """A literal such as `5u`."""


ARGS = Node("variable", "args")


def read_tree(serialised: bytes) -> Node:
    """Return the tree of a `CheckedExpr` that is packed in an `Any`."""
    return _node(_fields(_fields(serialised)[2][0])[4][0])


def _node(data: bytes) -> Node:
    number, body = next((number, values[0]) for number, values in _fields(data).items() if number != 2)
    fields = _fields(body)
    match number:
        case 3:
            return Node("literal", _literal(fields))
        case 4:
            return Node("variable", fields[1][0].decode())
        case 5:
            return Node("has" if fields[3] else "field", fields[2][0].decode(), (_node(fields[1][0]),))
        case 6:
            operands = tuple(map(_node, fields[1] + fields[3]))
            return Node("method" if fields[1] else "function", fields[2][0].decode(), operands)
        case 7:
            return Node("list", None, tuple(map(_node, fields[1])))
        case 8:
            parts = [part for entry in map(_fields, fields[2]) for part in entry[3] + entry[4]]
            # A protobuf message such as `google.protobuf.Duration{}` has a name, and is no map.
            return Node("function" if fields[1] else "map", "dyn" if fields[1] else None, tuple(map(_node, parts)))
    if fields[1][0] == b"#unused":  # The engine writes `cel.bind` as a loop over nothing.
        return Node("bind", fields[3][0].decode(), (_node(fields[4][0]), _node(fields[7][0])))
    return Node("loop", fields[1][0].decode(), (_node(fields[2][0]), _node(fields[6][0])))


def _literal(fields: dict[int, list[Any]]) -> Any:
    ((number, (value,)),) = fields.items()
    match number:
        case 2:
            return bool(value)
        case 3:
            return value - 2**64 if value >= 2**63 else value
        case 4:
            return Unsigned(value)
        case 5:
            return struct.unpack("<d", value)[0]
        case 6:
            return value.decode(errors="surrogateescape")
        case 7:
            return value
    return None


def _fields(data: bytes) -> dict[int, list[Any]]:
    """Split one protobuf message into the values of each field: integers, or else bytes."""
    fields: dict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        size, at = _varint(data, at) if wire_type in (0, 2) else (8 if wire_type == 1 else 4, at)
        fields[number].append(data[at : at + size] if wire_type else size)
        at += size if wire_type else 0
    return fields


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1

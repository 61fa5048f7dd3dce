"""Find the parts of an expression that can never work with the values that its variables can have."""

from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Literal, NamedTuple

from callgate.characters import describe_lookalike
from callgate.errors import did_you_mean
from callgate.policy import domains
from callgate.policy.domains import ANYTHING, NUMBERS, Domain
from callgate.policy.expression import result_type
from callgate.policy.syntax import ORDERINGS, Node

_BOOL = Domain.of_types("bool")
_WORDS = {
    "string": "text",
    "int": "a whole number",
    "uint": "an unsigned number",
    "double": "a decimal number",
    "bool": "true or false",
    "list": "a list",
    "map": "an object",
    "timestamp": "a timestamp",
    "duration": "a duration",
    "dyn": "of any type",
}
_MAX_OPERANDS = 4


class Mistake(NamedTuple):
    code: Literal["unknown-argument", "wrong-type", "unknown-value"]
    message: str


class TypeCheck:
    """One pass over a tree. It gives the domain of the result, and collects the mistakes on the way."""

    def __init__(self, argument: Callable[[str], Domain]) -> None:
        self._argument = argument
        self.mistakes: list[Mistake] = []

    def domain_of(self, node: Node, variables: Mapping[str, Domain]) -> Domain:
        if node.kind == "literal":
            return Domain(values=(node.value,))
        if node.kind == "variable":
            return variables.get(node.value, ANYTHING)
        if name := node.argument():
            return _BOOL if node.kind == "has" else self._argument(name)
        if node.kind == "loop":
            return self._loop(node, variables)
        if node.kind == "bind":
            value, body = node.children
            return self.domain_of(body, {**variables, node.value: self.domain_of(value, variables)})
        if node[:2] == ("function", "@in"):
            return self._membership(node.children[0], node.children[1], variables)
        operands = [self.domain_of(child, variables) for child in node.children]
        if node.kind in ("list", "map"):
            return Domain.of_types(node.kind)
        if node.kind in ("field", "has"):
            found = self._field(node.children[0], operands[0], node.value)
            return _BOOL if node.kind == "has" else found
        if node.value in ("_==_", "_!=_"):
            self._equality(node.children[0], operands[0], node.children[1], operands[1])
            return _BOOL
        if node.value == "_[_]":
            return self._index(node, operands)
        return self._call(node, operands)

    def _loop(self, node: Node, variables: Mapping[str, Domain]) -> Domain:
        over, body = node.children
        looped = self.domain_of(over, variables)
        if self._require(over, looped, ("list", "map"), "has no items"):
            self.domain_of(body, {**variables, node.value: domains.of_items(looped)})
        return ANYTHING

    def _membership(self, item: Node, container: Node, variables: Mapping[str, Domain]) -> Domain:
        sought = self.domain_of(item, variables)
        if container.kind in ("list", "map"):
            members = [(child, self.domain_of(child, variables)) for child in container.children]
            for member, domain in members[:: 2 if container.kind == "map" else 1]:
                self._equality(item, sought, member, domain)
            return _BOOL
        searched = self.domain_of(container, variables)
        if self._require(container, searched, ("list", "map"), "has no items for `in` to search"):
            self._equality(item, sought, Node("variable", f"an item of {spell(container)}"), domains.of_items(searched))
        return _BOOL

    def _index(self, node: Node, operands: list[Domain]) -> Domain:
        container, key = node.children
        if key.kind == "literal" and isinstance(key.value, str):
            return self._field(container, operands[0], key.value)
        self._require(container, operands[0], ("list", "map"), "has no items")
        return domains.of_items(operands[0])

    def _field(self, node: Node, parent: Domain, name: str) -> Domain:
        if not self._require(node, parent, ("map",), f"has no field {name!r:.80}"):
            return ANYTHING
        if (found := domains.of_field(parent, name)) is None:
            hint = did_you_mean(name, domains.field_names(parent))
            self.mistakes.append(Mistake("unknown-argument", f"{spell(node)} has no field {name!r:.80}.{hint}"))
        return found or ANYTHING

    def _equality(self, left: Node, of_left: Domain, right: Node, of_right: Domain) -> None:
        if left.kind == "literal":
            left, of_left, right, of_right = right, of_right, left, of_left
        # A test for null is never called a mistake, since it is the usual way to be careful.
        if left.kind == "literal" or of_left.types <= {"null"} or of_right.types <= {"null"}:
            return
        alike = frozenset().union(*map(domains.equal_types, of_right.types - {"null"}))
        if "dyn" not in of_right.types and not alike & of_left.types:
            self._wrong_type(
                f"{_state(left, of_left)}, so it never equals {spell(right)}, which is {_words(of_right)}."
            )
        elif right.kind == "literal" and not of_left.has(right.value):
            known = [value for value in of_left.values if value is not None]
            hint = did_you_mean(right.value, map(str, known)) if isinstance(right.value, str) else ""
            hint = hint or f" It is one of {', '.join(f'{value!r:.80}' for value in known[:12])}."
            message = f"{spell(left)} is never {spell(right)}.{describe_lookalike(str(right.value))}{hint}"
            self.mistakes.append(Mistake("unknown-value", message))

    def _call(self, node: Node, operands: list[Domain]) -> Domain:
        """Ask the engine whether the function takes any of the types that its operands can have."""
        if node.value == "_?_:_":
            self._require(node.children[0], operands[0], ("bool",), "can't be a condition")
            return Domain(operands[1].types | operands[2].types)
        choices = [domain.types - {"null"} or {"dyn"} for domain in operands]
        if node.value in ORDERINGS:  # The engine orders numbers of different types, though its checker objects.
            choices = [{"int" if name in NUMBERS else name for name in types} for types in choices]
        is_method = node.kind == "method"
        if len(operands) > _MAX_OPERANDS or not result_type(node.value, ("dyn",) * len(operands), is_method):
            return ANYTHING
        results = {found for types in product(*choices) if (found := result_type(node.value, types, is_method))}
        if not results:
            stated = " and ".join(map(_state, node.children, operands))
            self._wrong_type(f"`{node.value.strip('_')}` can't work here, since {stated}.")
        return Domain.of_types(*results) if results else ANYTHING

    def _require(self, node: Node, domain: Domain, types: Iterable[str], otherwise: str) -> bool:
        if not (fits := not domain.types.isdisjoint({*types, "dyn"})):
            self._wrong_type(f"{_state(node, domain)}, so it {otherwise}.")
        return fits

    def _wrong_type(self, message: str) -> None:
        self.mistakes.append(Mistake("wrong-type", message))


def spell(node: Node) -> str:
    """Write a part of an expression briefly, for a message."""
    if node.kind == "literal":
        return str(node.value).lower() if isinstance(node.value, bool) else f"{node.value!r:.80}"
    if node.kind == "variable":
        return str(node.value)
    if node.kind == "field":
        return f"{spell(node.children[0])}.{node.value:.80}"
    if node[:2] == ("function", "_[_]"):
        return f"{spell(node.children[0])}[{spell(node.children[1])}]"
    return f"the result of `{node.value.strip('_@')}`" if node.kind in ("function", "method") else f"the {node.kind}"


def _state(node: Node, domain: Domain) -> str:
    return f"{spell(node)} is {_words(domain)}"


def _words(domain: Domain) -> str:
    return " or ".join(_WORDS.get(name, name) for name in sorted(domain.types - {"null"})) or "null"

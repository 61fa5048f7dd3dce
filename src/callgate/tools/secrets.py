"""Find the secret arguments of a call, and keep them out of records and messages."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from callgate.errors import ConfigError, did_you_mean
from callgate.tools import schema_walk
from callgate.tools.scrubbing import MASK as MASK
from callgate.tools.scrubbing import Scrubber, texts_in
from callgate.tools.secret_names import kind_of, words_of
from callgate.tools.values import Values

_SHORTEST_CREDENTIAL = 4
_MOST_DIGITS_IN_LABEL = 8
"""As in "Visa 4242, 03/29". A card number has 12 or more."""


class Secrets(NamedTuple):
    """The properties of a tool that stay out of logs, at any depth: those declared secret, and those named so."""

    declared: frozenset[str] = frozenset()
    cleared: frozenset[str] = frozenset()
    """The properties that the tool says are not secret, whatever their names."""
    from_deps: frozenset[str] = frozenset()
    """The top-level properties that are bound from `deps`. No message quotes them."""
    card_labels: frozenset[str] = frozenset()
    """The facts with a name such as `card` that a summary shows. Each is secret only where it holds a number."""
    python_names: Mapping[str, tuple[str, ...]] = {}
    """The names in Python of the fields that have an alias. Either name can show that a field is secret."""

    @classmethod
    def of(cls, schema: schema_walk.Json, mask: Mapping[str, bool]) -> "Secrets":
        """Collect the properties that a schema marks as `writeOnly`, and what a tool's option `mask` says."""
        named = list(schema_walk.all_properties(schema))
        for name in mask.keys() - (known := dict(named)) if named else ():
            raise ConfigError(f"mask names no argument {name!r}.{did_you_mean(name, known)}")
        write_only = {
            name
            for name, inner in named
            if any(part.get("writeOnly") for part in schema_walk.descendants(inner, schema, enter_properties=False))
        }
        return cls(frozenset(write_only)).with_mask(mask)

    def with_mask(self, mask: Mapping[str, bool]) -> "Secrets":
        """Return a copy in which these names are secret, or are not."""
        secret = {name for name, is_secret in mask.items() if is_secret}
        cleared = self.cleared.union(mask) - secret
        return self._replace(declared=(self.declared | secret) - cleared, cleared=cleared)

    def with_card_labels(self, names: Iterable[str]) -> "Secrets":
        """Return a copy in which those of these names that end in "card" may hold a label, such as "Visa 4242"."""
        return self._replace(card_labels=frozenset(n for n in names if words_of(n)[-1:] == ["card"]) - self.declared)

    def with_python_names(self, pairs: Iterable[tuple[str, str]]) -> "Secrets":
        """Return a copy that knows the fields' names in Python. Each pair has the name in the schema first."""
        names: dict[str, tuple[str, ...]] = {}
        for shown, name in pairs:
            if shown != name:
                names[shown] = (*names.get(shown, ()), name)
        return self._replace(python_names=names)

    def for_call(self, arguments: Any) -> "Secrets":
        """Return a copy that also knows the fields in which these validated arguments hold a secret type."""
        found = arguments.secret_names - self.cleared if isinstance(arguments, Values) else set()
        return self if found <= self.declared else self._replace(declared=self.declared | found)

    def is_secret(self, key: str | int, *, for_approver: bool = False) -> bool:
        """Tell whether the property named `key` is secret. An approver may see personal numbers, such as an IBAN."""
        if not isinstance(key, str) or key in self.cleared:
            return False
        kinds = [kind_of(key[-200:]), *map(kind_of, self.python_names.get(key, ()))]
        return key in self.declared or "secret" in kinds or ("personal" in kinds and not for_approver)

    def mask(self, value: Any, *, for_approver: bool = False) -> Any:
        """Copy a JSON value with `MASK` in place of each secret property's value."""
        if isinstance(value, list):
            return [self.mask(item, for_approver=for_approver) for item in value]
        if not isinstance(value, dict):
            return value
        if (more := self.for_call(value)) is not self:
            return more.mask(value, for_approver=for_approver)
        masked = {}
        for key, item in value.items():
            is_switch = isinstance(item, bool) and key not in self.declared  # As in `pin=True`, for a message.
            is_label = key in self.card_labels and _is_label(item)
            is_secret = not (is_switch or is_label) and self.is_secret(key, for_approver=for_approver)
            masked[key] = MASK if is_secret else self.mask(item, for_approver=for_approver)
        return masked

    def scrub(self, text: str, arguments: Any) -> str:
        """Mask the values of secret arguments in `text`, in any spelling that `Scrubber` knows."""
        # Masking a value from `deps` that is as short as "eur" would only garble the text.
        bound = texts_in([arguments.get(name) for name in self.from_deps])
        credentials = [value for value in bound if len(value) >= _SHORTEST_CREDENTIAL]
        return Scrubber([*self.for_call(arguments)._secret_values(arguments), *credentials])(text)

    def _secret_values(self, value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from texts_in(item) if self.is_secret(key) else self._secret_values(item)
        elif isinstance(value, list):
            for item in value:
                yield from self._secret_values(item)


def _is_label(value: Any) -> bool:
    return isinstance(value, str) and sum(map(str.isdigit, value)) <= _MOST_DIGITS_IN_LABEL

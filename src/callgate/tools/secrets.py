"""Find the secret arguments of a call, and keep them out of records and messages."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from callgate.tools import schema_walk

MASK = "***"
_SECRET_SUBSTRING = re.compile(
    "passw(or)?d|passphrase|secret(?!ar)|(api|access|private)key|authori[sz]ation|credential|socialsecurity"
    "|(credit|debit|payment|gift|bank)card|card(num|no$)"
)
_SECRET_WORD = re.compile(r"\w*token|token(?!s$|i[sz])\w+|cards?|\w*ssns?|ssn\w+|pwd|cv[vc]")
# "access_tokens" are secrets; "max_tokens" is a number.
_TOKEN_COUNT_HINT = re.compile(
    "max|min|num|total|count|limit|budget|used|usage|input|output|prompt|completion|reasoning|cached|context"
)


@lru_cache(maxsize=4096)
def _looks_secret(key: str) -> bool:
    parts = re.findall("[a-z]+", key.lower())
    letters = "".join(parts)
    if _SECRET_SUBSTRING.search(letters):
        return True
    words = {letters, *parts, *map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key))}
    if any(word.endswith("tokens") for word in words):
        return not _TOKEN_COUNT_HINT.search(letters.replace("admin", "").replace("account", ""))
    return any(_SECRET_WORD.fullmatch(word) for word in words)


class Secrets(NamedTuple):
    """The secret properties of a tool, at any depth: those marked `writeOnly`, and those named like a secret."""

    declared: frozenset[str] = frozenset()

    @classmethod
    def of(cls, schema: schema_walk.Json) -> "Secrets":
        """Collect the properties that a schema marks as `writeOnly`."""
        return cls(
            frozenset(
                name
                for node in schema_walk.descendants(schema, schema)
                for name, inner in schema_walk.members(node, "properties").items()
                if any(part.get("writeOnly") for part in schema_walk.descendants(inner, schema, enter_properties=False))
            )
        )

    def is_secret(self, key: str | int) -> bool:
        """Tell whether the property named `key` is secret."""
        return isinstance(key, str) and (key in self.declared or _looks_secret(key[-200:]))

    def mask(self, value: Any) -> Any:
        """Copy a JSON value with `MASK` in place of each secret property's value."""
        if isinstance(value, dict):
            return {key: MASK if self.is_secret(key) else self.mask(item) for key, item in value.items()}
        return [self.mask(item) for item in value] if isinstance(value, list) else value

    def scrub(self, text: str, arguments: Any) -> str:
        """Mask the values of secret arguments in `text`, including their `repr` and JSON spellings."""
        spellings = {
            spelling
            for secret in self._secret_values(arguments, inside_secret=False)
            for spelling in (
                secret,
                repr(secret)[1:-1],
                repr(secret.encode())[2:-1],
                json.dumps(secret)[1:-1],
            )
        }
        for spelling in sorted(spellings - {""}, key=len, reverse=True):
            text = text.replace(spelling, MASK)
        return text

    def _secret_values(self, value: Any, *, inside_secret: bool) -> Iterator[str]:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from self._secret_values(item, inside_secret=inside_secret or self.is_secret(key))
        elif isinstance(value, list):
            for item in value:
                yield from self._secret_values(item, inside_secret=inside_secret)
        elif inside_secret and value is not None and not isinstance(value, bool):
            yield str(value)

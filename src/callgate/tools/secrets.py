"""Which arguments are secret, and how they are kept out of records and messages."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from callgate.tools import schema_walk

MASK = "***"
_ANYWHERE = re.compile(
    "passw(or)?d|passphrase|secret(?!ar)|(api|access|private)key|authori[sz]ation|credential|socialsecurity"
    "|(credit|debit|payment|gift|bank)card|card(num|no$)"
)
_WORD = re.compile(r"\w*token|token(?!s$|i[sz])\w+|cards?|\w*ssns?|ssn\w+|pwd|cv[vc]")
# "access_tokens" are secrets; "max_tokens" is a number.
_COUNTING = re.compile(
    "max|min|num|total|count|limit|budget|used|usage|input|output|prompt|completion|reasoning|cached|context"
)


@lru_cache(maxsize=4096)
def _looks_secret(key: str) -> bool:
    plain = re.findall("[a-z]+", key.lower())
    squashed = "".join(plain)
    if _ANYWHERE.search(squashed):
        return True
    words = {squashed, *plain, *map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key))}
    if any(word.endswith("tokens") for word in words):
        return not _COUNTING.search(squashed.replace("admin", "").replace("account", ""))
    return any(_WORD.fullmatch(word) for word in words)


class Secrets(NamedTuple):
    """A property is secret, at any depth, when its name is declared so or looks so."""

    declared: frozenset[str] = frozenset()

    @classmethod
    def of(cls, schema: schema_walk.Json) -> "Secrets":
        return cls(
            frozenset(
                name
                for node in schema_walk.descendants(schema, schema)
                for name, inner in schema_walk.members(node, "properties").items()
                if any(part.get("writeOnly") for part in schema_walk.descendants(inner, schema, enter_properties=False))
            )
        )

    def covers(self, key: str | int) -> bool:
        return isinstance(key, str) and (key in self.declared or _looks_secret(key[-200:]))

    def mask(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: MASK if self.covers(key) else self.mask(item) for key, item in value.items()}
        return [self.mask(item) for item in value] if isinstance(value, list) else value

    def scrub(self, text: str, arguments: Any) -> str:
        """Take the secret arguments out of `text`, also as `repr` and JSON spell them."""
        spellings = {
            spelling
            for secret in self._values(arguments, secret=False)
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

    def _values(self, value: Any, secret: bool) -> Iterator[str]:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from self._values(item, secret or self.covers(key))
        elif isinstance(value, list):
            for item in value:
                yield from self._values(item, secret)
        elif secret and value is not None and not isinstance(value, bool):
            yield str(value)

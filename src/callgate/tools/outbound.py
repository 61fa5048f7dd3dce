"""Telling whether a read takes a URL, and so can carry private data to outsiders."""

import re
from typing import Any

from callgate.tools import schema_walk
from callgate.tools.secret_names import words_of

_FORMATS = {"url", "uri", "iri", "uri-reference", "iri-reference", "uri-template"}
_LAST_WORDS = {"url", "urls", "uri", "uris", "href", "link", "links", "website"}
_URL = re.compile(r"\s*(((https?|wss?|ftps?):)?//\S|www\.\S|([\w-]{1,63}\.){1,9}[a-z]{2,24}(:\d+)?[/?])", re.IGNORECASE)


def takes_url(schema: schema_walk.Json) -> bool:
    """Tell whether a schema has text, at any depth, with the format or the name of a URL."""
    for node in schema_walk.descendants(schema, schema):
        if node.get("format") in _FORMATS:
            return True
        for name, inner in schema_walk.members(node, "properties").items():
            types = schema_walk.types(inner, schema)
            if _LAST_WORDS.intersection(words_of(name)[-1:]) and (not types or types & {"string", "array"}):
                return True
    return False


def holds_url(value: Any) -> bool:
    """Tell whether any string in a JSON value starts as a web address does, whatever its property is called."""
    if isinstance(value, dict | list):
        return any(map(holds_url, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_URL.match(value))

"""Follow the JSON pointers with which a schema refers to its own parts, such as `#/$defs/Order`."""

from typing import Any
from urllib.parse import unquote


def is_local(reference: Any) -> bool:
    """Tell whether a `$ref` is a JSON pointer into its own document."""
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def resolve(reference: Any, document: Any) -> Any:
    """Return the part of `document` that a `$ref` points to, or None if it is not local or there is no such part."""
    if not is_local(reference):
        return None
    node = document
    for token in unquote(reference).split("/")[1:]:
        key = token.replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(key) if isinstance(node, dict) else None
    return node

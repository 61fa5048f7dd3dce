"""Spell a tool's property names so that every provider accepts them, and read them back."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from callgate.jsontext import dumps
from callgate.schema_rewrite import DATA_KEYWORDS, rewrite, subschemas
from callgate.tools.arguments import Invalid, printable
from callgate.tools.schema_walk import Json, members
from callgate.tools.secrets import Secrets

_VALID_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


class PropertyNames:
    """The wire names of one schema's properties, at any depth.

    A wire name ends in a hash of its own name. So it stays the same when other properties change, and it can be read
    back wherever it stands, with no need to know which alternative of a union was meant.
    """

    def __init__(self, schema: Json) -> None:
        names = {name for node in subschemas(schema) for name in members(node, "properties")}
        self.wire: dict[str, str] = {}
        """The wire name of each property that needs one."""
        for name in sorted(name for name in names if not _VALID_NAME.fullmatch(name)):
            self.wire[name] = next(wire for wire in _spellings(name) if wire not in names)
            names.add(self.wire[name])
        self.own = {wire: name for name, wire in self.wire.items()}

    def to_wire(self, schema: Json) -> Json:
        """Return the schema under the wire names. A property's description gives its own name, which others may use."""
        return rewrite(schema, self._rename) if self.wire else schema

    def from_wire(self, values: Json) -> Json:
        """Return arguments under the schema's own names. Raise `Invalid` if one came under both of its names."""
        renamed: Json = _with_keys(values, self.own, refuse_twins=True)
        return renamed

    def has_own_name(self, values: Json) -> bool:
        """Tell whether arguments name a property in the way that no model is shown."""
        return bool(_with_keys(values, self.wire) != values)

    def extend(self, secrets: Secrets) -> Secrets:
        """Make secret the wire name of each secret property, since a refused call is stored as it came."""
        return secrets.with_mask({wire: True for name, wire in self.wire.items() if secrets.is_secret(name)})

    def _rename(self, node: Json, root: Json) -> None:
        for name, inner in members(node, "properties").items():
            if name in self.wire and isinstance(inner, dict):
                inner["description"] = f"{inner.get('description', '')} (name: {dumps(name)})".lstrip()
        for keyword in ("properties", "dependentSchemas", "dependentRequired", "dependencies"):
            if named := members(node, keyword):
                node[keyword] = {self.wire.get(name, name): self._rename_list(inner) for name, inner in named.items()}
        if "required" in node:
            node["required"] = self._rename_list(node["required"])
        if isinstance(tag := members(node, "discriminator").get("propertyName"), str):
            node["discriminator"]["propertyName"] = self.wire.get(tag, tag)
        if "enum" in (allowed := members(node, "propertyNames")):
            allowed["enum"] = self._rename_list(allowed["enum"])
        node.update({keyword: _with_keys(node[keyword], self.wire) for keyword in DATA_KEYWORDS if keyword in node})

    def _rename_list(self, names: Any) -> Any:
        return [self.wire.get(str(name), name) for name in names] if isinstance(names, list) else names


def _spellings(name: str) -> Iterator[str]:
    stem = re.sub(r"[^a-zA-Z0-9_]+", "_", name).strip("_")[:55] or "field"
    hashed = hashlib.sha256(name.encode(errors="surrogatepass"))
    while True:
        yield f"{stem}_{hashed.hexdigest()[:8]}"
        hashed.update(b"_")


def _with_keys(value: Any, names: Mapping[str, str], *, refuse_twins: bool = False) -> Any:
    if isinstance(value, list):
        return [_with_keys(item, names, refuse_twins=refuse_twins) for item in value]
    if not isinstance(value, dict):
        return value
    for key in (key for key in value if refuse_twins and names.get(key) in value):
        raise Invalid(f"{printable(key, 64)}: is given twice, also as {printable(names[key], 60)}")
    return {names.get(key, key): _with_keys(item, names, refuse_twins=refuse_twins) for key, item in value.items()}

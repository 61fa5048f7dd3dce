"""A map that remembers its most recently used entries, for objects that a framework gives no way to follow."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")
_MAX_ENTRIES = 20_000


class Recent(Generic[V]):
    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, V] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            return self._entries.get(key)

    def keep(self, key: Hashable, value: V, *, replace: bool = False) -> V:
        """Store a value unless the key has one, and return the value that the key has now."""
        with self._lock:
            kept = self._entries.pop(key, value)
            self._entries[key] = value = value if replace else kept
            if len(self._entries) > _MAX_ENTRIES:
                self._entries.popitem(last=False)
            return value

"""A dict with a limit on its size."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class BoundedDict(dict[_Key, _Value]):
    """Add entries with `put`. Lookups are a plain dict's, and so do not count as use."""

    __slots__ = ("_limit",)

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def put(self, key: _Key, value: _Value) -> None:
        """Set an entry. If there is no room for it, the oldest goes."""
        if len(self) >= self._limit and key not in self:
            self.pop(next(iter(self)), None)
        self[key] = value

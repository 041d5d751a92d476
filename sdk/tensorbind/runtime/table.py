"""The table of bound runs.

An entry holds no input and none of the caller's memory, only their addresses. It may be launched only while
memory of those very addresses and shapes is in hand, which is why it is looked up by those and nothing else.
So nothing outside ever has to invalidate it: other inputs are another key.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from tensorbind.bounded import BoundedDict
from tensorbind.memory.storage import Storage, is_held
from tensorbind.tensor.lod import LoD

MOST_KEYS = 64
# For one key: the outputs alternate between buffers while results are held.
_MOST_ALTERNATIVES = 4


class Outputs(dict[str, Any]):
    """A run's results by name: Regions that are not holders, or Python objects.

    An output that went into the caller's own memory is left out.
    """

    lods: Mapping[str, LoD] = MappingProxyType({})
    next_state: Any = None
    """The executor's to keep: the state that these results leave."""


class BoundRun:
    """`launch(options)` runs the model into `outputs`."""

    __slots__ = ("_written", "is_guess", "launch", "needs_finish", "outputs", "storages")

    def __init__(
        self,
        launch: Callable[[Any], object],
        outputs: Outputs,
        storages: Sequence[Storage],
        is_guess: bool,
        needs_finish: bool,
    ) -> None:
        self.launch = launch
        self.outputs = outputs
        # The buffers of ours that it writes to.
        self.storages = storages
        # Whether it fails if an output has another shape than was expected.
        self.is_guess = is_guess
        # Whether the results must still be unpacked or copied elsewhere.
        self.needs_finish = needs_finish
        self._written: frozenset[Storage] | None = None

    def writes_to(self, storage: Storage) -> bool:
        if self._written is None:
            self._written = frozenset(self.storages)
        return storage in self._written


class RunTable:
    __slots__ = ("_runs", "get")

    def __init__(self) -> None:
        self._runs = BoundedDict[Hashable, list[BoundRun]](MOST_KEYS)
        self.get = self._runs.get

    def __len__(self) -> int:
        return len(self._runs)

    def find_unheld(self, key: Hashable) -> BoundRun | None:
        """A run for `key` that would overwrite no result that somebody holds."""
        for bound in self.get(key, ()):
            if not is_held(bound.storages):
                return bound
        return None

    def add(self, key: Hashable, bound: BoundRun) -> None:
        others = self.get(key)
        self._runs.put(key, [bound, *others[: _MOST_ALTERNATIVES - 1]] if others else [bound])

    def drop(self, outputs: Outputs) -> None:
        """Forget the run that gives these outputs."""
        for runs in self._runs.values():
            runs[:] = [bound for bound in runs if bound.outputs is not outputs]

    def drop_writers(self, storage: Storage) -> None:
        """Forget the runs that write to a buffer, so that it can be freed."""
        for runs in filter(None, self._runs.values()):
            runs[:] = [bound for bound in runs if not bound.writes_to(storage)]

    def clear(self) -> None:
        self._runs.clear()

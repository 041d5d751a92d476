"""The masks, positions and flags that go with a cache."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.errors import ArgumentError
from tensorbind.graph.specs import TensorSpec
from tensorbind.graph.state_plan import StatePlan
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import CPU, PINNED, Place
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.copying import read_array, write_array
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape


class InputMaker:
    """Its memory comes from pools, so that one step after another has the same addresses and binding."""

    def __init__(
        self,
        plan: StatePlan,
        specs: Mapping[str, TensorSpec],
        places: Mapping[str, Place],
        stream: Stream | None,
        counts: Counter[str],
    ) -> None:
        self._specs, self._places, self._stream, self._counts = specs, places, stream, counts
        self._made = {name: role for name, role in plan.made.items() if name not in plan.unread}
        self._pools: dict[tuple[str, bool], BufferPool] = {}
        self.shares_positions = any(
            name in self._made and len(specs[name].shape or ()) == 1 for name in plan.positions()
        )
        """Whether all rows of a run must have one length."""

    def empty(self, name: str, shape: Shape, *, on_host: bool = False) -> Region:
        """Memory for an input, with stale contents. It is the caller's for as long as it is referred to."""
        if (pool := self._pools.get((name, on_host))) is None:
            place, dtype = self._places[name], self._specs[name].dtype
            assert dtype is not None
            host = PINNED if place.is_cuda else CPU  # A run uploads pinned memory with its launch.
            pool = self._pools[name, on_host] = BufferPool(dtype, host if on_host else place, self._counts)
        return pool.take(shape)

    def copy_in(self, name: str, values: Array) -> Region:
        region = self.empty(name, values.shape, on_host=True)
        write_array(region, values, self._stream)
        return region

    def make(self, feeds: dict[str, Region], lengths: Sequence[int], count: int, total: int) -> None:
        """Add the made inputs to `feeds`, for rows of these lengths that each get `count` more tokens.

        A caller's positions are kept, and anything else that a caller gave must be what we would make.
        """
        each_row = np.array(lengths)[:, None]
        for name, role in self._made.items():
            declared, before = self._specs[name].shape or [], each_row
            if len(lengths) == 1 and declared and isinstance(declared[0], int):
                before = each_row.repeat(declared[0], 0)  # A batch of a fixed size is stepped as one row.
            values: Array
            if role == "mask":
                width = declared[1] if isinstance(declared[1], int) else total
                values = np.arange(width) < before + count
            elif role in ("positions", "cache_positions"):
                values = (before if len(declared) == 2 else before[0]) + np.arange(count)
            elif role == "ends":
                values = (before + (count - 1)).reshape(-1, *[1] * (len(declared) - 1))
            else:
                is_on = bool(lengths[0]) == (role == "is_cached")
                values = np.full([1] * len(declared), total if role == "total" else is_on)
            if name not in feeds:
                feeds[name] = self.copy_in(name, values)
            elif role != "positions" and not np.array_equal(
                given := read_array(feeds[name], self._stream), values
            ):
                raise ArgumentError(
                    f"Input {name!r} is {given.tolist()}, but a cache of length {lengths[0]} needs "
                    f"{values.tolist()}. Leave it out, since state='auto' makes it. To start again, "
                    "reset the state."
                )

    def shrink(self) -> int:
        return sum(pool.shrink() for pool in self._pools.values())

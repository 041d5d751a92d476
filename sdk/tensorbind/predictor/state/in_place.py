"""A cache that runs append to. All rows lie in one block, which is bound as both past and present."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from tensorbind.bounded import BoundedDict
from tensorbind.graph.specs import TensorSpec
from tensorbind.graph.state_plan import StatePlan
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.predictor.rows import Block, Row, Rows, copy_row, part_of, resized
from tensorbind.predictor.state.making import InputMaker
from tensorbind.predictor.state.swapping import Inputs
from tensorbind.runtime.runner import Regions, Values
from tensorbind.tensor.copying import zero_region
from tensorbind.tensor.region import Region

# On the CPU a block has at most this many times the room that its rows need, and never needs less than 64.
_MOST_ROOM, _LEAST_LENGTH = 1.5, 64
# On a GPU each length of block needs graphs of its own, so lengths double.
_LEAST_LENGTH_ON_GPU = 256
# A run reads all the weights, which costs more than this many idle rows do.
_MOST_IDLE_IN_A_ROW = 3
_MOST_RANGES = 16


class InPlaceStore:
    """See Note [Rows]. A row may lie in another block, as after a failed step, until it is next needed."""

    def __init__(
        self,
        plan: StatePlan,
        specs: Mapping[str, TensorSpec],
        places: Mapping[str, Place],
        maker: InputMaker,
        stream: Stream | None,
        run: Callable[[Values], Values],
        counts: Counter[str],
    ) -> None:
        self._plan, self._specs, self._places, self._maker = plan, specs, places, maker
        self._stream, self._run, self._counts = stream, run, counts
        self._on_gpu = places[plan.pieces[0].input].is_cuda
        self.release(wholly=True)

    def key(self, row: Row) -> Hashable:
        return None

    def advance(
        self, state: list[Row], chosen: Sequence[int], count: int | None, inputs: Inputs
    ) -> list[tuple[Sequence[int | None], Values]]:
        """Step the chosen rows, and put their new Rows in `state`. Gives the rows and results of each run."""
        assert count is not None
        self._make_room(state, chosen, count)
        stepping = {state[at].place: at for at in chosen}
        lengths = [0] * self._block.size
        for row in state:
            if row.block is self._block:
                lengths[row.place] = max(lengths[row.place], row.length)
        runs: list[tuple[Sequence[int | None], Values]] = []
        for start, stop in self._ranges(sorted(stepping), lengths, count):
            rows, before = [stepping.get(place) for place in range(start, stop)], lengths[start:stop]
            feeds = inputs(rows)
            # A CUDA graph keeps the total that it was captured with, and the kernels cut rows off there.
            total = self._block.length if self._on_gpu and count == 1 else max(before) + count
            self._maker.make(feeds, before, count, total)
            for place in range(start, stop):
                self._clear(place, lengths[place] + count)
            runs.append((rows, self._run(feeds | self._view(start, stop))))
        for at in chosen:
            state[at] = state[at]._replace(length=state[at].length + count)
        return runs

    def tidied(self, rows: Rows) -> Rows:
        """`advance` has seen to it."""
        return rows

    def release(self, *, wholly: bool) -> None:
        """Let the block go with its rows. On a GPU it stays for its graphs, unless `wholly`."""
        if wholly or not self._on_gpu:
            self._use(Block({}, 0, 0))

    def _use(self, block: Block) -> None:
        views = BoundedDict[tuple[int, int], Regions](_MOST_RANGES)
        # For each place, how far it has been written to.
        self._block, self._views, self._written = block, views, [0] * block.size

    def _make_room(self, state: list[Row], chosen: Sequence[int], count: int) -> None:
        """Bring every row into the block, and give each chosen one a place at which it may append."""
        is_chosen = set(chosen)
        sharing: dict[Hashable, list[int]] = {}
        for at, row in enumerate(state):
            if row.block is not None or at in is_chosen:
                sharing.setdefault(row[:2] if row.block else at, []).append(at)
        # Rows share a place until one appends. The longest may stay, since it writes beyond all the others.
        places: list[tuple[list[int], bool]] = []
        for sharers in sharing.values():
            sharers.sort(key=lambda at: (-state[at].length, at not in is_chosen))
            longest, *others = sharers
            places.append(([longest, *(at for at in others if at not in is_chosen)], True))
            places += [([at], False) for at in others if at in is_chosen]
        needed = max(state[at].length + count * (at in is_chosen) for rows, _ in places for at in rows)
        block, most = self._block, _MOST_ROOM * len(places) * max(needed, _LEAST_LENGTH)
        if (
            len(places) > block.size
            or needed > block.length
            or (block.size * block.length > most and not self._on_gpu)
        ):
            self._use(block := self._allocate(len(places), needed))
        staying = {state[rows[0]].place for rows, stays in places if stays and state[rows[0]].block is block}
        free = (place for place in itertools.count() if place not in staying)
        # In the caller's order, which spares the inputs and the results a copy.
        for rows, stays in sorted(places):
            if not stays or state[rows[0]].block is not block:
                place, row = next(free), state[rows[0]]
                self._written[place] = max(self._written[place], row.length)
                if row.length:
                    copy_row(self._plan.pieces, row, block, place, self._stream)
                for at in rows:
                    state[at] = state[at]._replace(block=block, place=place)

    def _allocate(self, size: int, length: int) -> Block:
        if self._on_gpu:
            size = max(self._block.size, 1 << (size - 1).bit_length())
            length = max(_LEAST_LENGTH_ON_GPU, self._block.length, 1 << length.bit_length())
        else:
            size, length = size + size // 8, max(_LEAST_LENGTH, length + length // 4)
        length, regions = min(length, self._plan.limit or length), {}
        for piece in self._plan.pieces:
            dtype, first = self._specs[piece.input].dtype, tuple(int(each or 0) for each in piece.shape)
            assert dtype is not None
            shape = resized(first, (piece.row_axis, size), (piece.length_axis, length))
            regions[piece.input] = region = Region.allocate(dtype, shape, self._places[piece.input])
            if self._plan.reads_unused or self._on_gpu:
                zero_region(region, self._stream)
        self._counts["allocations"] += len(regions)
        return Block(regions, size, length)

    def _clear(self, place: int, length: int) -> None:
        """Some kernels give the unused places a weight of 0, which would spread a NaN that was left there."""
        if (extra := self._written[place] - length) > 0 and (self._plan.reads_unused or self._on_gpu):
            for piece in self._plan.pieces:
                cuts = (piece.row_axis, place, 1), (piece.length_axis, length, extra)
                zero_region(part_of(self._block.regions[piece.input], cuts), self._stream)
        self._written[place] = length

    def _ranges(self, places: list[int], lengths: list[int], count: int) -> Iterator[tuple[int, int]]:
        """The places that share each run. An idle row among them runs too, and its token is dropped."""
        plan, even = self._plan, self._maker.shares_positions
        may_idle = count == 1 and not even and plan.obstacle is None
        start = places[0]
        for last, place in itertools.pairwise(places):
            idle = lengths[last + 1 : place]
            if count > 1 and not plan.takes_chunks:  # A batch of several tokens must then be a first step.
                joins = not idle and not lengths[last] and not lengths[place]
            elif idle:
                joins = may_idle and len(idle) <= _MOST_IDLE_IN_A_ROW and max(idle) < self._block.length
            else:
                joins = not even or lengths[last] == lengths[place]
            if not joins:
                yield start, last + 1
                start = place
        yield start, places[-1] + 1

    def _view(self, start: int, stop: int) -> Regions:
        if (found := self._views.get((start, stop))) is None:
            found = {}
            for name, whole in self._block.regions.items():
                shape = stop - start, *whole.shape[1:]
                found[name] = Region(whole.storage, whole.dtype, shape, None, start * whole.strides[0])
            self._views.put((start, stop), found)
        return found

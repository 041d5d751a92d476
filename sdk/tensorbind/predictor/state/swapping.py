"""State that each run writes anew. The results of one run are the next one's block, with no copy."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tensorbind.errors import NotReadyError, ShapeError
from tensorbind.graph.specs import TensorSpec, named_sizes
from tensorbind.graph.state_plan import Piece, StatePlan
from tensorbind.memory.cuda.stream import Stream
from tensorbind.predictor.rows import Block, Row, Rows, gathered, resized
from tensorbind.predictor.state.making import InputMaker
from tensorbind.runtime.runner import Regions, Values
from tensorbind.tensor.copying import copy_of, write_array
from tensorbind.tensor.region import Region

Inputs: TypeAlias = Callable[[Sequence[int | None]], Values]
"""Gives the caller's inputs for these rows of the state. For None, an idle row, any row's will do."""


class SwappingStore:
    def __init__(
        self,
        plan: StatePlan,
        specs: Mapping[str, TensorSpec],
        maker: InputMaker,
        stream: Stream | None,
        run: Callable[[Values], Values],
    ) -> None:
        self._plan, self._specs, self._maker, self._stream, self._run = plan, specs, maker, stream, run
        self._growing = [piece for piece in plan.pieces if piece.kind == "grows"]
        self._free = [p for p in plan.pieces if p.kind == "held" or not plan.is_found]

    def key(self, row: Row) -> Hashable:
        """Rows can share a run only if this is equal."""
        if row.block is None:
            return None if self._free or self._growing else 0
        regions = row.block.regions
        shapes = [resized(regions[p.input].shape, (p.row_axis, 1)) for p in self._free]
        return (row.length, *shapes) if shapes else row.length

    def advance(
        self, state: list[Row], chosen: Sequence[int], count: int | None, inputs: Inputs
    ) -> list[tuple[Sequence[int | None], Values]]:
        """Step the chosen rows, and put their new Rows in `state`. Gives the rows and results of each run."""
        groups: dict[Hashable, list[int]] = {}
        keys: dict[tuple[Block | None, int], Hashable] = {}
        for at in chosen:
            if (alike := (state[at].block, state[at].length)) not in keys:
                keys[alike] = self.key(state[at])
            is_alone = not self._plan.takes_chunks and state[at].length and (count or 0) > 1
            groups.setdefault((keys[alike], at if is_alone else None), []).append(at)
        return [(group, self._step(state, group, count, inputs(group))) for group in groups.values()]

    def tidied(self, rows: Rows) -> Rows:
        """With a copy of each row that keeps a much larger block alive."""
        used = Counter(row.block for row in rows)
        return tuple(
            row._replace(block=gathered(self._plan.pieces, [row], self._stream), place=0)
            if row.block is not None and 2 * used[row.block] <= row.block.size
            else row
            for row in rows
        )

    def release(self, *, wholly: bool) -> None:
        """The rows own all its memory."""

    def _step(self, state: list[Row], group: list[int], count: int | None, feeds: Values) -> Values:
        rows = [state[at] for at in group]
        length, is_first = rows[0].length, rows[0].block is None
        fed = self._regions(rows, feeds)
        for piece in self._plan.pieces:
            if piece.output is None and is_first:
                fed[piece.input] = self._to_hold(piece, feeds, len(rows))
        for name in self._plan.first_only:
            if not is_first:  # The model takes it, and does not read it.
                shape = tuple(size if isinstance(size, int) else 1 for size in self._specs[name].shape or ())
                feeds[name] = self._maker.empty(name, shape)
            elif name not in feeds:
                raise NotReadyError(
                    f"Input {name!r} is not set. The first step needs it, and later ones do not."
                )
        self._maker.make(feeds, [length] * len(rows), count or 0, length + (count or 0))
        results = self._run(feeds | fed)

        kept = {p.input for p in self._plan.pieces if p.kind == "held" and not (is_first and p.output)}
        regions = {
            p.input: fed[p.input] if p.input in kept else results[p.output or ""] for p in self._plan.pieces
        }
        if self._growing:
            first = self._growing[0]
            after = regions[first.input].shape[first.length_axis or 0]
        else:  # Positions and flags need a count: of tokens, or else of steps.
            after = length + (count or 1) * bool(self._plan.made)
        self._check(fed, regions, len(rows), after if count is None else length + count)
        block = Block(regions, len(rows), after)
        for place, (at, row) in enumerate(zip(group, rows, strict=True)):
            state[at] = Row(block, place, after, row.marks)
        return results

    def _regions(self, rows: list[Row], feeds: Values) -> Regions:
        block, pieces = rows[0].block, self._plan.pieces
        is_cut = bool(self._growing) and block is not None and rows[0].length != block.length
        if (
            block
            and block.size == len(rows)
            and not is_cut
            and all(r[:2] == (block, at) for at, r in enumerate(rows))
        ):
            return dict(block.regions)
        if any(row.block is None for row in rows):
            initial = Block({p.input: self._initial(p, feeds, len(rows)) for p in pieces}, len(rows), 0)
            if all(row.block is None for row in rows):
                return initial.regions
            rows = [row if row.block else Row(initial) for row in rows]
        return gathered(pieces, rows, self._stream).regions

    def _initial(self, piece: Piece, feeds: Values, size: int) -> Region:
        given = {name: value.shape for name, value in feeds.items() if type(value) is Region}
        named = named_sizes(self._specs.values(), given) if any(type(n) is str for n in piece.shape) else {}
        first = tuple(n if isinstance(n, int) else named.get(n or "", size) for n in piece.shape)
        region = self._maker.empty(piece.input, resized(first, (piece.row_axis, size)))
        write_array(region, np.full(region.shape, piece.fill, region.dtype.dtype), self._stream)
        return region

    def _to_hold(self, piece: Piece, feeds: Values, size: int) -> Region:
        """A copy of the encoder's mask, or else ones for each of the encoder's positions."""
        if piece.input in feeds:
            return copy_of(feeds[piece.input], feeds[piece.input].place, self._stream)
        widths = {feeds[n].shape[1] for n in self._plan.first_only if n in feeds and len(feeds[n].shape) == 3}
        if len(widths) != 1:
            raise NotReadyError(f"The first step needs input {piece.input!r}, or the encoder's output alone.")
        return self._maker.copy_in(piece.input, np.full((size, *widths), piece.fill))

    def _check(self, fed: Regions, results: Regions, size: int, length: int) -> None:
        """A result of another shape than was foreseen means that an axis was taken for the wrong thing."""
        for piece in self._plan.pieces:
            before, after = fed[piece.input].shape, results[piece.input].shape
            expected = resized(before if self._plan.is_found else after, (piece.row_axis, size))
            if piece.length_axis is not None and piece.length_axis < len(after):
                grows = piece.kind == "grows" and self._plan.is_found
                expected = resized(
                    expected, (piece.length_axis, length if grows else after[piece.length_axis])
                )
            if after != expected or (not results[piece.input].nbytes and piece.kind == "held"):
                raise ShapeError(
                    f"State input {piece.input!r} had shape {list(before)}, and the step gave {list(after)} "
                    f"where {list(expected)}, not empty, was foreseen. Check the inputs' shapes, or write "
                    f"the long form: state={{{piece.output!r}: {{'input': {piece.input!r}, 'shape': [...], "
                    "'grows': axis}}."
                )

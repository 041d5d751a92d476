"""One step of some rows of state, in as few runs as give each row the results that it would get alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorbind.errors import ShapeError, UsageError
from tensorbind.graph.state_plan import StatePlan
from tensorbind.predictor.rows import Row, Rows, part_of, resized
from tensorbind.predictor.state import saving
from tensorbind.predictor.state.in_place import InPlaceStore
from tensorbind.predictor.state.making import InputMaker
from tensorbind.predictor.state.swapping import SwappingStore
from tensorbind.runtime.runner import Runner, Values
from tensorbind.state.saved import SavedState
from tensorbind.tensor.copying import copy_of, copy_region, read_array, zero_region
from tensorbind.tensor.region import Region

Span = tuple[int, int]
"""Where a row's real tokens start, and how many they are."""

_MARKED_ELEMENTS = 512


@dataclass
class _Part:
    """One run. For each of its rows, `members` has that of the caller's inputs, or None if it idled."""

    members: list[int | None]
    span: Span | None
    results: Values


class Stepper:
    """It keeps no state: it takes Rows and gives new ones. See Note [Rows]."""

    def __init__(self, plan: StatePlan, runner: Runner) -> None:
        session, self.plan, self.stream = runner.session, plan, runner.stream
        self.specs, self._places = {spec.name: spec for spec in session.inputs}, session.input_places
        self.maker = maker = InputMaker(plan, self.specs, self._places, self.stream, runner.counts)
        self.store = (
            InPlaceStore(plan, self.specs, self._places, maker, self.stream, runner.run_on, runner.counts)
            if plan.in_place
            else SwappingStore(plan, self.specs, maker, self.stream, runner.run_on)
        )
        self.hidden = plan.hidden([spec.name for spec in session.outputs], session.config.outputs)
        self._shown_state = plan.fed_back().keys() - self.hidden
        self._marked = [*plan.first_only, *(piece.input for piece in plan.pieces if piece.output is None)]
        self._token_axes = plan.token_axes | {n: len(self.specs[n].shape or ()) - 1 for n in plan.positions()}
        self.row_axes = {n: p.row_axis for p in plan.pieces for n in (p.input, p.output) if n} | plan.row_axes

    def tokens_in(self, feeds: Mapping[str, Any]) -> int | None:
        """How many tokens a row of these inputs has, if the graph tells."""
        for name, axis in self.plan.token_axes.items():
            if name in feeds:
                return int(feeds[name].shape[axis])
        return self.plan.fixed_tokens

    def step(
        self, rows: Rows, chosen: Sequence[int], feeds: Values, spans: Sequence[Span] | None = None
    ) -> tuple[Values, Rows]:
        """The results, which are holders, and all the rows afterwards. On a GPU the work is only queued.

        `feeds` have a row for each of the `chosen`. With `spans`, only those tokens are run, and the results
        are zero at the others. The caller has the store tidy the rows before it keeps them.
        """
        state, width = list(rows), self.tokens_in(feeds)
        if width == 0 or (spans is not None and not any(count for _, count in spans)):
            raise ShapeError("The step has no tokens. Give at least one that is not masked.")
        for name in self._marked:
            if name in feeds:
                self._mark(state, chosen, name, feeds[name])
        groups: dict[Span | None, list[int]] = {None: list(chosen)} if spans is None else {}
        for at, own in zip(chosen, spans or (), strict=False):
            groups.setdefault(own, []).append(at)
        members, parts = {at: member for member, at in enumerate(chosen)}, []
        for whole, group in groups.items():
            self._check_limit(state, group, whole[1] if whole else width or 0)
            for span, some in self._turns(state, group, whole, width):
                inputs = partial(self._inputs, feeds, members, span)
                for run, results in self.store.advance(state, some, span[1] if span else width, inputs):
                    shown = {name: value for name, value in results.items() if name not in self.hidden}
                    for name in self._shown_state:  # A copy, so that no write reaches the state.
                        shown[name] = copy_of(shown[name], shown[name].place, self.stream)
                        shown[name].storage.track_holders()
                    parts.append(_Part([None if at is None else members[at] for at in run], span, shown))
        if len(parts) == 1 and parts[0].span is None and parts[0].members == list(range(len(chosen))):
            return parts[0].results, tuple(state)
        joined = {name: self._joined(name, parts, len(chosen), width or 0) for name in parts[0].results}
        return joined, tuple(state)

    def saved(self, rows: Rows) -> SavedState:
        return saving.saved(self.plan, self.specs, rows, self.stream)

    def restored(self, state: Mapping[str, Any]) -> Rows:
        return saving.restored(self.plan, self.specs, self._places, state, self.stream)

    def _check_limit(self, state: list[Row], group: list[int], count: int) -> None:
        if (limit := self.plan.limit) and (longest := max(state[at].length for at in group)) + count > limit:
            raise ShapeError(
                f"The model's longest context is {limit} tokens, and this step would add {count} to a cache "
                f"of {longest}. Truncate or reset the state, or give fewer tokens."
            )

    def _turns(
        self, state: list[Row], group: list[int], span: Span | None, width: int | None
    ) -> list[tuple[Span | None, list[int]]]:
        start, count = span or (0, 1 if width is None else width)
        if not self.plan.one_by_one or count == 1:
            return [(span, group)] if count else []
        fresh, cached = ([at for at in group if bool(state[at].length) == side] for side in (False, True))
        turns = [(span, fresh), *(((start + token, 1), cached) for token in range(count))]
        return [(span, rows) for span, rows in turns if rows]

    def _inputs(
        self, feeds: Values, members: Mapping[int, int], span: Span | None, rows: Sequence[int | None]
    ) -> Values:
        """These rows and tokens of the caller's inputs: a copy, unless that is all of them."""
        first = next(at for at in rows if at is not None)
        wanted = [members[first if at is None else at] for at in rows]
        is_all, taken = wanted == list(range(len(members))), dict(feeds)
        for name, whole in feeds.items():
            axis = None if is_all else self.row_axes.get(name)
            tokens = self._token_axes.get(name) if span else None
            if axis is None and tokens is None:
                continue
            if type(whole) is not Region or (axis is not None and whole.shape[axis] != len(members)):
                raise ShapeError(
                    f"Rows of different lengths run apart, so input {name!r} must be a tensor of numbers "
                    f"with {len(members)} rows on its axis {axis}."
                )
            start, count = span or (0, 0)
            shape = resized(whole.shape, (axis, len(wanted)), (tokens, count))
            taken[name] = part = self.maker.empty(name, shape, on_host=not whole.place.is_cuda)
            for place, member in enumerate(wanted[: 1 if axis is None else None]):
                source = part_of(whole, [(axis, member, 1), (tokens, start, count)])
                copy_region(part_of(part, [(axis, place, 1)]), source, self.stream)
        return taken

    def _joined(self, name: str, parts: list[_Part], size: int, width: int) -> Region:
        has_rows = any(piece.row_axis is not None for piece in self.plan.pieces)
        axis = self.row_axes.get(name, 0) if has_rows else None
        tokens, first = self.plan.token_axes.get(name), parts[0].results[name]
        shape = resized(getattr(first, "shape", ()), (axis, size), (tokens, width))
        for part in parts:
            expected = resized(
                shape, (axis, len(part.members)), (tokens, part.span[1] if part.span else width)
            )
            if type(result := part.results[name]) is not Region or result.shape != expected or not shape:
                raise ShapeError(
                    f"The rows of this step had to run apart, and their parts of output {name!r} do not fit "
                    "together. Leave it out with Config(outputs=...), or give each row a stream of Streams."
                )
        whole = Region.allocate(first.dtype, shape, first.place)
        whole.storage.track_holders()
        if any(part.span for part in parts):
            zero_region(whole, self.stream)
        for part in parts:
            for place, member in enumerate(part.members):
                if member is not None:
                    target = part_of(whole, [(axis, member, 1), (tokens, *(part.span or (0, width)))])
                    copy_region(target, part_of(part.results[name], [(axis, place, 1)]), self.stream)
        return whole

    def _mark(self, state: list[Row], chosen: Sequence[int], name: str, value: Region) -> None:
        """Refuse an input that differs from the one that held state was made from, as it would be ignored."""
        if self.plan.row_axes.get(name, 0) != 0 or value.shape[:1] != (len(chosen),) or not value.nbytes:
            return
        for at, mark in zip(chosen, self._marks(value), strict=True):
            row = state[at]
            if row.block is None:
                state[at] = row._replace(marks={**row.marks, name: mark})
                continue
            first = row.marks.get(name, mark)
            if name not in row.marks and name in row.block.regions:  # It was made, or restored.
                first = self._marks(row.block.regions[name])[row.place]
            if first != mark:
                raise UsageError(
                    f"Input {name!r} differs from that of the first step, from which the state was made. "
                    "Reset the state for a new input. Later steps may leave it out."
                )

    def _marks(self, value: Region) -> list[bytes]:
        """For each row, its shape and a sample of its values. Blocks."""
        elements, item = math.prod(value.shape[1:]), value.dtype.itemsize
        gap = elements // _MARKED_ELEMENTS | 1
        sample = value.strided((value.shape[0], -(-elements // gap)), (elements * item, gap * item))
        return [repr(value.shape[1:]).encode() + row.tobytes() for row in read_array(sample, self.stream)]

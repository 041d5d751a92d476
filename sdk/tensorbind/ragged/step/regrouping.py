"""Runs a padded batch as groups of rows of like length, each without the padding that it can spare."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from tensorbind.config import Ragged
from tensorbind.config.ragged import MAX_COUNT
from tensorbind.dtypes import Array
from tensorbind.errors import RunCancelledError
from tensorbind.place import Place
from tensorbind.ragged.step.layout import LengthAxis, PaddedLayout
from tensorbind.ragged.step.masks import Masked, MaskPlan, is_mask, plan_mask, up_to
from tensorbind.ragged.step.planning import Group, Planner, run_cost

Run: TypeAlias = Callable[[dict[str, Any]], Sequence[Array]]
"""Gives the outputs that were asked for, in their order."""

# What these take, as the multiplications that one core does meanwhile: about 30 in a nanosecond.
_PLANNING, _STARTING_A_RUN, _STARTING_A_NODE = 10_000_000, 3_000_000, 60_000


class Regrouper:
    """Any number of threads may share one. With `zeroes`, it also takes outputs that have a length axis."""

    def __init__(self, plan: MaskPlan, place: Place, threads: int, *, zeroes: bool) -> None:
        self._plan, self.mask, weights = plan, plan.mask, max(plan.weights, 1)
        self._axes = {n: axis for n, axis in plan.outputs.items() if not plan.obstacle(n, zeroes=zeroes)}
        self._least_saving = _PLANNING * threads / weights
        length = LengthAxis([plan.mask], None, pads=True, widens=True)
        layout = PaddedLayout([length], None if plan.joins else 1, {}, [], {}, joins=True)
        ragged, cost = (
            Ragged(inputs=(plan.mask,)),
            (_STARTING_A_RUN + _STARTING_A_NODE * plan.nodes) * threads // weights,
        )
        if cost > run_cost(ragged, place, threads):  # A small model, for which a position is little work.
            ragged = ragged.replace(run_cost=min(cost, MAX_COUNT), max_tokens=MAX_COUNT)
        self._planner = Planner(ragged, layout, place, threads)
        # The widest batch that has run, and for each input of integers the range that has run as padding.
        self._widest, self._ranges = 0, dict[str, tuple[int, int]]()

    def run(self, feeds: Mapping[str, Any], names: Sequence[str], run: Run) -> list[Array] | None:
        """These outputs, in arrays that the caller owns. None if the batch is to run as it is. Blocks."""
        mask = feeds.get(self._plan.mask)
        if not _is_plain(mask) or mask.ndim != 2 or not mask.size or mask[:, -1].all():
            return None
        if not all(name in self._axes for name in names) or not self._fits(feeds, *mask.shape):
            return None
        axes, width, is_real = [self._axes[name] for name in names], mask.shape[1], mask != 0
        # A row that is all masked ends at the width.
        ends = width - is_real[:, ::-1].argmax(axis=1)
        # A position that is masked before the end may see no real one, and then averages over the padding.
        lengths = np.where((mask == 1).sum(axis=1) == ends, ends, width)
        results = None
        if (width - lengths).sum() >= self._least_saving and self._is_moderate(feeds):
            try:
                self._check_dropped(feeds, lengths, width, run)
                results = self._in_groups(feeds, lengths, width, axes, run)
            except RunCancelledError:
                raise
            except Exception:  # The whole batch then gives its own error, or runs after all.
                results = None
        if all(axis is None for axis in axes):
            return results
        results = results or [np.array(result) for result in run(dict(feeds))]
        for result, axis in zip(results, axes, strict=True):
            if axis is not None:
                view = np.moveaxis(result, axis, 1)
                view[np.broadcast_to(np.arange(width) >= ends[:, None], view.shape[:2])] = 0
        return results

    def _fits(self, feeds: Mapping[str, Any], rows: int, width: int) -> bool:
        """Whether the inputs are as the proof took them to be. A model may also broadcast them."""
        for name in self._plan.rows:
            array, axis = feeds.get(name), self._plan.padded.get(name)
            if not _is_plain(array) or array.shape[:1] != (rows,):
                return False
            if axis is not None and array.shape[axis : axis + 1] != (width,):
                return False
        return self._plan.joins or rows == 1

    def _is_moderate(self, feeds: Mapping[str, Any]) -> bool:
        """Whether the trial vouches for these values. False for a NaN too, which no mask keeps out."""
        if feeds.keys() - self._plan.tried:
            return False
        floats = (each for each in feeds.values() if _is_plain(each) and each.dtype.kind == "f" and each.size)
        return all(-self._plan.largest <= each.min() <= each.max() <= self._plan.largest for each in floats)

    def _check_dropped(self, feeds: Mapping[str, Any], lengths: Array, width: int, run: Run) -> None:
        """Raises if the model refuses this width, or an index in the padding, as it would for the batch.

        A row runs whole whenever it has an extreme that no earlier one had. The results are not used, so
        that a call gives the same bits whatever came before it.
        """
        ranges, rows = dict(self._ranges), set[int]()
        is_dropped = np.arange(width) >= lengths[:, None]
        for name, axis in self._plan.padded.items():
            if name != self._plan.mask and feeds[name].dtype.kind in "iu":
                dropped = np.moveaxis(feeds[name], axis, 1)[is_dropped].reshape(is_dropped.sum(), -1)
                low, high = dropped.min(axis=1), dropped.max(axis=1)
                least, most = ranges.get(name, (None, None))
                if least is None or low.min() < least or high.max() > most:
                    rows.update(is_dropped.nonzero()[0][[low.argmin(), high.argmax()]].tolist())
                    known = *ranges.get(name, ()), int(low.min()), int(high.max())
                    ranges[name] = min(known), max(known)
        if not rows and width > self._widest and lengths.max() < width:
            rows.add(0)
        if rows:
            run(self._plan.cut(feeds, np.array(sorted(rows)), width))
            self._ranges, self._widest = ranges, max(self._widest, width)

    def _in_groups(
        self, feeds: Mapping[str, Any], lengths: Array, width: int, axes: list[int | None], run: Run
    ) -> list[Array]:
        results: list[Array] = []
        for group in self._planner.plan(lengths[:, None], np.arange(len(lengths))):
            end = min(group.widths[0], width)
            parts = run(self._plan.cut(feeds, np.resize(group.indices, group.rows), end))
            results = results or [
                self._whole(*pair, len(lengths), width) for pair in zip(parts, axes, strict=True)
            ]
            for result, part, axis in zip(results, parts, axes, strict=True):
                self._put(result[up_to(axis, end)], part, group)
            del parts, part  # Frees the model's output buffers for the next run.
        return results

    def _whole(self, part: Array, axis: int | None, rows: int, width: int) -> Array:
        sizes = ({0: rows} if self._plan.joins else {}) | ({} if axis is None else {axis: width})
        return np.empty([sizes.get(at, size) for at, size in enumerate(part.shape)], part.dtype)

    def _put(self, target: Array, part: Array, group: Group) -> None:
        if self._plan.joins:
            target[group.indices] = part[: len(group.indices)]
        else:
            target[...] = part


def regrouper_for(
    loaded: Masked, threads: int, needs: Callable[[Iterator[bool]], bool], obstacle: str | None = None
) -> Regrouper | str | None:
    """What drops the padding, or why it stays, or None if there is no mask. Blocks as `plan_mask` does.

    `needs` is `all` if the outputs come together, and `any` if a caller may pick among them. `obstacle` is
    the caller's own reason to keep the padding.
    """
    unpad, zeroes = loaded.config.unpad, loaded.config.unpad is True
    if not any(map(is_mask, loaded.inputs)):
        return None
    if not unpad or obstacle:
        return obstacle if unpad else "unpad is off"
    if loaded.place.is_cuda and not zeroes:
        return "unpad='auto' is for the CPU"
    plan = plan_mask(loaded, zeroes=zeroes, needs=needs)
    obstacles = [plan.obstacle(spec.name, zeroes=zeroes) for spec in loaded.outputs]
    if needs(each is None for each in obstacles):
        return Regrouper(plan, loaded.place, threads, zeroes=zeroes)
    return next(filter(None, obstacles))


def _is_plain(value: Any) -> TypeGuard[Array]:
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative

"""One request's inputs, and how several are written to a predictor as one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol, TypeAlias

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.memory.storage import address_of
from tensorbind.predictor import Predictor
from tensorbind.tensor import Tensor
from tensorbind.tensor.shapes import Shape

# Below this size a copy on the host costs less than binding other memory.
WORTH_SHARING = 64 << 10
# cuBLAS and vectorised kernels need this of their operands.
_DEVICE_ALIGNMENT = 16


class Deferred(Protocol):
    """Numbers on the host that are not yet in one piece, so that their one copy is into the model's input."""

    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int: ...

    def copy_to(self, target: Array) -> None: ...

    def __array__(self) -> Array: ...


Value: TypeAlias = Array | Deferred | Tensor
"""A Tensor is on a GPU."""


@dataclass(slots=True, eq=False)
class Feed:
    inputs: dict[str, Value]
    lods: dict[str, Array]
    """The offsets of each ragged input."""
    rows: int = 1
    """Rows, or sequences if the inputs are ragged."""
    key: Hashable = None
    """Equal for feeds that may run together. None runs alone."""
    length: int = 0
    """The length of its one sequence, if the model pads it. Otherwise 0."""


def shape_of(value: Value) -> Shape:
    return tuple(value.shape()) if isinstance(value, Tensor) else value.shape


def fill(predictor: Predictor, feed: Feed, lent: list[str], views: dict[str, Array]) -> None:
    """Write one feed. Large inputs are shared and not copied: `lent` gets their names, to be unset later.

    `views` keeps views of the inputs' memory, for a caller that never resets the predictor.
    """
    for name, data in feed.inputs.items():
        # A view is kept only until the handle is filled in another way.
        handle, view = predictor.get_input_handle(name), views.pop(name, None)
        if isinstance(data, np.ndarray | Tensor):
            _put(predictor, handle, data, lent)
            continue
        if view is None or view.shape != data.shape or not view.flags.writeable:
            view = None  # Or the handle could not use that memory again.
            view = _writable(handle, data.shape)
        data.copy_to(view)
        views[name] = view
    for name, offsets in feed.lods.items():
        predictor.get_input_handle(name).set_lod([offsets.tolist()])


def fill_joined(predictor: Predictor, feeds: Sequence[Feed], shared: frozenset[str], lent: list[str]) -> None:
    """Write feeds of one key, with at most one copy of each. A `shared` input is the first's."""
    for name in feeds[0].inputs:
        handle, pieces = predictor.get_input_handle(name), [feed.inputs[name] for feed in feeds]
        if name in shared:
            handle.copy_from_cpu(pieces[0])
        else:
            _put_joined(predictor, handle, pieces, lent)
        if name in feeds[0].lods:
            offsets = [0]
            for feed in feeds:
                offsets += (feed.lods[name][1:] + offsets[-1]).tolist()
            handle.set_lod([offsets])


def _put(predictor: Predictor, handle: Tensor, data: Array | Tensor, lent: list[str]) -> None:
    if isinstance(data, Tensor):
        fits = data.place() == handle.place() and data.is_contiguous() and data.numel() > 0
        can_lend = fits and not data.data_ptr() % _DEVICE_ALIGNMENT
    else:
        can_lend = (
            data.nbytes >= WORTH_SHARING
            and data.flags.aligned
            and data.flags.c_contiguous
            and data.dtype.kind not in "Ob"
            and not predictor.place().is_cuda
        )
    if can_lend:
        lent.append(handle.name())
        handle.share_external_data(data)
    else:
        handle.copy_from_cpu(data)


def _put_joined(predictor: Predictor, handle: Tensor, pieces: list[Any], lent: list[str]) -> None:
    on_device = isinstance(pieces[0], Tensor)
    if not on_device and (pieces[0].dtype.hasobject or sum(each.nbytes for each in pieces) < WORTH_SHARING):
        handle.copy_from_cpu(np.concatenate(pieces))
        return
    bounds = [0, *accumulate(shape_of(piece)[0] for piece in pieces)]
    shape = (bounds[-1], *shape_of(pieces[0])[1:])
    if _follow_each_other(pieces):
        _put(predictor, handle, np.lib.stride_tricks.as_strided(pieces[0], shape, writeable=False), lent)
        return
    handle.reshape(shape)
    target: Any = handle.mutable_data(None if on_device else "cpu")
    for piece, (start, end) in zip(pieces, pairwise(bounds), strict=True):
        if isinstance(piece, np.ndarray | Tensor):
            if isinstance(target, np.ndarray) and isinstance(piece, Tensor):
                piece.copy_to_cpu(target[start:end])
            else:
                target[start:end] = piece
        else:
            piece.copy_to(target[start:end])


def _follow_each_other(pieces: list[Any]) -> bool:
    """Whether they are neighbouring rows of one array, as the results of another model's batch are."""
    first = pieces[0]
    if type(first) is not np.ndarray or first.base is None or first.strides[0] * len(first) != first.nbytes:
        return False
    return all(
        type(piece) is np.ndarray and piece.base is first.base and piece.flags.c_contiguous
        for piece in pieces
    ) and all(address_of(one) + one.nbytes == address_of(other) for one, other in pairwise(pieces))


def _writable(handle: Tensor, shape: Shape) -> Array:
    """A view of the input's own memory. It may hold an earlier request's values, so overwrite all of it."""
    handle.reshape(shape)
    return np.asarray(handle.mutable_data("cpu"))

"""The one maker of inputs: sizes for the free axes, and values that most models accept."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.graph.specs import TensorSpec, resolve_axes
from tensorbind.tensor.shapes import Shape

_TOKENS = re.compile(r"ids$|token", re.IGNORECASE)
_MASK = re.compile(r"mask", re.IGNORECASE)
_ZEROS = re.compile(r"token_type|segment", re.IGNORECASE)
_HEIGHT = re.compile(r"height|^h$", re.IGNORECASE)
_CHANNELS = re.compile(r"channel|^c$", re.IGNORECASE)
_WORDS = np.array(["alpha", "beta", "gamma", "delta"], dtype=object)


def guess_shapes(
    specs: Sequence[TensorSpec],
    known: Mapping[str, int],
    size: int,
    *,
    rows: int = 1,
    last_axes: int = 2,
    channels: int | None = None,
    layouts: Mapping[str, str] | None = None,
) -> dict[str, Shape]:
    """A shape for each input, in which axes of one name agree with each other and with `known`.

    A free batch axis gets `rows`. A picture gets `size` for its height and width, and `channels` if that is
    given. Of other inputs' free axes, the `last_axes` get `size` and the rest 1, since five free axes of 128
    would be 128 GiB. An input of unknown rank is a vector. `layouts` has the axes that a Config names.
    """
    named, shapes = dict(known), {}
    for spec in specs:
        dims = [None] if spec.shape is None else spec.shape
        layout = (layouts or {}).get(spec.name) or picture_layout(spec)
        is_picture = "H" in layout and "W" in layout and not spec.ragged
        # A recurrent state is [layers, batch, units].
        is_recurrent = [isinstance(dim, int) for dim in dims] == [True, False, True] and dims[0] != 1
        free = []
        for axis, dim in enumerate(dims):
            if is_picture and layout[axis] in "HW":
                free.append(size)
            elif is_picture and layout[axis] == "C" and channels:
                free.append(channels)
            elif spec.ragged and axis == 0:
                free.append(size)
            elif is_recurrent or axis == 0 or "batch" in str(dim).lower():
                free.append(rows)
            else:
                free.append(size if axis >= len(dims) - last_axes and not is_picture else 1)
            if isinstance(dim, str):
                named.setdefault(dim, free[-1])
        shapes[spec.name] = resolve_axes(dims, named, free)
    return shapes


def picture_layout(spec: TensorSpec) -> str:
    """The axes of an input that is shaped like pictures, such as "NHWC". Otherwise, or if in doubt, ""."""
    dims = spec.shape or []
    if len(dims) not in (3, 4, 5):
        return ""
    if len(dims) == 3 and spec.dtype is not DataType.UINT8 and not any(map(_HEIGHT.search, map(str, dims))):
        return ""  # It may as well be a batch of sequences.
    first, last = (dim in (1, 3, 4) or bool(_CHANNELS.search(str(dim))) for dim in (dims[-3], dims[-1]))
    if first and last:  # An axis of one is rather the batch.
        first, last = dims[-3] != 1 or dims[-1] == 1, dims[-1] != 1
    return "" if first == last else "NT"[: len(dims) - 3] + ("CHW" if first else "HWC")


def is_mask(name: str) -> bool:
    return bool(_MASK.search(name))


def zeros(dtype: DataType, shape: Sequence[int]) -> Array:
    """Zeros or empty strings: a read-only array that takes no memory."""
    return np.broadcast_to(np.full((), "" if dtype is DataType.STRING else 0, dtype.dtype), shape)


def random_values(
    spec: TensorSpec, shape: Sequence[int], random: "np.random.Generator", *, limit: int = 2, low: float = 0
) -> Array:
    """Floats from `low` to 1, and integers below `limit`. A mask is all ones, and token types are zeros.

    The default limit gives 0 and 1, which are valid as token ids and indices alike. Pixels take any level.
    """
    dtype = spec.dtype or DataType.FLOAT32
    values: object
    if dtype is DataType.STRING:
        values = _WORDS[random.integers(0, len(_WORDS), shape)]
    elif is_mask(spec.name):
        values = np.ones(shape, np.uint8)
    elif dtype.kind in ("float", "complex"):
        values = random.random(shape, np.float32)
        values = values * (1 - low) + low if low else values
    elif dtype is DataType.UINT8 and picture_layout(spec):
        values = random.integers(0, 256, shape, np.uint8)
    elif _ZEROS.search(spec.name):
        values = np.zeros(shape, np.uint8)
    elif dtype.kind == "int" and dtype.bits >= 16 and _TOKENS.search(spec.name):
        values = random.integers(0, limit, shape, np.int16)
    else:
        is_narrow = dtype.kind == "bool" or dtype.bits < 8
        values = random.integers(0, 2 if is_narrow else min(limit, 100), shape, np.int8)
    return np.asarray(values).astype(dtype.dtype, copy=False)

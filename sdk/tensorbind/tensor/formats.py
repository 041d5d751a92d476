"""Storage formats: how a tensor's logical elements are permuted, blocked and padded in memory.

A conversion is at most four strided copies, so the same code serves the host and the GPU.
"""

import itertools
import math
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorbind.dtypes import DataType
from tensorbind.errors import ArgumentError, ShapeError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.tensor.copying import copy_region, zero_region
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape, ShapeLike, parse_shape

# The numbers are CANN's, and are stored in "following" blocks.
CODES = {"NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_NZ": 29}
IMAGE_ORDERS = ("NCHW", "NHWC")
_FRACTAL_ROWS = 16


class _Part(NamedTuple):
    """One stored axis: a whole logical axis, or with a `block` size, its blocks or the place within one."""

    axis: int
    block: int = 1
    within: bool = False


def parse_format(name: object, subject: str) -> str:
    known = name.upper().removeprefix("FORMAT_") if isinstance(name, str) else None
    if known is None or known not in CODES:
        raise ArgumentError(
            f"{subject}: {reprlib.repr(name)} is not a format. Use one of {', '.join(CODES)}."
        )
    return known


def origin_of(labels: str) -> str:
    return labels if labels in IMAGE_ORDERS else "ND"


@dataclass(frozen=True, slots=True)
class StorageFormat:
    """Elements of logical `shape` in `origin` order, stored as `name` with shape `stored`."""

    origin: str
    name: str
    shape: Shape
    stored: Shape

    @classmethod
    def plan(
        cls, origin: str, name: str, shape: Shape, dtype: DataType, c0: int | None, subject: str
    ) -> "StorageFormat":
        """The format with the storage shape that its rules give."""
        if c0 is None:
            c0 = 16 if dtype.itemsize > 1 else 256 // dtype.bits
        elif c0 < 1 or name in ("ND", *IMAGE_ORDERS):
            raise ArgumentError(f"{subject}: c0 is a block size of 1 or more, for NC1HWC0 and FRACTAL_NZ.")
        stored = _stored_shape(shape, _parts(origin, name, len(shape), c0, subject))
        return cls(origin, name, shape, parse_shape(stored, dtype.itemsize, subject))

    @classmethod
    def describe(
        cls, origin: str, name: str, shape: Shape, dtype: DataType, stored: ShapeLike | None, subject: str
    ) -> "StorageFormat":
        """The format as declared. A given storage shape is checked only when elements are converted."""
        if stored is None:
            return cls.plan(origin, name, shape, dtype, None, subject)
        return cls(origin, name, shape, parse_shape(stored, dtype.itemsize, subject))

    @property
    def is_plain(self) -> bool:
        """Whether the elements are stored as they are indexed."""
        in_order = self.name in ("ND", self.origin) or (self.origin, self.name) == ("ND", "NCHW")
        return in_order and self.stored == self.shape

    def pack(self, logical: Region, place: Place, stream: Stream | None, subject: str) -> Region:
        """A copy of `logical` in this format, padded with zeros."""
        parts = self._checked_parts(subject)
        stored = Region.allocate(logical.dtype, self.stored, place)
        if math.prod(self.stored) != math.prod(self.shape):
            zero_region(stored, stream)
        for plain, blocked in _pieces(logical, stored, parts):
            copy_region(blocked, plain, stream)
        return stored

    def unpack(self, stored: Region, stream: Stream | None, subject: str) -> Region:
        """A packed copy of the logical elements, in the same place."""
        parts = self._checked_parts(subject)
        logical = Region.allocate(stored.dtype, self.shape, stored.place)
        for plain, blocked in _pieces(logical, stored, parts):
            copy_region(plain, blocked, stream)
        return logical

    def _checked_parts(self, subject: str) -> list[_Part]:
        c0 = max(1, self.stored[-1]) if self.stored else 1
        parts = _parts(self.origin, self.name, len(self.shape), c0, subject)
        if _stored_shape(self.shape, parts) != self.stored:
            raise ShapeError(
                f"{subject} declares storage shape {list(self.stored)}, which is not how {self.name} stores "
                f"{list(self.shape)}, so its elements cannot be located. Leave storage_shape out, or read "
                "the stored bytes with data()."
            )
        return parts


def _parts(origin: str, name: str, rank: int, c0: int, subject: str) -> list[_Part]:
    if name == "ND":
        return [_Part(axis) for axis in range(rank)]
    if name == "FRACTAL_NZ":
        if not rank:
            raise ShapeError(f"{subject} is a scalar, and FRACTAL_NZ stores matrices. Reshape it first.")
        rows, columns = max(rank, 2) - 2, max(rank, 2) - 1
        outer = [*map(_Part, range(rows)), _Part(columns, c0), _Part(rows, _FRACTAL_ROWS)]
        return [*outer, _Part(rows, _FRACTAL_ROWS, True), _Part(columns, c0, True)]
    if rank != 4:
        raise ShapeError(f"{subject} has {rank} axes, and {name} stores images of 4. Reshape it first.")
    axis_of = ("NCHW" if origin == "ND" else origin).index
    if name in IMAGE_ORDERS:
        return [_Part(axis_of(label)) for label in name]
    n, c, h, w = map(axis_of, "NCHW")
    return [_Part(n), _Part(c, c0), _Part(h), _Part(w), _Part(c, c0, True)]


def _with_leading_ones(shape: Shape, parts: list[_Part]) -> Shape:
    """A vector counts as a matrix of one row."""
    return (1,) * (len({part.axis for part in parts}) - len(shape)) + shape


def _stored_shape(shape: Shape, parts: list[_Part]) -> Shape:
    shape = _with_leading_ones(shape, parts)
    return tuple(part.block if part.within else -(-shape[part.axis] // part.block) for part in parts)


def _pieces(logical: Region, stored: Region, parts: list[_Part]) -> Iterator[tuple[Region, Region]]:
    """Matching views of both sides. Each blocked axis has its full blocks, and a last partial one."""
    shape = _with_leading_ones(logical.shape, parts)
    steps = (0,) * (len(shape) - len(logical.shape)) + logical.strides
    strides = tuple(steps[part.axis] * (1 if part.within else part.block) for part in parts)
    blocked = [part.axis for part in parts if part.within]
    for partial in itertools.product((False, True), repeat=len(blocked)):
        last = set(itertools.compress(blocked, partial))
        sizes, starts = [], []
        for part in parts:
            full, rest = divmod(shape[part.axis], part.block)
            if part.axis in last:
                sizes.append(rest if part.within else 1)
            else:
                sizes.append(part.block if part.within else full)
            starts.append(full if part.axis in last and not part.within else 0)
        if 0 not in sizes:
            yield _from(logical, sizes, strides, starts), _from(stored, sizes, stored.strides, starts)


def _from(region: Region, sizes: list[int], strides: Shape, starts: list[int]) -> Region:
    skip = sum(start * stride for start, stride in zip(starts, strides, strict=True))
    return region.strided(tuple(sizes), strides, skip)


def check_labels(labels: str, name: str, subject: str) -> None:
    if labels and labels not in IMAGE_ORDERS and name not in ("ND", "FRACTAL_NZ"):
        raise ArgumentError(
            f"{subject} has axes {labels}, and {name} is made from NCHW or NHWC. Relabel it with view()."
        )

"""Seeded random slices, views, copies and conversions, held to NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest

from tensorbind.errors import ShapeError
from tensorbind.tensor import Tensor
from tests.tensor.arrays import assert_holds, tensor_of

DTYPES = ["uint8", "int16", "float32", "int64", "complex128", "bool", ml_dtypes.bfloat16]


@pytest.fixture
def rng():
    return np.random.default_rng(20)


def random_array(rng, shape=None, dtype=None):
    if shape is None:
        shape = rng.choice(
            [0, 1, 2, 3, 4, 6, 40], rng.integers(0, 4), p=[0.02, 0.1, 0.2, 0.2, 0.2, 0.2, 0.08]
        )
    return np.asarray(rng.integers(0, 100, shape)).astype(dtype or DTYPES[rng.integers(len(DTYPES))])


def random_key(rng, shape):
    key = []
    for size in shape[: rng.integers(len(shape) + 1)]:
        bounds = [None, None, *rng.integers(-size - 2, size + 3, 2)]
        if size and rng.random() < 0.2:
            key.append(rng.integers(-size, size))
        else:
            key.append(slice(*rng.choice(bounds, 2), rng.choice([None, 1, 2, 3, -1, -2])))
        if rng.random() < 0.1:
            key.append(None)
    return (*key, ...)


def window(rng, size, length):
    """A slice that picks `length` of `size` positions, in either direction."""
    step = rng.integers(1, (size - 1) // max(1, length - 1) + 1) if size > 1 else 1
    first = rng.integers(size - (length - 1) * step)
    last = first + (length - 1) * step
    return (
        slice(first, last + 1, step)
        if rng.random() < 0.6
        else slice(last, first - 1 if first else None, -step)
    )


def test_indexing_twice_reads_and_writes_the_same_elements(device, rng):
    for _ in range(250):
        expected = random_array(rng)
        tensor = tensor_of(expected, device)
        view, picked = tensor, expected
        for _ in range(2):
            key = random_key(rng, picked.shape)
            view, picked = view[key], picked[key]
        assert_holds(view, picked)
        assert view.is_contiguous() == picked.flags.c_contiguous
        if picked.size:
            assert view.data_ptr() - tensor.data_ptr() == picked.ctypes.data - expected.ctypes.data
        if rng.random() < 0.5:
            view.fill_zero()
            picked[...] = 0
        else:
            value = random_array(rng, picked.shape[rng.integers(picked.ndim + 1) :], picked.dtype)
            view[...] = picked[...] = value
        assert_holds(tensor, expected)


def test_inclusive_slices(device, rng):
    for _ in range(100):
        array = random_array(rng, rng.integers(1, 7, 3))
        count = rng.integers(4)
        start, end, step = (
            rng.integers(array.shape)[:count],
            rng.integers(0, 8, count),
            rng.integers(1, 4, count),
        )
        assert_holds(
            tensor_of(array, device).slice(start, end, step), array[*map(slice, start, end + 1, step)]
        )


def test_a_view_exists_exactly_when_numpy_can_reshape_without_copying(device, rng):
    outcomes = set()
    for _ in range(250):
        array = random_array(rng, rng.choice([1, 2, 4, 6], 3))
        key = random_key(rng, array.shape)
        picked, view = array[key], tensor_of(array, device)[key]
        shape = []
        for _ in range(rng.integers(4) if picked.size else 0):
            left = picked.size // math.prod(shape)
            shape.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        shape.append(picked.size // math.prod(shape))
        try:
            expected = picked.reshape(shape, copy=False)
        except ValueError:
            outcomes.add("refused")
            with pytest.raises(ShapeError, match="cross padding"):
                view.view(shape)
        else:
            outcomes.add("packed" if picked.flags.c_contiguous else "strided")
            assert_holds(view.view(shape), expected)
    assert outcomes == {"refused", "packed", "strided"}


def copy_windows(rng, target_place, source_place, rounds):
    for _ in range(rounds):
        shape = rng.choice([1, 3, 5, 40], rng.integers(1, 4), p=[0.2, 0.3, 0.3, 0.2])
        expected = random_array(rng, shape)
        target = tensor_of(expected, target_place)
        values = expected if source_place is None else random_array(rng, shape, expected.dtype)
        source = target if source_place is None else tensor_of(values, source_place)
        lengths = [size if rng.random() < 0.4 else rng.integers(1, size + 1) for size in shape]
        to, start = (tuple(map(window, [rng] * 3, shape, lengths)) for _ in range(2))
        target[to].copy_from(source[start])
        expected[to] = values[start].copy()
        assert_holds(target, expected)


def test_overlapping_copies(device, rng):
    copy_windows(rng, device, None, 150)


@pytest.mark.parametrize("source", ["cpu", "pinned", "cuda:0"])
@pytest.mark.parametrize("target", ["cpu", "pinned", "cuda:0"])
def test_strided_copies_between_places(cuda_device, rng, target, source):
    copy_windows(rng, target, source, 40)


@pytest.mark.parametrize("dtype", DTYPES)
def test_many_short_rows_that_overlap(device, rng, dtype):
    expected = random_array(rng, (9000, 5), dtype)
    tensor = tensor_of(expected, device)
    tensor[:0:-1, :3] = tensor[:-1, 1:4]
    expected[:0:-1, :3] = expected[:-1, 1:4].copy()
    assert_holds(tensor, expected)


def test_strided_copies_between_gpus(mock, rng):
    copy_windows(rng, "cuda:1", "cuda:0", 40)


def padded(array, axis, multiple):
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % multiple
    return np.pad(array, widths)


def stored_by_numpy(array, origin, name, c0):
    if name == "ND":
        return array
    if name == "FRACTAL_NZ":
        whole = padded(padded(array, -2, 16), -1, c0)
        *batch, rows, columns = whole.shape
        return np.moveaxis(whole.reshape(*batch, rows // 16, 16, columns // c0, c0), -2, -4)
    nchw = array.transpose(0, 3, 1, 2) if origin == "NHWC" else array
    if name == "NC1HWC0":
        n, c, h, w = (whole := padded(nchw, 1, c0)).shape
        return np.moveaxis(whole.reshape(n, c // c0, c0, h, w), 2, -1)
    return nchw if name == "NCHW" else nchw.transpose(0, 2, 3, 1)


def test_chains_of_format_conversions(device, rng):
    for _ in range(60):
        array = random_array(rng, [rng.integers(1, 3), *rng.choice([0, 1, 3, 16, 17, 33], 3)])
        origin = rng.choice(["", "NCHW", "NHWC"])
        tensor = tensor_of(array[:, ::-1], device, labels=str(origin))[:, ::-1]
        for name in rng.choice(["ND", "NCHW", "NHWC", "NC1HWC0", "FRACTAL_NZ"], 3):
            tensor = tensor.to_format(name)
            expected = stored_by_numpy(array, origin, name, 32 if array.itemsize == 1 else 16)
            np.testing.assert_array_equal(np.asarray(tensor.data()), expected, strict=True)
            assert (tensor.storage_format(), tensor.storage_shape()) == (name, list(expected.shape))
            assert_holds(tensor, array)


def test_index_arrays_on_the_host(rng):
    expected = random_array(rng, (5, 4), "float32")
    tensor = tensor_of(expected)
    for key in [[3, 0], expected > 50, (slice(None), [1, 1]), ([0, 1], [2, 3]), True, np.array(2)]:
        picked = tensor[key]
        assert_holds(picked, expected[key])
        picked.fill_zero()
        assert_holds(tensor, expected)
        tensor[key] = expected[key] = float(rng.integers(100))
        assert_holds(tensor, expected)
    assert isinstance(tensor[[0]], Tensor)

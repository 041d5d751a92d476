import copy
import pickle

import numpy as np
import pytest

from tensorbind.errors import ArgumentError, ShapeError, SharingError
from tensorbind.tensor import Tensor, from_dlpack
from tests.tensor.arrays import assert_holds, counting, tensor_of


@pytest.mark.parametrize(
    ("shape", "dtypes", "name", "stored"),
    [
        ([1, 18, 34], "float16 float32 int32", "FRACTAL_NZ", [1, 3, 2, 16, 16]),
        ([1, 18, 34], "int8 uint8", "FRACTAL_NZ", [1, 2, 2, 16, 32]),
        ([8, 1000], "float16", "FRACTAL_NZ", [63, 1, 16, 16]),
        ([20], "float16", "FRACTAL_NZ", [2, 1, 16, 16]),
        ([1, 65], "int4", "FRACTAL_NZ", [2, 1, 16, 64]),
        ([8, 512, 5, 5], "float16 float32 int32", "NC1HWC0", [8, 32, 5, 5, 16]),
        ([8, 512, 5, 5], "int8 uint8", "NC1HWC0", [8, 16, 5, 5, 32]),
    ],
)
def test_storage_shapes(shape, dtypes, name, stored):
    for dtype in dtypes.split():
        tensor = Tensor(shape, dtype).to_format(name)
        assert (tensor.shape(), tensor.storage_shape()) == (shape, stored)


@pytest.mark.parametrize(
    ("shape", "name", "nbytes", "positions"),
    [
        ((20, 20), "FRACTAL_NZ", 2048, {(0, 15): 15, (1, 0): 16, (16, 0): 256, (0, 16): 512, (17, 18): 786}),
        (
            (1, 20, 2, 3),
            "NC1HWC0",
            384,
            {(0, 1, 0, 0): 1, (0, 0, 1, 0): 48, (0, 16, 0, 0): 96, (0, 17, 1, 2): 177},
        ),
    ],
)
def test_elements_land_where_cann_puts_them(device, shape, name, nbytes, positions):
    for index, position in positions.items():
        tensor = Tensor(shape, "float16", device)
        tensor[index] = 1
        converted = tensor.to_format(name)
        assert converted.nbytes() == nbytes
        assert np.flatnonzero(np.asarray(converted.data())).tolist() == [position]


def test_another_block_size_round_trips_through_an_address():
    blocked = tensor_of(counting(20, 20)).to_format("FRACTAL_NZ", c0=8)
    assert blocked.storage_shape() == [3, 2, 16, 8]
    described = Tensor.from_address(
        blocked.data_ptr(), [20, 20], "float32", storage_format="FRACTAL_NZ", storage_shape=[3, 2, 16, 8]
    )
    assert_holds(described, counting(20, 20))
    described.stop_sharing()
    blocked.fill_zero()
    assert_holds(described, counting(20, 20))


def test_copying_converts_both_ways(device):
    blocked = Tensor([1, 3, 2, 2], "float32", device, origin_format="NCHW", storage_format="NC1HWC0")
    blocked.copy_from_cpu(counting(1, 3, 2, 2))
    assert np.asarray(blocked.data())[0, 0, 0, 0, :4].tolist() == [1, 5, 9, 0]
    plain = Tensor()
    plain.copy_from(blocked)
    assert (plain.storage_format(), blocked.storage_format()) == ("NCHW", "NC1HWC0")
    assert_holds(plain, counting(1, 3, 2, 2))
    assert_holds(from_dlpack(blocked.__dlpack__(copy=True)), counting(1, 3, 2, 2))
    np.testing.assert_array_equal(np.asarray(blocked), counting(1, 3, 2, 2))


def test_the_format_survives_moves_copies_and_reset(device):
    blocked = tensor_of(counting(3, 5)).to_format("FRACTAL_NZ")
    stored = blocked.data().copy()
    blocked.set_place(device)
    borrowing = Tensor([3, 5], storage_format="FRACTAL_NZ")
    borrowing.reset(stored)
    for tensor in (blocked, copy.copy(blocked), copy.deepcopy(blocked), borrowing):
        assert tensor.storage_format() == "FRACTAL_NZ"
        assert_holds(tensor, counting(3, 5))


@pytest.mark.parametrize(
    "share",
    [
        lambda t: Tensor().share_external_data(t),
        lambda t: Tensor().share_memory_with(t),
        lambda t: t.__dlpack__(),
        lambda t: np.asarray(t, copy=False),
        lambda t: t[0],
        lambda t: t.__setitem__(0, 1),
        lambda t: t.view([400]),
        lambda t: t.reshape([400]),
    ],
)
def test_sharing_refuses_a_storage_format(share):
    with pytest.raises(SharingError, match=r"stored as FRACTAL_NZ.*to_format"):
        share(Tensor([20, 20]).to_format("FRACTAL_NZ"))


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: Tensor([2, 2]).to_format("FRACTAL_Z"), ArgumentError, "not a format"),
        (lambda: Tensor([2, 2]).to_format("NC1HWC0"), ShapeError, "images of 4"),
        (lambda: Tensor([]).to_format("FRACTAL_NZ"), ShapeError, "scalar"),
        (lambda: Tensor([2, 2]).to_format("FRACTAL_NZ", c0=0), ArgumentError, "block size"),
        (lambda: Tensor([1] * 4, labels="CHWN").to_format("NHWC"), ArgumentError, "Relabel"),
        (lambda: Tensor([1] * 4, labels="CHWN", storage_format="NHWC"), ArgumentError, "Relabel"),
        (lambda: Tensor([1] * 4, origin_format="NC1HWC0"), ArgumentError, "origin format"),
        (lambda: Tensor([1] * 4, labels="NHWC", origin_format="NCHW"), ArgumentError, "agrees"),
        (lambda: Tensor(storage_format="ND"), ArgumentError, "Give the shape"),
        (lambda: Tensor([2, 2], storage_format="FRACTAL_NZ").copy_from_cpu([1]), ShapeError, "cannot take"),
    ],
)
def test_impossible_formats_are_explained(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


@pytest.mark.parametrize("options", [{"labels": "NHWC"}, {"origin_format": "NHWC"}])
def test_labels_may_come_before_the_shape(options):
    blank = Tensor(**options)
    for tensor in copy.copy(blank), pickle.loads(pickle.dumps(blank)), blank:
        tensor.copy_from_cpu(counting(1, 2, 2, 3))
        assert tensor.to_format("NCHW").storage_shape() == [1, 3, 2, 2]

"""What copying in converts or refuses, and how values are shown."""

import ml_dtypes
import numpy as np
import pytest

from tensorbind.errors import ArgumentError
from tensorbind.tensor import Tensor
from tests.tensor.arrays import assert_holds, counting, tensor_of


@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        ("float32", np.array([0.1, np.nan, np.inf])),
        ("float32", [1, 2]),
        ("float32", 3),
        ("float32", counting(3, 4).T.astype(">f4")),
        ("float32", counting(2, dtype=ml_dtypes.bfloat16)),
        ("float16", [0.1]),
        ("bfloat16", [0.1, 3e38]),
        ("int8", np.array([-128, 127])),
        ("int64", np.array([True, False])),
        ("int64", np.empty((0, 2))),
        ("bool", np.array([0, 1])),
        ("uint8", bytearray(b"ab")),
    ],
)
def test_harmless_conversions_are_made(device, dtype, data):
    tensor = Tensor(dtype=dtype, place=device)
    tensor.copy_from_cpu(data)
    assert_holds(tensor, np.asarray(data).astype(dtype))


@pytest.mark.parametrize(
    ("dtype", "data", "message"),
    [
        ("float32", np.array([255], np.uint8), "normalising"),
        ("float32", np.array([1e39]), "cannot hold"),
        ("float32", np.array([1j]), "complex128"),
        ("float32", [[1], [2, 3]], "not rectangular"),
        ("float32", ["1"], "array of numbers"),
        ("float32", None, "array of numbers"),
        ("float32", np.ma.array([1.0], mask=[True]), "mask"),
        ("float16", np.array([0.1], np.float32), "cannot hold"),
        ("float8_e4m3fn", [1000.0], "cannot hold"),
        ("int64", np.array([1.0]), "takes int64"),
        ("int64", [1.5], "cannot hold"),
        ("int64", np.array([1 << 63], np.uint64), "cannot hold"),
        ("uint8", [-1], "cannot hold"),
        ("int4", [8], "cannot hold"),
        ("bool", np.array([2]), "cannot hold"),
        ("string", [1], "Strings"),
    ],
)
def test_harmful_conversions_are_refused(dtype, data, message):
    tensor = Tensor(dtype=dtype)
    with pytest.raises(ArgumentError, match=message):
        tensor.copy_from_cpu(data)
    assert tensor.shape() == [0]


@pytest.mark.parametrize(
    ("values", "summary"),
    [
        (np.arange(6, dtype=np.float32), "mean=2.5, max=5, min=0"),
        (np.array([True, False, False, False]), "mean=0.25, max=1, min=0"),
        (np.array([256] + [1] * 255, ml_dtypes.bfloat16), "mean=1.99609, max=256, min=1"),
        (np.array([60000, 60000], np.float16), "mean=60000, max=60000, min=60000"),
        (np.array([1e308, 1e308]), "mean=1e+308, max=1e+308, min=1e+308"),
        (np.array([-(1 << 62) - 1]), "mean=-4.61169e+18, max=-4611686018427387905, min=-4611686018427387905"),
        (np.array([-8, 7], ml_dtypes.int4), "mean=-0.5, max=7, min=-8"),
        (np.array([1, np.nan, 3]), "mean=2, max=3, min=1, nan=1"),
        (np.array([np.nan]), "mean=nan, max=nan, min=nan, nan=1"),
        (np.array([np.inf, -np.inf]), "mean=nan, max=inf, min=-inf"),
        (np.array(3 + 4j), "mean=5, max=5, min=5"),
        (np.empty((0, 3)), "no elements"),
    ],
)
def test_print_info(device, capsys, values, summary):
    tensor_of(values, device, name="x").print_info()
    facts = f"name=x, shape={list(values.shape)}, dtype={values.dtype}, place={device}"
    assert capsys.readouterr().out == f"Debug TensorInfo: {facts}, {summary}\n"


def test_print_info_allocates_nothing_and_stays_on_one_line(capsys):
    Tensor([1 << 36], name="a\nb").print_info("> ")
    assert (
        capsys.readouterr().out == "> name='a\\nb', shape=[68719476736], dtype=float32, place=cpu, no data\n"
    )


def test_repr_tells_what_is_unusual():
    tensor = Tensor(name="x")
    tensor.share_external_data(counting(2, 4, dtype="int8")[:, ::2])
    tensor.set_lod([[0, 1, 2]])
    assert repr(tensor) == (
        "Tensor(name='x', shape=[2, 2], dtype=int8, place=cpu, sequences=[2], strides=[4, 2], shared, "
        "values=[[1, 3], [5, 7]])"
    )
    assert repr(Tensor([2, 2], labels="HW", storage_format="FRACTAL_NZ")) == (
        "Tensor(shape=[2, 2], dtype=float32, place=cpu, labels=HW, stored=FRACTAL_NZ[1, 1, 16, 16], no data)"
    )


def test_repr_does_not_wait_for_the_device(lazy_mock):
    tensor = tensor_of(counting(2), "cuda")
    assert repr(tensor.data()) == "Tensor(shape=[2], dtype=float32, place=cuda:0, read-only)"
    assert lazy_mock.pending()


def test_in_looks_at_elements_and_not_rows(device):
    tensor = tensor_of(counting(2, 3), device)
    assert (5 in tensor, 7 in tensor) == (True, False)

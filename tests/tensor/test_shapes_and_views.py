import gc

import numpy as np
import pytest

from tensorbind.errors import (
    ArgumentError,
    DataTypeError,
    IndexingError,
    NotReadyError,
    ShapeError,
    SharingError,
)
from tensorbind.tensor import Layout, Tensor
from tests.tensor.arrays import assert_holds, counting, tensor_of


def test_a_blank_tensor_has_no_data():
    tensor = Tensor()
    assert (tensor.shape(), tensor.dtype(), tensor.numel(), tensor.nbytes()) == ([0], "float32", 0, 0)
    for use in (tensor.data, tensor.data_ptr, tensor.fill_zero, tensor.copy_to_cpu, tensor.expand_dim):
        with pytest.raises(NotReadyError, match="no shape yet"):
            use()


def test_memory_is_allocated_on_first_use_and_zeroed(mock):
    tensor = Tensor([4, 4], "int32", "cuda")
    tensor.reshape([5, 7])
    tensor.set_layout(Layout([6], "int16"))
    assert (tensor.strides(), tensor.is_contiguous(), "no data" in repr(tensor)) == ([2], True, True)
    assert not mock.calls()["cudaMalloc"]
    assert_holds(tensor, np.zeros(6, np.int16))


def test_shape_edits_keep_the_memory(device):
    tensor = tensor_of(counting(2, 3, 4, 5), device)
    address = tensor.data_ptr()
    assert tensor.reshape([-1, 3, 2, 2, 5]) is None
    tensor.expand_dim()
    tensor.expand_dim(6)
    assert tensor.shape() == [1, 2, 3, 2, 2, 5, 1]
    tensor.squeeze()
    tensor.squeeze(5)
    assert tensor.data_ptr() == address
    assert_holds(tensor, counting(2, 3, 2, 2, 5))


def test_squeezing_the_last_axis_gives_a_scalar():
    tensor = tensor_of([2.5])
    tensor.squeeze()
    assert (tensor.shape(), tensor.numel(), tensor[()]) == ([], 1, 2.5)
    with pytest.raises(TypeError, match="no length"):
        len(tensor)


def test_strided_views_can_gain_and_lose_axes(device):
    view = tensor_of(counting(4, 6), device)[::-1, 1:4]
    view.expand_dim(1)
    view.reshape([2, 2, 1, 3])
    view.squeeze(2)
    assert_holds(view, counting(4, 6)[::-1, 1:4].reshape(2, 2, 3))


def test_labels_follow_their_axes():
    tensor = Tensor([1, 4, 5, 3], labels="NHWC")
    assert [tensor[key].layout().labels for key in (0, np.s_[:, 1:, 2], None)] == ["HWC", "NHC", ""]
    tensor.squeeze()
    assert tensor.layout().labels == "HWC"
    tensor.expand_dim(0, "N")
    assert (tensor.layout().labels, tensor.origin_format()) == ("NHWC", "NHWC")
    tensor.reshape([60])
    tensor.reshape([3, 5, 4, 1])
    assert tensor.layout().labels == ""


def test_layouts_are_values():
    layout = Layout((2, 3), np.int16)
    assert (layout.shape, layout.rank, layout.numel, layout.itemsize, layout.nbytes) == ([2, 3], 2, 6, 2, 12)
    assert {layout} == {Layout([2, 3], "int16")}
    assert layout not in (Layout([3, 2], "int16"), Layout([2, 3]), Layout([2, 3], "int16", "HW"), [2, 3])
    assert Tensor(layout).layout() == layout
    assert repr(Layout([2], labels="N")) == "Layout([2], 'float32', 'N')"


def test_a_view_outlives_its_parent(device):
    view = tensor_of(counting(4, 4), device)[1:3]
    gc.collect()
    tensor_of(np.zeros((4, 4), np.float32), device).copy_to_cpu()
    assert (view.offset(), view.strides(), view.nbytes()) == (16, [16, 4], 32)
    assert_holds(view, counting(4, 4)[1:3])


def test_views_of_a_huge_tensor_copy_nothing(mock):
    tensor = Tensor([1024, 1024], "uint8", "cuda")
    tensor.data_ptr()
    mock.reset_counts()
    assert tensor[::2, 5:].view([2, 256, 1019]).slice([1], [1]).shape() == [1, 256, 1019]
    assert not mock.calls()


def test_one_element_is_a_scalar_and_iteration_gives_rows(device):
    tensor = tensor_of(counting(2, 3), device)
    assert tensor[1, -1] == 6
    assert isinstance(tensor[1, -1], np.float32)
    assert [row.copy_to_cpu().tolist() for row in tensor] == [[1, 2, 3], [4, 5, 6]]
    assert list(Tensor()) == []


def test_views_of_read_only_memory_are_read_only():
    tensor = Tensor()
    tensor.set_data([2, 2], "uint8", b"abcd")
    view = tensor[0]
    for write in (view.fill_zero, view.mutable_data, lambda: view.copy_from_cpu([1, 2])):
        with pytest.raises(SharingError, match="read-only"):
            write()


def assign(tensor, key, value):
    tensor[key] = value


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda t: t.reshape([5]), ShapeError, "has 6 elements"),
        (lambda t: t.reshape([-1, 4]), ShapeError, "do not divide"),
        (lambda t: t.reshape([-1, -1]), ShapeError, "at most one -1"),
        (lambda t: t.reshape([2.0, 3]), ShapeError, "list of integers"),
        (lambda t: t.reshape([1] * 33), ShapeError, "more than 32 axes"),
        (lambda t: t.allocate("int8", [1 << 41]), ShapeError, "1 TiB"),
        (lambda t: t.allocate("string", [2]), DataTypeError, "Strings"),
        (lambda t: t.set_layout(Layout([2], "string")), DataTypeError, "Strings"),
        (lambda t: t.set_layout([2, 3]), ArgumentError, "not a Layout"),
        (lambda t: t.expand_dim(3), IndexingError, "from 0 to 2"),
        (lambda t: t.expand_dim(-1), IndexingError, "from 0 to 2"),
        (lambda t: t.expand_dim("0"), ArgumentError, "must be an integer"),
        (lambda t: t.expand_dim(0, "H"), ArgumentError, "different letter"),
        (lambda t: t.squeeze(1), ShapeError, "cannot be squeezed"),
        (lambda t: t.squeeze(2), IndexingError, "from 0 to 1"),
        (lambda t: t.view([4]), ShapeError, "Keep the count"),
        (lambda t: t.view([6], "HW"), ArgumentError, "1 axes"),
        (lambda t: t.view([6], "?"), ArgumentError, "labels are letters"),
        (lambda t: t.slice([0], [1, 1]), IndexingError, "equally long"),
        (lambda t: t.slice([0] * 3, [1] * 3), IndexingError, "at most 2"),
        (lambda t: t.slice([0], [1], [0]), IndexingError, "steps of 0"),
        (lambda t: t.slice([-1], [1]), IndexingError, "from -1"),
        (lambda t: t.slice([2], [3]), IndexingError, "has size 2"),
        (lambda t: t.slice(0.5, 1), ArgumentError, "must be an integer"),
        (lambda t: t.data_ptr([0, 3]), IndexingError, "no index 3"),
        (lambda t: t.data_ptr([0, 0, 0]), IndexingError, "at most 2"),
        (lambda t: t[2], IndexingError, "no index 2"),
        (lambda t: t[10**5000], IndexingError, "no index"),
        (lambda t: t[0.5], IndexingError, "not an index"),
        (lambda t: t[::0], IndexingError, "not valid"),
        (lambda t: t[..., ...], IndexingError, "one `...`"),
        (lambda t: t[[7]], IndexingError, "out of bounds|integers and slices"),
        (lambda t: t[(None,) * 31], ShapeError, "32 axes"),
        (lambda t: assign(t, 0, [1.0, 2.0]), ShapeError, "does not broadcast"),
        (lambda t: assign(t, 0, np.arange(3)), DataTypeError, "takes float32"),
        (lambda t: t[:1].copy_from(t), ShapeError, "is a view"),
        (lambda t: t[:1].set_layout(Layout([4])), ShapeError, "does not fit"),
        (lambda t: t[:, :2].reshape([4]), ShapeError, "cross padding"),
        (lambda t: t.copy_to_cpu(np.empty(6, np.float32)), ShapeError, "`out` has"),
        (lambda t: t.copy_to_cpu(np.empty((2, 3))), DataTypeError, "`out` is"),
        (lambda t: t.set_place("tpu"), ArgumentError, "not a place"),
        (lambda t: t.set_name(3), ArgumentError, "is a string"),
    ],
)
def test_misuse_is_explained_and_changes_nothing(device, misuse, error, message):
    tensor = tensor_of(counting(2, 3), device, labels="HW")
    address = tensor.data_ptr()
    with pytest.raises(error, match=message):
        misuse(tensor)
    assert (tensor.layout(), tensor.data_ptr()) == (Layout([2, 3], "float32", "HW"), address)
    assert_holds(tensor, counting(2, 3))


@pytest.mark.parametrize(("name", "count"), [("rank", 2), ("numel", 6), ("itemsize", 4), ("nbytes", 24)])
def test_a_layouts_counts_are_attributes_and_methods(name, count):
    member = getattr(Layout([2, 3]), name)
    assert member == member() == count


def test_a_lone_integer_is_a_position_on_the_first_axis():
    tensor = tensor_of(counting(3, 2))
    assert tensor.data_ptr(1) == tensor.data_ptr([1]) == tensor.data_ptr() + 8
    assert_holds(tensor.slice(0, 2, 2), counting(3, 2)[::2])

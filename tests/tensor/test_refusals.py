"""A refused call raises a TensorbindError and leaves no trace, even where it had to allocate first."""

import ctypes
import pickle

import numpy as np
import pytest

import tensorbind as tb
from tensorbind.errors import NotReadyError, OutOfMemoryError, ShapeError, SharingError, TensorbindError
from tests.support import graphs
from tests.tensor.arrays import assert_holds, counting, tensor_of

LATE_FAILURES = {
    "out": lambda t: t.copy_to_cpu(np.empty(1)),
    "address": lambda t: t.data_ptr([9]),
    "slice": lambda t: t.slice([9], [9]),
    "view": lambda t: t.view([7]),
    "format": lambda t: t.to_format("NHWC"),
    "sequences": lambda t: t.to_sequences(),
    "index": lambda t: t[9],
    "assigned index": lambda t: t.__setitem__(9, 1.0),
    "assigned value": lambda t: t.__setitem__(0, "text"),
    "assigned shape": lambda t: t.__setitem__(0, [1.0, 2.0]),
    "place": lambda t: t.mutable_data("cuda:99"),
    "export": lambda t: t.__dlpack__(stream=0),
}


@pytest.mark.parametrize("misuse", LATE_FAILURES.values(), ids=LATE_FAILURES)
def test_a_tensor_with_no_memory_stays_free_to_take_any_layout(device, misuse):
    tensor = tb.Tensor([2, 3], place=device)
    with pytest.raises(TensorbindError):
        misuse(tensor)
    tensor.reshape([5])
    tensor.copy_from_cpu(np.arange(5))
    assert (tensor.dtype(), tensor.place()) == ("int64", device)


@pytest.mark.parametrize("reshaped", [False, True])
@pytest.mark.parametrize("misuse", LATE_FAILURES.values(), ids=LATE_FAILURES)
def test_an_unfilled_input_is_not_run_as_zeros(device, misuse, reshaped):
    with graphs.predictor("(float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }", device) as predictor:
        x = predictor.get_input_handle("x")
        if reshaped:
            x.reshape([2, 3])
        with pytest.raises(TensorbindError):
            misuse(x)
        with pytest.raises(NotReadyError):
            predictor.run()
        x.copy_from_cpu(counting(2, 3))
        predictor.run()
        assert_holds(predictor.get_output_handle("y"), -counting(2, 3))


def test_a_copy_that_runs_out_of_device_memory_midway_keeps_the_old_values(mock):
    source, target = tensor_of(counting(1024, 512), "cuda")[:, ::2], tensor_of(counting(3))
    mock.set_capacity(0)
    with pytest.raises(OutOfMemoryError):
        target.copy_from(source)
    assert_holds(target, counting(3))


@pytest.mark.parametrize("take", [tb.Tensor.copy_from_cpu, tb.Tensor.share_external_data])
def test_arrays_of_too_many_axes_are_refused(take):
    tensor = tensor_of(counting(3))
    with pytest.raises(ShapeError, match="32 axes"):
        take(tensor, np.zeros((1,) * 33, np.float32))
    assert_holds(tensor, counting(3))


def test_a_broadcast_array_beyond_the_limit_is_refused():
    endless, tensor = np.broadcast_to(np.float64(0), [2**55]), tensor_of(counting(3))
    with pytest.raises(ShapeError, match="1 TiB"):
        tensor.share_external_data(endless)
    with pytest.raises(OutOfMemoryError):
        tensor.copy_from_cpu(endless)
    assert_holds(tensor, counting(3))


@pytest.mark.parametrize("objects", [np.zeros(64, object), (ctypes.py_object * 64)(*range(64))])
def test_python_objects_are_never_taken_for_bytes(objects):
    with pytest.raises(SharingError, match="bytes or numbers"):
        tb.Tensor.create_following([2], "float32", objects)
    message = pickle.dumps(tensor_of(np.arange(64)), protocol=5, buffer_callback=lambda _: False)
    with pytest.raises(SharingError, match="bytes or numbers"):
        pickle.loads(message, buffers=[objects])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: tb.Tensor.create_following([2], "float32", "a\0b"),
        lambda: tb.Tensor.from_following("a" * 5000),
        lambda: tb.Tensor().copy_from_sequences(np.array(1)),
        lambda: tb.Tensor([2]).export_data(np.zeros(2)),
        lambda: tb.Tensor(labels=np.zeros(2)),
        lambda: tb.Tensor.from_address(counting(2).ctypes.data, [0], manager=lambda: None),
        lambda: tb.Tensor.for_images(1, (2, 2), "RGB8", allocator=lambda nbytes: bytearray(nbytes)),
    ],
)
def test_odd_arguments_get_an_argument_error(misuse):
    with pytest.raises(tb.ArgumentError):
        misuse()

import copy
import ctypes
import gc
import weakref

import numpy as np
import pytest

from tensorbind.errors import ArgumentError, DataTypeError, NotReadyError, ShapeError, SharingError
from tensorbind.tensor import AddressOperation, Layout, Tensor
from tests.tensor.arrays import assert_holds, counting, tensor_of


def test_set_data_borrows_until_sharing_stops():
    buffer, tensor = counting(8), Tensor(name="x")
    tensor.set_data([2, 3], "float32", buffer)
    buffer[0] = 50
    assert (tensor.is_shared(), tensor[0, 0], tensor.name()) == (True, 50, "x")
    tensor.stop_sharing()
    address, buffer[0] = tensor.data_ptr(), 60
    tensor.stop_sharing()
    assert (tensor.is_shared(), tensor[0, 0], tensor.data_ptr()) == (False, 50, address)


def test_set_data_can_copy_and_change_the_type(device):
    buffer, tensor = counting(6, dtype="int16"), tensor_of([1.5], device)
    tensor.set_data([2, 3], "int16", buffer, copy=True)
    buffer[:] = 0
    assert (tensor.is_shared(), tensor.place()) == (False, device)
    assert_holds(tensor, counting(2, 3, dtype="int16"))


def test_sharing_stops_on_the_device_that_held_the_address(device):
    source, tensor = tensor_of(counting(4), device), Tensor()
    tensor.set_data([4], "float32", ctypes.c_void_p(source.data_ptr()), place=device)
    tensor.stop_sharing()
    source.fill_zero()
    source.copy_to_cpu()
    assert tensor.place() == device
    assert_holds(tensor, counting(4))


def test_a_borrowed_buffer_lives_as_long_as_any_view():
    buffer, tensor = counting(4), Tensor([4], "float32")
    alive = weakref.ref(buffer)
    tensor.reset(buffer)
    view = tensor[1:].data()
    del buffer, tensor
    assert alive() is not None
    del view
    assert alive() is None


def test_reset_takes_a_layout_and_never_frees():
    buffer, tensor = bytearray(16), Tensor()
    with pytest.raises(NotReadyError, match="no layout"):
        tensor.reset(buffer)
    tensor.reset(buffer, Layout([2, 2], "int16", "HW"))
    tensor[...] = -1
    assert tensor.layout().labels == "HW"
    del tensor
    assert buffer == b"\xff" * 8 + bytes(8)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda t: t.reset(bytearray(23)), SharingError, "needs 24 bytes, but the buffer has 23"),
        (lambda t: t.reset(t.data_ptr(), nbytes=8), SharingError, "needs 24 bytes"),
        (lambda t: t.reset(counting(12)[::2]), SharingError, "has gaps"),
        (lambda t: t.reset([1, 2, 3]), SharingError, "no memory to share"),
        (lambda t: t.reset(0), ArgumentError, "null"),
        (lambda t: t.reset(24), ArgumentError, "not an address"),
        (lambda t: t.set_data([2], "float32", np.zeros(2)), DataTypeError, "holds float64"),
        (lambda t: t.set_data([9], "float32", counting(8), copy=True), SharingError, "needs 36 bytes"),
        (lambda t: t.set_data([1], "string", bytes(8)), DataTypeError, "Strings"),
        (lambda t: t.set_data([2], "float32", counting(2), place="cuda"), SharingError, "is on cpu"),
        (lambda t: t.share_external_data(counting(2).astype(">f4")), SharingError, "byte order"),
        (lambda t: t.share_external_data(np.array(["a"])), SharingError, "plain arrays"),
        (lambda t: t.share_memory_with(counting(2)), ArgumentError, "not a Tensor"),
        (lambda t: t.share_memory_with(Tensor()), NotReadyError, "no shape"),
        (lambda t: t.copy_from(Tensor()), NotReadyError, "no shape"),
        (lambda t: t.copy_from(tensor_of([1, 2])), DataTypeError, "takes float32"),
    ],
)
def test_bad_memory_is_refused_and_changes_nothing(misuse, error, message):
    tensor = tensor_of(counting(2, 3))
    with pytest.raises(error, match=message):
        misuse(tensor)
    assert not tensor.is_shared()
    assert_holds(tensor, counting(2, 3))


def test_an_address_must_be_on_the_gpu_that_is_named(mock):
    host, other = counting(4), Tensor([4], place="cuda:1")
    with pytest.raises(SharingError, match="not device memory"):
        Tensor.from_address(host.ctypes.data, [4], "float32", "cuda")
    with pytest.raises(SharingError, match="is on cuda:1"):
        Tensor().set_data([4], "float32", other.data_ptr(), place="cuda:0")


def test_a_copy_ends_sharing_but_assignment_writes_through():
    buffer, tensor = counting(3), Tensor()
    tensor.share_external_data(buffer)
    tensor[0] = 9
    tensor.copy_from_cpu([0, 0, 0])
    assert (buffer.tolist(), tensor.is_shared()) == ([9, 2, 3], False)


def test_set_layout_keeps_the_address_while_the_bytes_fit(device):
    tensor = tensor_of(counting(4, 4), device)
    address = tensor.data_ptr()
    tensor.set_layout(Layout([2, 2], "int32"))
    assert_holds(tensor, counting(2, 2).view("int32"))
    tensor.set_layout(Layout([16]))
    assert tensor.data_ptr() == address
    held = tensor[...]
    tensor.set_layout(Layout([4096], "int8"))
    assert_holds(tensor, np.zeros(4096, np.int8))
    assert_holds(held, counting(16))


def test_set_layout_does_not_outgrow_borrowed_memory():
    tensor = Tensor()
    tensor.share_external_data(counting(4))
    with pytest.raises(ShapeError, match="does not fit"):
        tensor.set_layout(Layout([5]))
    assert tensor.is_shared()


def test_allocate_leaves_borrowed_memory_alone():
    buffer, tensor = counting(4), Tensor()
    tensor.share_external_data(buffer)
    tensor.allocate("float32", [4])
    assert (tensor.is_shared(), buffer[0], tensor[0]) == (False, 1, 0)


def test_shared_memory_outlives_its_source(device):
    source, tensor = Tensor([2, 3], "int32", device, labels="HW"), Tensor()
    tensor.share_memory_with(source)
    source[1] = 5
    assert (tensor.layout(), tensor.place()) == (source.layout(), device)
    del source
    assert tensor.copy_to_cpu().tolist() == [[0, 0, 0], [5, 5, 5]]


def test_host_and_device_tensors_do_not_share(cuda_device):
    with pytest.raises(SharingError, match="Use copy_from"):
        Tensor(place="cpu").share_memory_with(Tensor([2], place=cuda_device))


def test_copy_shares_and_deepcopy_does_not(device):
    tensor = Tensor([3], "int32", device, name="x")
    tensor.set_user_data("note")
    shallow, deep = copy.copy(tensor), copy.deepcopy(tensor)
    tensor[1] = 4
    assert (shallow[1], deep[1], shallow.user_data(), deep.name(), deep.place()) == (
        4,
        0,
        "note",
        "x",
        device,
    )
    assert copy.deepcopy(Tensor()).shape() == [0]


@pytest.mark.parametrize(
    ("options", "place"),
    [({}, "cuda:0"), ({"place": "cpu"}, "pinned"), ({"place": "cpu", "shape": [3]}, "cpu")],
)
def test_copy_from_a_device_inherits_what_is_unset(cuda_device, options, place):
    source, tensor = tensor_of(counting(3, dtype="int16"), cuda_device, labels="N"), Tensor(**options)
    source.set_lod([[0, 1, 3]])
    tensor.copy_from(source)
    assert (tensor.place(), tensor.is_pinned_host()) == (place, place == "pinned")
    assert (tensor.layout(), tensor.lod()) == (source.layout(), [[0, 1, 3]])
    assert_holds(tensor, counting(3, dtype="int16"))


def test_set_place_moves_the_data(cuda_device):
    tensor = tensor_of(counting(4, 4), labels="HW")[::2]
    for place in (cuda_device, "pinned", cuda_device, "cpu"):
        tensor.set_place(place)
        assert (tensor.place(), tensor.layout().labels) == (place, "HW")
    assert_holds(tensor, counting(4, 4)[::2])


def test_from_address_follows_strides_and_offset(device):
    source = tensor_of(counting(4, 6), device)
    tensor = Tensor.from_address(source.data_ptr(), [3, 2], "float32", device, strides=[8, -24], offset=28)
    assert (tensor.strides(), tensor.offset(), tensor.is_shared()) == ([8, -24], 28, True)
    assert_holds(tensor, counting(4, 6)[1::-1, 1::2].T)


def test_a_manager_frees_once_after_the_last_holder():
    memory, freed = counting(6), []
    tensor = Tensor.from_address(memory.ctypes.data, [6], "float32", manager=freed.append)
    holders = [copy.copy(tensor), tensor[2:], tensor.data(), tensor.__dlpack__(), tensor.export_data()]
    tensor.allocate("int8", [1])
    while holders:
        assert freed == []
        holders.pop()
    del tensor
    gc.collect()
    assert freed == [memory.ctypes.data]


def test_a_cann_manager_resolves_its_handle():
    memory, calls = counting(6), []

    def manager(handle, operation):
        calls.append((handle, operation))
        return memory.ctypes.data

    assert_holds(Tensor.from_address(7, [6], "float32", manager=manager), memory)
    assert calls == [(7, AddressOperation.GET_ADDRESS), (7, AddressOperation.FREE)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strides": [3, 1]}, "count bytes"),
        ({"strides": [4]}, "needs 2 strides"),
        ({"strides": [-12, 4]}, "reach before"),
        ({"strides": [1 << 50, 4]}, "1 TiB"),
        ({"offset": 4, "nbytes": 24}, "needs 28 bytes"),
        ({"owner": object()}, "only one"),
        ({"labels": "N"}, "2 axes"),
    ],
)
def test_refused_memory_is_not_freed(options, message):
    memory, freed = counting(6), []
    with pytest.raises(ArgumentError, match=message):
        Tensor.from_address(memory.ctypes.data, [2, 3], "float32", manager=freed.append, **options)
    assert freed == []


def test_an_array_is_not_an_address():
    with pytest.raises(ArgumentError, match="use set_data"):
        Tensor.from_address(counting(6), [6])


def test_a_manager_that_gives_no_address_is_refused():
    with pytest.raises(ArgumentError, match="null"):
        Tensor.from_address(7, [1], manager=lambda handle, operation: None)


def test_reset_takes_a_size_in_place_of_the_layout():
    buffer, tensor = counting(6), Tensor([2, 3], "float32")
    with pytest.raises(SharingError, match="needs 24 bytes"):
        tensor.reset(buffer.ctypes.data, 23)
    tensor.reset(buffer.ctypes.data, 24)
    assert_holds(tensor, counting(2, 3))


def test_a_typed_pointer_is_an_address():
    buffer, tensor = counting(6), Tensor()
    pointer = buffer.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    tensor.set_data([6], "float32", pointer)
    assert tensor.data_ptr() == Tensor.from_address(pointer, [6]).data_ptr() == buffer.ctypes.data


@pytest.mark.parametrize("data", [[1, 4, 2, 5, 3, 6], counting(2, 3).T])
def test_set_data_copies_what_it_could_not_borrow(device, data):
    tensor = Tensor(place=device)
    tensor.set_data([3, 2], "float32", data, copy=True)
    assert_holds(tensor, counting(2, 3).T)

"""Device memory that we lend or borrow stays in order with the other library's stream."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorbind.errors import ArgumentError, DeviceError, SharingError
from tensorbind.memory import transfer
from tensorbind.memory.cuda.allocator import trim_caches
from tensorbind.memory.cuda.stream import LEGACY_STREAM, PER_THREAD_STREAM, Fence, Stream, utility_stream
from tensorbind.memory.storage import Storage
from tensorbind.tensor import Tensor, from_dlpack
from tests.mock_cuda.foreign import (
    DLPackArray,
    InterfaceArray,
    JaxLikeArray,
    TensorFlowLikeArray,
    using_stream,
)

PRODUCERS = pytest.mark.parametrize("kind", [DLPackArray, InterfaceArray, JaxLikeArray, TensorFlowLikeArray])


def ones():
    tensor = Tensor(place="cuda", stream="new")
    tensor.copy_from_cpu(np.ones(4, np.float32))
    return tensor


def queue_read(mock, stream, tensor):
    return mock.queue_read(stream, tensor._slot.read().address, [4])


@pytest.mark.parametrize("named", [None, LEGACY_STREAM, PER_THREAD_STREAM, "own"])
def test_the_consumers_stream_waits_and_the_host_does_not(mock, named):
    tensor, stream = ones(), mock.create_stream() if named == "own" else named
    _capsule = tensor.__dlpack__(stream=stream)
    assert mock.calls()["cudaEventSynchronize"] == 0
    seen = queue_read(mock, stream or LEGACY_STREAM, tensor)
    mock.advance(stream or LEGACY_STREAM)
    assert seen.tolist() == [1] * 4


def test_stream_minus_one_orders_nothing(mock):
    ones().__dlpack__(stream=-1)
    assert (mock.calls()["cudaEventSynchronize"], mock.calls()["cudaStreamWaitEvent"]) == (0, 0)


@pytest.mark.parametrize(("place", "stream"), [("cuda", 0), ("cpu", 1), ("pinned", 1)])
def test_streams_that_dlpack_forbids_are_refused(mock, place, stream):
    with pytest.raises(BufferError, match="stream"):
        Tensor([1], place=place).__dlpack__(stream=stream)


@pytest.mark.parametrize("capsule_is_dropped", [False, True])
@pytest.mark.parametrize("named", [LEGACY_STREAM, PER_THREAD_STREAM, "own"])
def test_our_write_waits_for_the_consumers_kernels(mock, capsule_is_dropped, named):
    tensor, stream = ones(), mock.create_stream() if named == "own" else named
    capsules = [tensor.__dlpack__(stream=stream)]
    seen = queue_read(mock, stream, tensor)
    if capsule_is_dropped:
        capsules.clear()
    tensor.fill_zero()
    assert not tensor.copy_to_cpu().any()
    assert seen.tolist() == [1] * 4


@pytest.mark.parametrize("capsule_is_dropped", [False, True])
def test_the_consumer_may_destroy_its_stream_with_work_still_queued(mock, capsule_is_dropped):
    tensor, stream = ones(), mock.create_stream()
    capsules = [tensor.__dlpack__(stream=stream)]
    seen = queue_read(mock, stream, tensor)
    mock.destroy_stream(stream)
    if capsule_is_dropped:
        capsules.clear()
    tensor.fill_zero()
    assert not tensor.copy_to_cpu().any()
    assert seen.tolist() == [1] * 4


def test_a_consumers_per_thread_stream_is_awaited_from_another_thread(mock):
    tensor = ones()

    def consume():
        return tensor.__dlpack__(stream=PER_THREAD_STREAM), queue_read(mock, PER_THREAD_STREAM, tensor)

    with ThreadPoolExecutor(1) as thread:
        _capsule, seen = thread.submit(consume).result()
    tensor.fill_zero()
    assert not tensor.copy_to_cpu().any()
    assert seen.tolist() == [1] * 4


@pytest.mark.parametrize("default", [False, True])
def test_a_consumers_stream_that_cannot_be_destroyed_costs_no_wait_for_the_device(mock, default):
    like_torch = type("Stream", (), {"cuda_stream": LEGACY_STREAM if default else mock.create_stream()})()
    tensor, _holder = ones(), Tensor(place="cuda", stream=like_torch)
    capsule = tensor.__dlpack__(stream=like_torch.cuda_stream)
    seen = queue_read(mock, like_torch.cuda_stream, tensor)
    del capsule
    tensor.fill_zero()
    assert not tensor.copy_to_cpu().any()
    assert (seen.tolist(), mock.calls()["cudaDeviceSynchronize"]) == ([1] * 4, 0)


@PRODUCERS
def test_work_on_the_stream_that_was_current_at_sharing_is_awaited_after_it_is_not(mock, kind):
    array, tensor = kind(mock, [4]), Tensor(stream="new")
    with using_stream(mock.create_stream()):
        array.write(4)
        tensor.share_external_data(array)
    assert tensor.copy_to_cpu().tolist() == [4] * 4


def test_a_copy_to_another_gpu_waits_for_the_producers_latest_write(lazy_mock):
    array = DLPackArray(lazy_mock, [4], device=1)
    shared, copy = from_dlpack(array), Tensor([4], place="cuda:0")
    array.write(6)
    copy.copy_from(shared)
    assert copy.copy_to_cpu().tolist() == [6] * 4


def test_a_producer_that_takes_no_stream_is_taken_to_order_the_default_one(mock):
    class OnlyTheDefaultStream(DLPackArray):
        def _order(self, stream):
            if stream is not None:
                raise ValueError("stream must be None")
            super()._order(None)

    array = OnlyTheDefaultStream(mock, [4])
    array.write(5)
    assert from_dlpack(array).copy_to_cpu().tolist() == [5] * 4


@pytest.mark.parametrize("is_bare", [False, True])
def test_an_allocators_buffer_is_not_used_under_its_last_users_kernels(lazy_mock, is_bare):
    recycled = DLPackArray(lazy_mock, [1024], "uint8")
    with using_stream(1 if is_bare else recycled.stream):
        recycled.write(7)
    given = recycled.__dlpack__(stream=-1, max_version=(1, 0)) if is_bare else recycled
    tensor = Tensor.for_images(1, (2, 2), "RGB8", allocator=lambda nbytes, alignment: given)
    tensor.copy_from_cpu(np.ones(tensor.shape(), np.uint8))
    assert (tensor.copy_to_cpu() == 1).all()
    assert recycled.read()[0] == 1


def test_the_consumer_sees_our_later_write(mock):
    tensor, stream = ones(), mock.create_stream()
    _capsule = tensor.__dlpack__(stream=stream)
    tensor.fill_zero()
    seen = queue_read(mock, stream, tensor)
    mock.advance(stream)
    assert seen.tolist() == [0] * 4


def test_lent_memory_is_not_recycled_under_the_consumers_kernels(mock):
    tensor, stream = ones(), mock.create_stream()
    capsule, address = tensor.__dlpack__(stream=stream), tensor._slot.read().address
    seen = queue_read(mock, stream, tensor)
    del tensor, capsule
    assert Tensor([4], place="cuda").data_ptr() == address
    assert seen.tolist() == [1] * 4


def test_the_cuda_array_interface_is_ready_and_assumes_the_default_stream(mock):
    tensor = ones()
    interface = tensor.__cuda_array_interface__
    assert mock.array(interface["data"][0], interface["shape"], interface["typestr"]).tolist() == [1] * 4
    seen = queue_read(mock, LEGACY_STREAM, tensor)
    tensor.fill_zero()
    assert seen.tolist() == [1] * 4


def test_memory_once_described_stays_valid_while_its_tensor_lives(mock):
    tensor = ones()
    address = tensor.__cuda_array_interface__["data"][0]
    for size in (5, 6, 7):
        tensor.copy_from_cpu(np.zeros(size))
        assert tensor.__cuda_array_interface__["shape"] == (size,)
    assert mock.array(address, [4], np.float32).tolist() == [1] * 4


@PRODUCERS
def test_every_read_waits_for_the_producers_latest_write(mock, kind):
    array, tensor = kind(mock, [4]), Tensor()
    tensor.share_external_data(array)
    for value in (1, 2):
        array.write(value)
        assert tensor.copy_to_cpu().tolist() == [value] * 4
    array.write(3)
    assert mock.array(tensor.data_ptr(), [4], np.float32).tolist() == [3] * 4


@PRODUCERS
def test_the_producer_sees_our_write_and_cannot_overtake_our_read(mock, kind):
    array, shared, copied = kind(mock, [4]), Tensor(), Tensor()
    shared.share_external_data(array)
    shared[...] = 5
    assert array.read().tolist() == [5] * 4
    copied.copy_from(shared)
    array.write(6)
    array.read()
    assert copied.copy_to_cpu().tolist() == [5] * 4


@PRODUCERS
def test_a_copy_stays_on_the_device_and_outlives_its_source(mock, kind):
    array, tensor = kind(mock, [4], device=1), Tensor(place="cuda:1")
    array.write(7)
    mock.reset_counts()
    tensor.copy_from_cpu(array)
    assert dict(mock.copied()) == {"d2d": 16}
    del array
    assert tensor.copy_to_cpu().tolist() == [7] * 4


@PRODUCERS
def test_a_copy_to_another_gpu_waits_for_the_producer(mock, kind):
    array, tensor = kind(mock, [4], device=1), Tensor(place="cuda:0")
    array.write(7)
    tensor.copy_from_cpu(array)
    assert tensor.copy_to_cpu().tolist() == [7] * 4


def test_a_read_only_view_is_offered_in_a_form_that_pytorch_accepts(mock):
    assert ones().data().__cuda_array_interface__["data"][1] is False


def test_a_bare_capsule_is_taken_to_be_on_the_default_stream(mock):
    array = DLPackArray(mock, [4])
    array.write(8)
    assert from_dlpack(array.__dlpack__()).copy_to_cpu().tolist() == [8] * 4


def test_an_interface_over_host_memory_is_refused(mock):
    array, host = InterfaceArray(mock, [4]), np.zeros(4, np.float32)
    array.address, address = host.ctypes.data, array.address
    with pytest.raises(SharingError, match="host memory"):
        Tensor().share_external_data(array)
    array.address = address


def test_streams_of_other_libraries_are_accepted_or_explained(mock):
    handle = mock.create_stream(1)
    like_torch = type("Stream", (), {"cuda_stream": handle, "device_index": 1})()
    like_cupy = type("Stream", (), {"ptr": handle, "device_id": 1})()
    for stream in (handle, like_torch, like_cupy):
        assert Tensor(place="cuda:1", stream=stream).stream().handle == handle
    with pytest.raises(DeviceError, match="belongs to cuda:1"):
        Tensor(place="cuda:0", stream=like_torch)
    for stream in (3, -1, "fast", 1.0):
        with pytest.raises(ArgumentError, match="not a CUDA stream"):
            Tensor(place="cuda", stream=stream)


def record_other_events():
    """Events that were given up too early are recorded anew, on an idle stream."""
    return [Fence(utility_stream(0)) for _ in range(8)]


@pytest.mark.parametrize("lent", [False, True])
def test_a_block_that_dies_in_a_cycle_keeps_its_fences(mock, lent):
    utility_stream(0)
    holder = [Tensor([4], place="cuda", stream="new")]
    holder[0].fill_zero()
    if lent:
        holder[0].__cuda_array_interface__  # noqa: B018
        queue_read(mock, LEGACY_STREAM, holder[0])
    holder.append(holder)
    del holder
    gc.collect()
    _held = record_other_events()
    trim_caches()
    assert mock.pending() == 0


def test_foreign_memory_that_dies_in_a_cycle_outlasts_our_work(mock):
    array = InterfaceArray(mock, [4])
    address = array.address
    array.storage = Storage.borrow(array.address, 16, array.place, array)
    transfer.fill_zero(array.storage, 0, 16, None)
    del array
    gc.collect()
    assert mock.array(address, [4], np.float32).tolist() == [99] * 4


def test_the_cuda_array_interface_waits_for_work_on_another_stream(mock):
    tensor, stream = ones(), Stream.create(0)
    mock.advance()
    storage = tensor._slot.region.storage
    stream.claim(storage)
    mock.queue_write(stream.handle, storage.address, np.full(4, 5, np.float32))
    stream.mark([], storage)
    address = tensor.__cuda_array_interface__["data"][0]
    assert mock.array(address, [4], np.float32).tolist() == [5] * 4

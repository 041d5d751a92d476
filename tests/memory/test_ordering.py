"""Each wait in `memory/` has a test here that fails without it. See Note [Ordering]."""

import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorbind.errors import DeviceError
from tensorbind.memory import transfer
from tensorbind.memory.cuda.allocator import trim_caches
from tensorbind.memory.cuda.context import driver
from tensorbind.memory.cuda.stream import PER_THREAD_STREAM, Stream
from tensorbind.memory.storage import Storage
from tensorbind.place import PINNED, Place
from tensorbind.tensor import Tensor, calc_requirements
from tests.support.interrupts import at_every_point

GPU = Place("cuda")
ONES = np.ones((4, 4), np.uint8)
WHOLE_OR_STRIDED = pytest.mark.parametrize("key", [np.s_[:], np.s_[:, ::2]], ids=["whole", "strided"])


def filled(place="cuda", value=1):
    """A tensor with a stream of its own, on which the upload is still queued."""
    tensor = Tensor(place=place, stream="new")
    tensor.copy_from_cpu(ONES * value)
    return tensor


def overtake(mock, tensor):
    mock.advance(tensor.stream().handle)


def test_an_upload_is_queued_and_its_source_is_free_at_once(lazy_mock):
    tensor, values = Tensor(place="cuda"), ONES.copy()
    tensor.copy_from_cpu(values)
    values[...] = 9
    assert (lazy_mock.calls()["cudaEventSynchronize"], lazy_mock.pending()) == (0, 1)
    assert (tensor.copy_to_cpu() == 1).all()


@WHOLE_OR_STRIDED
@pytest.mark.parametrize("place", ["cuda:0", "cuda:1", "pinned", "cpu"])
def test_a_reader_waits_for_the_writer_on_another_stream(mock, key, place):
    source, target = filled(), Tensor(place=place, stream="new")
    target.copy_from(source[key])
    assert (target.copy_to_cpu() == 1).all()


@WHOLE_OR_STRIDED
@pytest.mark.parametrize("write", [Tensor.fill_zero, lambda t: t.copy_from_cpu(np.zeros(t.shape(), "u1"))])
def test_a_writer_waits_for_the_reader_on_another_stream(mock, key, write):
    source, target = filled(), Tensor(place="cuda", stream="new")
    target.copy_from(source[key])
    write(source[key])
    overtake(mock, source)
    assert (target.copy_to_cpu() == 1).all()


@pytest.mark.parametrize(
    "write",
    [
        Tensor.fill_zero,
        lambda t: t.copy_from_cpu(ONES * 0),
        lambda t: t.mutable_data().fill(0),
        lambda t: transfer.copy_bytes(
            t._slot.read().storage, 0, filled("cpu", 0)._slot.read().storage, 0, 16, None
        ),
    ],
)
def test_the_host_waits_before_it_overwrites_pinned_memory(lazy_mock, write):
    source, target = filled("pinned"), Tensor(place="cuda")
    target.copy_from(source)
    assert lazy_mock.pending()
    write(source)
    assert (target.copy_to_cpu() == 1).all()


@pytest.mark.parametrize(
    "read",
    [
        lambda t, _: t.data(),
        lambda t, _: np.asarray(t),
        lambda t, _: np.from_dlpack(t),
        lambda t, mock: mock.array(t.data_ptr(), [16]),
        lambda t, mock: mock.array(t.export_data().address, [16]),
    ],
)
def test_the_host_waits_before_it_reads_pinned_memory(lazy_mock, read):
    target = Tensor(place="pinned")
    target.copy_from(filled())
    assert lazy_mock.pending()
    assert (read(target, lazy_mock) == 1).all()


def test_a_held_view_of_pinned_memory_is_never_behind_or_ahead(mock):
    pinned, device = filled("pinned", 0), filled()
    view = pinned.mutable_data()
    pinned.copy_from(device)
    assert (view == 1).all()
    device.copy_from(pinned)
    view[...] = 2
    assert (device.copy_to_cpu() == 1).all()


def test_raw_ranges_wait_on_both_sides(mock):
    device, pinned, host = (Storage.allocate(16, place) for place in (GPU, PINNED, Place()))
    one, other = Stream.create(0), Stream.create(0)
    transfer.copy_bytes(device, 0, filled()._slot.read().storage, 0, 16, one)
    transfer.fill_zero(device, 8, 8, other)
    mock.advance(other.handle)
    transfer.copy_bytes(pinned, 0, device, 0, 16, one)
    transfer.copy_bytes(host, 0, pinned, 0, 16, None)
    assert host.as_bytes().tolist() == [1] * 8 + [0] * 8


def test_a_recycled_block_waits_for_its_last_reader(mock):
    source, target = filled(), Tensor(place="cuda", stream="new")
    target.copy_from(source)
    _kept_from_reuse, address = source.stream(), source._slot.read().address
    del source
    successor = filled(value=2)
    assert successor._slot.read().address == address
    overtake(mock, successor)
    assert (target.copy_to_cpu() == 1).all()


def test_an_aligned_block_waits_for_its_last_writer(mock):
    stream = filled().stream()
    aligned = Storage.allocate_aligned(16, GPU, 256)
    assert {fence.stream for fence in aligned.fences} == {stream.key}
    aligned.wait()
    assert not mock.pending()


def test_an_allocators_buffer_is_idle_before_it_is_used(mock):
    arena = filled()
    tensor = Tensor.from_requirements(calc_requirements([16], "uint8", None, 1, 1), lambda *_: arena)
    overtake(mock, arena)
    assert not tensor.copy_to_cpu().any()


def test_a_failed_transfer_raises_only_once_its_other_chunks_are_over(mock, monkeypatch):
    tensor = Tensor([2 * transfer.CHUNK_BYTES], "uint8", "cuda")
    first, raised, over = tensor.data_ptr(), threading.Event(), []

    second_began = threading.Event()

    def copy(device, stream, target, source, nbytes):
        if target == first:
            second_began.wait(30)
            raise DeviceError("The first chunk failed.")
        second_began.set()
        raised.wait(0.2)
        over.append(target)

    monkeypatch.setattr(driver(), "copy", copy)
    with pytest.raises(DeviceError, match="first chunk"):
        tensor.copy_from_cpu(np.zeros(tensor.shape(), np.uint8))
    finished = len(over)
    raised.set()
    assert finished == 1


def test_cached_memory_is_not_freed_under_another_gpus_copy(lazy_mock):
    source, target = filled("cuda:0"), Tensor([4, 4], "uint8", "cuda:1")
    target.copy_from(source)
    del source
    trim_caches()
    assert_array_equal(target.copy_to_cpu(), ONES)


def test_an_interrupted_transfer_leaves_no_work_without_a_fence(mock, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 8)

    def check(tensor):
        other = tensor[...]
        other._slot.stream = Stream.create(0)
        other.copy_from_cpu(3 * ONES)
        overtake(mock, other)
        mock.advance()
        assert_array_equal(tensor.copy_to_cpu(), 3 * ONES)

    at_every_point(filled, lambda tensor: tensor.copy_from_cpu(2 * ONES), check)


def test_synchronize_waits_for_its_stream(mock):
    filled().stream().synchronize()
    assert not mock.pending()


def test_staging_memory_is_bounded_and_not_overwritten_in_flight(lazy_mock):
    tensors = [filled(value=value) for value in range(30)]
    assert lazy_mock.calls()["cudaHostAlloc"] == 8
    assert [tensor[0, 0] for tensor in reversed(tensors)] == list(reversed(range(30)))


def test_a_download_does_not_overwrite_staging_in_flight(mock):
    first = filled(value=50)
    first.data_ptr()
    uploads = [filled(value=value) for value in range(8)]
    assert first[0, 0] == 50
    assert [tensor[0, 0] for tensor in uploads] == list(range(8))


@pytest.mark.parametrize("stream", [None, PER_THREAD_STREAM])
def test_large_transfers_arrive_whole(cuda_device, stream):
    values = np.random.default_rng(1).integers(0, 255, 2 * transfer.CHUNK_BYTES + 5, np.uint8)
    tensor = Tensor(place=cuda_device, stream=stream)
    tensor.copy_from_cpu(values)
    assert np.array_equal(tensor.copy_to_cpu(), values)


def test_the_per_thread_stream_is_another_stream_on_each_thread(mock):
    tensor = Tensor(place="cuda", stream=PER_THREAD_STREAM)
    writer = threading.Thread(target=tensor.copy_from_cpu, args=(ONES,))
    writer.start()
    writer.join()
    assert (tensor.copy_to_cpu() == 1).all()


def test_nothing_waits_for_unrelated_work(lazy_mock):
    bystander = filled()
    filled().copy_to_cpu()
    assert lazy_mock.pending() == 1
    assert bystander[0, 0] == 1


def test_fences_and_events_do_not_pile_up(mock):
    tensor, other = filled(), filled()
    for _ in range(200):
        tensor.copy_from(other)
        other.fill_zero()
    assert len(tensor._slot.read().storage.fences) == 1
    assert mock.calls()["cudaEventCreateWithFlags"] < 10


def test_work_on_the_tensors_stream_is_in_order(mock):
    tensor = Tensor([4], "uint8", "cuda")
    address, stream = tensor.data_ptr(), tensor.stream()
    mock.queue_write(stream.__cuda_stream__()[1], address, np.full(4, 3, np.uint8))
    assert tensor.copy_to_cpu().tolist() == [3] * 4


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_adopted_memory_is_released_after_its_queued_work(mock, in_a_cycle):
    address, stream = mock.allocate(16), Stream.create(0)
    holder = [Storage.adopt(address, 16, GPU, lambda: mock.free(address))]
    transfer.fill_zero(holder[0], 0, 16, stream)
    if in_a_cycle:
        holder.append(holder)
    del holder
    if in_a_cycle:
        gc.collect()
    assert (mock.calls()["cudaFree"], mock.pending()) == (1, 0)


def test_borrowed_memory_is_kept_until_its_queued_work_is_done(mock):
    storage = Storage.borrow(mock.allocate(16), 16, GPU, None)
    transfer.fill_zero(storage, 0, 16, None)
    del storage
    assert not mock.pending()

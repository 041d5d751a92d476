import os
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pytest

from tensorbind.dtypes import DataType
from tensorbind.errors import ArgumentError, DeviceError, DeviceOutOfMemoryError
from tensorbind.memory.cuda.allocator import allocator_for, trim_caches
from tensorbind.memory.cuda.context import driver
from tensorbind.memory.ipc import open_ipc
from tensorbind.memory.storage import Storage
from tensorbind.place import CPU, Place
from tensorbind.tensor import Tensor
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.standalone import StandaloneSlot

GPU = Place("cuda")


def test_a_steady_loop_stops_allocating(mock):
    for size in range(9000, 10000, 100):
        tensor = Tensor([size], "uint8", "cuda")
        tensor.copy_to_cpu()
        del tensor
    assert (mock.calls()["cudaMalloc"], mock.calls()["cudaHostAlloc"]) == (1, 1)


def test_the_cache_is_emptied_before_memory_runs_out(mock):
    before = mock.used_bytes()
    mock.set_capacity(before + 10_000)
    Tensor([8000], "uint8", "cuda").fill_zero()
    held = Storage.allocate(6000, GPU)
    assert mock.used_bytes() - before == held.capacity
    assert not mock.pending()


def test_running_out_says_how_much_and_loses_nothing(mock):
    tensor = Tensor(place="cuda")
    tensor.copy_from_cpu([1, 2])
    mock.set_capacity(mock.used_bytes() + 10_000)
    held = allocator_for(GPU).reserved
    with pytest.raises(DeviceOutOfMemoryError, match=f"16,384 bytes.*already hold {held:,}"):
        tensor.copy_from_cpu(np.zeros(2048, int))
    assert tensor.copy_to_cpu().tolist() == [1, 2]


def test_trimming_frees_only_what_nobody_holds(mock):
    before = mock.used_bytes()
    held = Storage.allocate(512, GPU)
    Storage.allocate(1024, GPU)
    assert (trim_caches(), mock.used_bytes() - before) == (1024, held.capacity)


def test_threads_never_share_a_block(cuda_device):
    wrong = []

    def work(value):
        for _ in range(40):
            tensor = Tensor(place=cuda_device, stream="new")
            tensor.copy_from_cpu([value] * 8)
            wrong.extend(set(tensor[::2].copy_to_cpu()) - {value})

    threads = [threading.Thread(target=work, args=(value,)) for value in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == []


@pytest.mark.parametrize(
    "hold", [lambda r: r, lambda r: r.read_only().view()[1:], lambda r: r.view()[1:], StandaloneSlot.over]
)
def test_a_buffer_is_reused_only_when_nothing_holds_it(hold):
    buffers = BufferPool(DataType.FLOAT32, CPU, Counter())
    region = buffers.take((4,))
    region.host()
    address, held = region.address, hold(region)
    del region
    assert buffers.take((4,)).address != address
    del held
    assert buffers.take((2,)).address == address
    assert buffers.shrink() == 32


def test_another_processs_memory_is_unmapped_with_its_last_holder(mock):
    address = mock.allocate(64)
    storage = open_ipc(mock.export_ipc(address), 0)
    assert (storage.address, storage.capacity, mock.calls()["cudaIpcCloseMemHandle"]) == (address, 64, 0)
    del storage
    assert mock.calls()["cudaIpcCloseMemHandle"] == 1
    with pytest.raises(ArgumentError, match="64 bytes"):
        open_ipc(b"short", 0)
    with pytest.raises(DeviceError, match="invalid"):
        open_ipc(bytes(64), 0)


def test_a_gpu_that_does_not_exist_is_named(mock):
    with pytest.raises(DeviceError, match=r"cuda:2 does not exist.*cuda:0 to cuda:1"):
        Tensor([1], place="cuda:2").data()


def test_cuda_refuses_a_forked_child(mock, monkeypatch):
    monkeypatch.setattr(driver().process, "forked", True)
    with pytest.raises(DeviceError, match="spawn"):
        Tensor([1], place="cuda").data()


def test_with_no_gpu_the_real_driver_says_what_to_do():
    program = "from tensorbind.tensor import Tensor; Tensor([1], place='cuda').data()"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "DeviceError: No usable GPU was found" in result.stderr

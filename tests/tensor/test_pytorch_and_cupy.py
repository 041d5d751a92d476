import importlib

import numpy as np
import pytest

from tensorbind.errors import SharingError
from tensorbind.tensor import Tensor, from_dlpack
from tests.tensor.arrays import assert_holds, counting, tensor_of


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@pytest.fixture
def cupy():
    return importlib.import_module("cupy")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "bfloat16", "float8_e4m3fn", "complex64"])
def test_pytorch_and_back_without_a_copy(torch, dtype):
    original = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype)).T[1:]
    tensor = from_dlpack(original)
    back = torch.from_dlpack(tensor)
    assert (tensor.dtype(), tensor.shape()) == (dtype, [3, 3])
    assert (back.dtype, back.data_ptr(), back.stride()) == (original.dtype, original.data_ptr(), (1, 4))
    assert tensor.copy_to_cpu().tolist() == original.tolist()


@pytest.mark.slow
def test_pytorch_writes_into_a_tensor_and_keeps_it_alive(torch):
    tensor = Tensor([2, 2], "float32")
    column = torch.from_dlpack(tensor[:, 1])
    column += 3
    assert tensor.copy_to_cpu().tolist() == [[0, 3], [0, 3]]
    del tensor
    assert column.tolist() == [3, 3]


@pytest.mark.slow
def test_pytorch_survives_a_reversed_view(torch):
    reversed_view = tensor_of(counting(3))[::-1]
    with pytest.raises(BufferError, match="backwards"):
        torch.from_dlpack(reversed_view)
    assert torch.from_dlpack(reversed_view, copy=True).tolist() == [3, 2, 1]


@pytest.mark.slow
def test_pytorch_tensors_are_copied_in(torch):
    tensor = Tensor(dtype="float32")
    tensor.copy_from_cpu(torch.tensor([1.5, 2], dtype=torch.bfloat16))
    assert tensor.copy_to_cpu().tolist() == [1.5, 2]
    tensor.copy_from_sequences([torch.ones(2), torch.zeros(1)])
    assert (tensor.copy_to_cpu().tolist(), tensor.lod()) == ([1, 1, 0], [[0, 2, 3]])


@pytest.mark.slow
def test_a_tensor_that_needs_gradients_is_not_shared(torch):
    with pytest.raises(SharingError, match="detach"):
        from_dlpack(torch.ones(2, requires_grad=True))


@pytest.mark.card
@pytest.mark.parametrize("route", ["from_dlpack", "asarray"])
def test_cupy_reads_and_writes_our_memory(cupy, route):
    tensor = tensor_of(counting(64, 64), "cuda", stream="new")
    array = getattr(cupy, route)(tensor[:, ::2])
    array *= 2
    assert array.data.ptr == tensor.data_ptr()
    assert_holds(tensor[:, ::2], 2 * counting(64, 64)[:, ::2])


@pytest.mark.card
def test_our_reads_wait_for_cupys_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.zeros(1 << 24, np.float32)
        tensor = from_dlpack(array)
        for _ in range(200):
            array += 1
        assert (tensor.copy_to_cpu() == 200).all()

"""Strided work on a GPU is one call, stays on the device, and is done by a kernel that is right."""

import shutil
import subprocess

import numpy as np
import pytest

from tensorbind.memory.cuda import kernel
from tensorbind.memory.cuda.context import driver
from tensorbind.tensor import Tensor
from tests.memory import ptx
from tests.tensor.arrays import assert_holds, counting, tensor_of

WORK = {
    "cudaMemcpyAsync": "copy",
    "cudaMemsetAsync": "fill_zero",
    "cudaMemcpy2DAsync": "copy_rows",
    "cudaMemset2DAsync": "copy_rows",
    "cuLaunchKernel": "copy_strided",
}


def work_of(mock):
    return {WORK[name]: count for name, count in mock.calls().items() if name in WORK}


@pytest.mark.parametrize(
    ("key", "copy", "fill"),
    [
        (np.s_[2:5], "copy", "fill_zero"),
        (np.s_[::-1, ::-1, ::-1], "copy", "fill_zero"),
        (np.s_[:, :, :40], "copy_rows", "copy_rows"),
        (np.s_[::2], "copy_rows", "copy_rows"),
        (np.s_[:, :, :2], "copy_strided", "copy_strided"),
        (np.s_[::3, 1:7, ::2], "copy_strided", "copy_strided"),
    ],
)
def test_one_call_whatever_the_number_of_rows(mock, key, copy, fill):
    values, expected = counting(100, 10, 64), np.zeros((100, 10, 64), np.float32)
    source, target = tensor_of(values, "cuda"), tensor_of(expected, "cuda")
    mock.reset_counts()
    target[key] = source[key]
    assert work_of(mock) == {copy: 1}
    assert mock.copied() == ({} if copy == "copy_strided" else {"d2d": values[key].nbytes})
    mock.reset_counts()
    source[key].fill_zero()
    assert (work_of(mock), mock.calls()["cudaEventSynchronize"]) == ({fill: 1}, 0)
    expected[key] = values[key]
    assert_holds(target, expected)
    assert_holds(source, values - expected)


def test_only_the_elements_cross_the_bus(mock):
    tensor = Tensor([1000, 1000], "float32", "cuda")
    tensor[:, ::2] = 1
    assert tensor[:, 4].copy_to_cpu().sum() == 1000
    assert (mock.copied()["h2d"], mock.copied()["d2h"]) == (4, 4000)


def test_a_format_conversion_is_a_few_calls_on_the_device(mock):
    tensor = tensor_of(counting(3, 100, 100), "cuda")
    mock.reset_counts()
    tensor.to_format("FRACTAL_NZ")
    assert work_of(mock) == {"fill_zero": 1, "copy_strided": 4}
    assert not mock.copied()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64", "complex128"])
def test_the_kernels_own_instructions_copy_and_fill(mock, monkeypatch, dtype):
    words = []

    def interpreted(device, stream, target, source, walk):
        words.append(walk.word)
        mock.advance()
        on_host = [address and mock.array(address, [1]).ctypes.data for address in (target, source)]
        ptx.launch(kernel.PTX, kernel.argument(*on_host, walk), blocks=2, threads=3)

    monkeypatch.setattr(driver(), "copy_strided", interpreted)
    values = (
        np.random.default_rng(2)
        .integers(1, 64, 60 * np.dtype(dtype).itemsize, np.uint8)
        .view(dtype)
        .reshape(3, 4, 5)
    )
    expected = values.copy()
    source, target = tensor_of(values, "cuda"), tensor_of(values, "cuda")
    target[:2, ::-1, 1:4] = source[::-2, :, ::2]
    target[2, 1:, ::4].fill_zero()
    expected[:2, ::-1, 1:4] = values[::-2, :, ::2]
    expected[2, 1:, ::4] = 0
    assert_holds(target, expected)
    assert words == [values.itemsize] * 2


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_the_kernel_assembles(tmp_path, architecture):
    assembler = shutil.which("ptxas")
    assert assembler, "This test needs ptxas, from the CUDA toolkit, on the PATH."
    (tmp_path / "walk.ptx").write_text(kernel.PTX)
    command = [assembler, f"-arch={architecture}", "--warning-as-error", "walk.ptx", "-o", "walk.cubin"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert kernel.NAME in (tmp_path / "walk.cubin").read_bytes()

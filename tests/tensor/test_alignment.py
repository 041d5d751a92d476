import dataclasses

import numpy as np
import pytest

from tensorbind.errors import ArgumentError, OutOfMemoryError, ShapeError, SharingError
from tensorbind.tensor import Layout, Tensor, calc_requirements
from tests.tensor.arrays import assert_holds, counting

IMAGE = calc_requirements([10, 10, 3], "uint8", "HWC")


@pytest.mark.parametrize(
    ("arguments", "shape", "strides", "nbytes"),
    [
        (([53, 4, 16, 17], "uint8", "NCHW"), None, [2048, 512, 32, 1], 108544),
        (([53, 17, 16, 3], "uint8", "NHWC"), None, [1088, 64, 3, 1], 57856),
        (([4, 16, 17], "uint8", "CHW"), None, [512, 32, 1], 2048),
        (([17, 16, 3], "uint8", "HWC"), None, [64, 3, 1], 1536),
        (([10, 10, 3], "uint8", "HWC"), None, [32, 3, 1], 512),
        ((5, (163, 117), "RGBA8", 1, 32), [5, 117, 163, 4], [76284, 652, 4, 1], 381440),
        ((5, (173, 79), "2F16p", 1, 32), [5, 2, 79, 173], [54668, 27334, 346, 2], 273344),
        (([37, 11, 3], "uint8", None, 1), None, [33, 3, 1], 1536),
        ((2, (37, 7), "RGB8", 1), [2, 7, 37, 3], [777, 111, 3, 1], 2048),
        (([1, 23, 65, 3], "uint8", "NHWC", 1), None, [4485, 195, 3, 1], 4608),
        (([5, 23, 65, 3], "int8", None, 1), None, [4485, 195, 3, 1], 22528),
        ((53, (32, 16), "RGBA8p"), [53, 4, 16, 32], [2048, 512, 32, 1], 108544),
        ((14, (64, 18), "RGB8"), [14, 18, 64, 3], [3456, 192, 3, 1], 48640),
        ((5, (32, 16), "RGBA8"), [5, 16, 32, 4], [2048, 128, 4, 1], 10240),
        ((2, (38, 7), "RGB8p"), [2, 3, 7, 38], [1344, 448, 64, 1], 3072),
        (([3, 11], "int16"), None, [32, 2], 512),
        (([32, 4], "float32", "WC"), None, [16, 4], 512),
        (([7, 3, 33, 11], "complex64", "NCHW"), None, [9504, 3168, 96, 8], 66560),
        (([480, 640, 3], "uint8"), None, [20480, 32, 1], 9830400),
    ],
)
def test_requirements_match_cvcuda(arguments, shape, strides, nbytes):
    found = calc_requirements(*arguments)
    assert (found.shape, found.strides, found.nbytes) == (shape or arguments[0], strides, nbytes)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("Y8", Layout([2, 4, 6, 1], "uint8", "NHWC")),
        ("S16", Layout([2, 4, 6, 1], "int16", "NHWC")),
        ("2F32", Layout([2, 4, 6, 2], "float32", "NHWC")),
        ("BGRf16p", Layout([2, 3, 4, 6], "float16", "NCHW")),
    ],
)
def test_image_formats(device, name, layout):
    images = Tensor.for_images(2, (6, 4), name, place=device, name="frames")
    assert (images.layout(), images.place(), images.name()) == (layout, device, "frames")
    assert not images.copy_to_cpu().any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([2, 2], "uint8", None, 3), "power of two"),
        (([2, 2], "uint8", None, 0, -4), "power of two"),
        (([2, 2], "uint8", None, 1 << 30), "up to 2 MiB"),
        (([1 << 30, 2], "uint8", None, 1 << 20), "1 TiB"),
        (([], "uint8"), "scalar"),
        (([2, 2], "uint8", "HWC"), "2 axes"),
        (([2, 2], None), "not an element type"),
        (([2], "string"), "Strings"),
        ((1, (4, 4), "NV12"), "not an image format"),
        ((1, (4, 4)), "not an image format"),
        ((-1, (4, 4), "RGB8"), "0 or more"),
        ((1, (4,), "RGB8"), "width, height"),
    ],
)
def test_impossible_requirements_are_explained(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        calc_requirements(*arguments)


@pytest.mark.parametrize(
    ("shape", "labels", "strides"),
    [
        ([1, 10, 10, 3], "XHWC", [320, 32, 3, 1]),
        ([10, 10, 3, 1], "HWCX", [32, 3, 1, 1]),
        ([10, 1, 10, 3], "HXWC", [32, 32, 3, 1]),
        ([10, 2, 5, 3], "HABC", [32, 15, 3, 1]),
        ([2, 5, 10, 3], "ABWC", [160, 32, 3, 1]),
        ([10, 30], "HW", [32, 1]),
    ],
)
def test_views_respect_row_padding(device, shape, labels, strides):
    tensor = Tensor.from_requirements(IMAGE, place=device)
    view = tensor.view(shape, labels)
    tensor.copy_from_cpu(counting(10, 10, 3, dtype="uint8"))
    assert (view.strides(), view.layout().labels) == (strides, labels)
    assert_holds(view, counting(*shape, dtype="uint8"))


@pytest.mark.parametrize("row_align", [0, -32, 3])
def test_requirements_made_directly_are_checked_too(row_align):
    with pytest.raises(ArgumentError, match="align"):
        dataclasses.replace(IMAGE, row_align=row_align)


def test_padding_is_never_crossed_or_given_up():
    tensor = Tensor.from_requirements(IMAGE)
    with pytest.raises(ShapeError, match="cross padding"):
        tensor.view([300], "A")
    with pytest.raises(ShapeError, match="fixed block"):
        tensor.copy_from_cpu([1, 2])


def test_the_base_is_aligned(device):
    requirements = calc_requirements([3, 5], "float32", base_align=1 << 16)
    tensor = Tensor.from_requirements(requirements, place=device)
    assert (tensor.data_ptr() % (1 << 16), tensor.offset()) == (0, 0)


class Arena:
    def __init__(self, place="cpu", skew=0):
        self.memory = Tensor([2048], "uint8", place)
        self.memory[...] = 7
        self.start = -self.memory.data_ptr() % 512 + skew
        self.calls = []

    def allocate(self, nbytes, alignment):
        self.calls.append(("allocate", nbytes, alignment))
        return self.memory.data_ptr([self.start])

    def free(self, address, nbytes, alignment):
        self.calls.append(("free", address - self.memory.data_ptr(), nbytes))


def test_a_custom_allocator_is_asked_once_and_freed_once(device):
    arena = Arena(device)
    view = Tensor.from_requirements(IMAGE, arena, place=device)[1]
    view[...] = 1
    assert arena.memory[arena.start + 32] == 1
    assert arena.calls == [("allocate", 512, 512)]
    del view
    assert arena.calls[1:] == [("free", arena.start, 512)]


def test_an_allocator_function_may_return_a_buffer(device):
    arena = Arena(device)
    tensor = Tensor.from_requirements(IMAGE, lambda nbytes, _: arena.memory[arena.start :][:nbytes])
    assert (tensor.place(), tensor.data_ptr()) == (device, arena.memory.data_ptr([arena.start]))
    assert not tensor.copy_to_cpu().any()


def test_misaligned_memory_goes_back_to_its_allocator():
    arena = Arena(skew=8)
    with pytest.raises(SharingError, match="not aligned to the 512"):
        Tensor.from_requirements(IMAGE, arena)
    assert [call[0] for call in arena.calls] == ["allocate", "free"]


@pytest.mark.parametrize(
    ("allocator", "error", "message"),
    [
        (lambda nbytes, _: np.empty(nbytes - 1, np.uint8), SharingError, "needs 512 bytes"),
        (lambda nbytes, _: bytes(nbytes), SharingError, "read-only"),
        (lambda *_: None, OutOfMemoryError, "gave nothing"),
        ("cuda", ArgumentError, "an allocator is called"),
    ],
)
def test_a_bad_allocator_is_explained(allocator, error, message):
    with pytest.raises(error, match=message):
        Tensor.from_requirements(IMAGE, allocator)


def test_an_allocator_may_leave_the_aligning_to_the_tensor():
    memory = np.ones(2048, np.uint8)
    misaligned = memory[-memory.ctypes.data % 512 + 1 :]
    tensor = Tensor.for_images(1, (4, 4), "RGB8", allocator=lambda size, step: misaligned[: size + step])
    assert tensor.data_ptr() == misaligned.ctypes.data + 511
    assert_holds(tensor, np.zeros((1, 4, 4, 3), np.uint8))

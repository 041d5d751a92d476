"""A write goes where its author thinks, or is an error."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import tensorbind as tb
from tests.support.graphs import NEGATE, floats, handles, predictor
from tests.support.interrupts import at_every_point

SUM = "(float[n] x, float[n] h) => (float[n] y) { y = Add(h, x) }"


class Described:
    def __init__(self, tensor):
        self.kept, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


def scribble(exported):
    """Zero the first float as PyTorch would, whatever the flags say. Gives its address."""
    if isinstance(exported, np.ndarray):
        ctypes.c_float.from_address(address := exported.ctypes.data).value = 0
        return address
    taken = tb.from_dlpack(exported)
    tb.Tensor.from_address(address := taken.data_ptr(), [1], "float32", taken.place()).fill_zero()
    tb.Tensor.from_address(address, [1], "float32", taken.place()).copy_to_cpu()
    return address


def new_capsule(tensor):
    return tensor.__dlpack__(max_version=(1, 0))


def interface(tensor):
    view = tensor.data()
    return view if isinstance(view, np.ndarray) else Described(view)


@pytest.mark.parametrize(
    "export", [new_capsule, lambda t: t.__dlpack__(), interface, np.asarray, lambda t: new_capsule(t[:1])]
)
@pytest.mark.parametrize("source", ["output", "input", "result", "set state", "shared on"])
def test_no_export_reaches_the_state(device, source, export):
    p = predictor(SUM, device, state={"y": "h"})
    tensor = p.run({"x": [1, 1]})[0]
    if source == "set state":
        p.set_state({"h": [1, 1]})
    if source == "shared on":
        tensor = tb.from_dlpack(tensor)
    elif source != "result":
        [tensor] = handles(p, "y" if source == "output" else "h")
    scribble(export(tensor))
    assert p.predict({"x": [1, 1]})["y"].tolist() == [2, 2]


@pytest.mark.parametrize("hold", [lambda y: y.data(), tb.from_dlpack, lambda y: y[0]])
@pytest.mark.parametrize("moved", [False, True], ids=["as it is", "reshaped"])
def test_a_result_crosses_dlpack_uncopied_unless_something_else_holds_it(device, hold, moved):
    p = predictor(NEGATE, device)
    [y] = handles(p, "y")
    p.predict({"x": [[1, 2]]})
    if moved:
        y.reshape([2, 1])
    assert scribble(new_capsule(y)) == y.data_ptr()
    p.run()
    held = hold(y)
    assert scribble(new_capsule(y)) != y.data_ptr()
    assert np.asarray(held).ravel().tolist() == [-1, -2]
    with pytest.raises(tb.SharingError, match="something else holds"):
        y.__dlpack__(copy=False)


def test_a_result_that_feeds_another_predictor_is_not_changed_through_its_tensor():
    first, second = predictor(NEGATE), predictor(NEGATE)
    [result] = first.run([[[1, 2]]])
    assert np.from_dlpack(result).ctypes.data == result.data_ptr()
    second.get_input_handle("x").share_external_data(result)
    scribble(np.from_dlpack(result))
    assert second.predict({})["y"].tolist() == [[1, 2]]


@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[:1], lambda t: t.data(), lambda t: t.data()[:1]])
def test_no_capsule_reaches_read_only_memory(part):
    source = floats(2, start=1)
    source.setflags(write=False)
    tensor = tb.from_dlpack(source)
    scribble(np.from_dlpack(part(tensor)))
    assert source.tolist() == [1, 2]
    assert np.shares_memory(tensor.data(), source)
    assert type(tensor.data() + 1) is np.ndarray


def test_the_cuda_array_interface_does_not_reach_read_only_memory(cuda_device):
    owner = tb.Tensor(place=cuda_device)
    owner.copy_from_cpu(floats(2, start=1))
    lender = Described(owner)
    lender.__cuda_array_interface__["data"] = owner.data_ptr(), True
    tensor = tb.from_dlpack(lender)
    scribble(Described(tensor))
    assert owner.copy_to_cpu().tolist() == [1, 2]
    owner[0] = 5
    assert tb.from_dlpack(Described(tensor))[0] == 5


class OldProducer:
    """Like an OrtValue, its capsule does not hold it. Like an Arrow array, it speaks DLPack before 1.0."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()

    def __dlpack_device__(self):
        return 1, 0


def test_a_producer_lives_as_long_as_its_memory_is_borrowed():
    source = OldProducer(floats(2))
    alive, view = weakref.ref(source), tb.from_dlpack(source).data()
    del source
    gc.collect()
    assert alive() is not None
    del view
    assert alive() is None


def test_an_old_capsule_is_writable_only_if_its_producer_is_known_to_be():
    array = floats(2)
    for source in OldProducer(array), array.__dlpack__():
        with pytest.raises(tb.SharingError, match="read-only"):
            tb.from_dlpack(source).mutable_data()
    described = OldProducer(array)
    described.__array_interface__ = array.__array_interface__
    tb.from_dlpack(described)[0] = 7
    tb.from_dlpack(type("Tensor", (OldProducer,), {"__module__": "torch"})(array))[1] = 8
    assert array.tolist() == [7, 8]


def test_a_producer_that_cannot_name_its_device_is_still_copied():
    class Column(OldProducer):
        def __dlpack_device__(self):
            raise TypeError("Bit-packed boolean data type not supported by DLPack.")

        def __array__(self, dtype=None, copy=None):
            return self._array

    assert predictor(NEGATE).predict({"x": Column(floats(1, 2))})["y"].tolist() == [[0, -1]]


VIEWS = {
    "row": lambda x: x.mutable_data()[0],
    "of asarray": lambda x: np.asarray(x)[0],
    "DLPack": lambda x: tb.from_dlpack(new_capsule(x)),
    "slice of a slice": lambda x: x[:][0],
    "borrowed": tb.from_dlpack,
}
ENDINGS = {
    "other size": lambda x: x.copy_from_cpu(np.ones((1, 2), np.float32)),
    "sharing": lambda x: x.share_external_data(np.ones((1, 2), np.float32)),
    "unset": lambda x: (x.unset(), x.copy_from_cpu(np.ones((1, 2), np.float32))),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_write_through_a_view_that_has_ended_fails_the_next_run(device, view, ending):
    if device != "cpu" and view == "of asarray":
        view = "row"  # On a GPU that is a copy.
    p = predictor(NEGATE, device)
    [x] = handles(p, "x")
    x.copy_from_cpu(floats(2, 2))
    stale = VIEWS[view](x)
    ENDINGS[ending](x)
    p.run()
    stale[...] = 7.0
    del stale
    with pytest.raises(tb.SharingError, match=r"Input 'x' was written.*mutable_data"):
        p.run()
    assert p.predict({})["y"].tolist() == [[-1, -1]]
    assert not p._slots.workspace.abandoned


def test_an_old_view_feeds_the_model_again_once_it_is_shared():
    p = predictor(NEGATE)
    [x] = handles(p, "x")
    x.reshape([2, 2])
    rows = x.mutable_data()[:]
    x.share_external_data(rows[:1])
    rows[0] = 7
    assert p.predict({})["y"].tolist() == [[-7, -7]]
    rows[1] = 7
    with pytest.raises(tb.SharingError, match="no longer reads"):
        p.run()


def test_views_that_are_dropped_leave_no_buffers_behind():
    p = predictor(NEGATE)
    [x] = handles(p, "x")
    for rows in range(1, 100):
        x.reshape([rows, 2])
        view = x.mutable_data()
        view[:] = rows
    assert len(p._slots.workspace.abandoned) < 5
    assert p.predict({})["y"][0, 0] == -99


def test_an_interrupt_neither_loses_a_write_nor_invents_one():
    original = predictor(NEGATE)

    def prepare():
        p = original.clone()
        p.predict({"x": floats(2, 2)})
        return p, p.get_input_handle("x").mutable_data()[0]

    def check(subject):
        p, row = subject
        p.predict({"x": floats(2, 2, start=5)})
        p.predict({"x": floats(1, 2)})
        row[:] = 77
        with pytest.raises(tb.SharingError, match="no longer reads"):
            p.run()

    at_every_point(prepare, lambda s: s[0].get_input_handle("x").copy_from_cpu(floats(3, 2)), check)

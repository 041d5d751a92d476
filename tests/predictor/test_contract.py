"""The rules of memory and LoD. Each test runs on the CPU, on the mock and on a real GPU."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import tensorbind as tb
from tests.support.graphs import ADD, MATMUL, NEGATE, NONZERO, RESHAPE, WEIGHTS, floats, handles, predictor


@pytest.fixture(params=[False, "auto"], ids=["plain", "graphs"])
def make(request, device):
    return lambda source, **settings: predictor(source, device, cuda_graphs=request.param, **settings)


def test_a_run_gives_the_models_result_for_every_shape(make):
    p = make(MATMUL)
    x, y = handles(p, "x", "y")
    for turn, rows in enumerate([3, 3, 3, 8, 1, 3, 0, 0, 3]):
        data = floats(rows, 4, start=turn)
        x.reshape([rows, 4])
        x.copy_from_cpu(data)
        assert p.run() is True
        assert y.shape() == [rows, 2]
        np.testing.assert_allclose(y.copy_to_cpu(), data @ WEIGHTS, rtol=1e-5, atol=1e-5)


def test_handles_are_tensors_that_stay_the_same_objects(make, device):
    p = make(MATMUL)
    x, y = handles(p, "x", "y")
    p.predict({"x": floats(2, 4)})
    assert x is p.get_input_tensor("x")
    assert y is p.get_output_tensor("y")
    assert isinstance(x, tb.Tensor)
    assert (x.place(), y.place(), p.place()) == (device, device, device)


def test_name_type_and_declared_shape_are_always_readable(make):
    with make(MATMUL) as p:
        (y,) = handles(p, "y")
        assert (y.name(), y.type(), y.shape()) == ("y", tb.DataType.FLOAT32, [-1, 2])
        assert p.input_specs() == [tb.TensorSpec("x", tb.DataType.FLOAT32, ["batch", 4])]
    assert (y.name(), y.type(), y.shape()) == ("y", tb.DataType.FLOAT32, [-1, 2])


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: y.data(),
        lambda y: y.data()[1:],
        lambda y: y[1:],
        lambda y: y.slice([0], [1]),
        lambda y: y.view([6]),
        tb.from_dlpack,
        np.asarray,
    ],
)
def test_a_held_result_survives_later_runs_growth_and_close(make, hold):
    p = make(NEGATE)
    x, y = handles(p, "x", "y")
    for _ in range(3):
        p.predict({"x": floats(2, 3)})
    held = hold(y)
    expected = np.array(held)
    for shape in (2, 3), (2, 3), (2, 3), (200, 300), (2, 3):
        x.copy_from_cpu(floats(*shape, start=50))
        p.run()
    p.try_shrink_memory()
    p.close()
    del p, x, y
    gc.collect()
    assert expected.min() == -5
    np.testing.assert_array_equal(np.asarray(held), expected)


def test_an_ordinary_loop_alternates_two_buffers(make):
    p = make(NEGATE)
    x, y = handles(p, "x", "y")
    addresses = set()
    for turn in range(10):
        x.copy_from_cpu(floats(2, 3, start=turn))
        p.run()
        result = y.data()
        addresses.add(y.data_ptr())
        assert np.asarray(result)[0, 0] == -turn
    assert len(addresses) == 2


def test_results_are_read_only(make):
    p = make(NEGATE)
    (result,) = p.run([floats(1, 2)])
    for write in handles(p, "y")[0].mutable_data, result.fill_zero, lambda: result.copy_from_cpu([[1, 2]]):
        with pytest.raises(tb.SharingError, match="read-only"):
            write()
    assert result.copy_to_cpu().tolist() == [[0, -1]]


def test_copies_are_snapshots_that_the_caller_owns(make):
    p = make(NEGATE)
    x, y = handles(p, "x", "y")
    data = floats(2, 2)
    x.copy_from_cpu(data)
    data[:] = 9
    p.run()
    y.copy_to_cpu()[:] = 7
    p.predict({"x": x.copy_to_cpu()})["y"][:] = 7
    out = np.empty((2, 2), np.float32)
    assert y.copy_to_cpu(out) is out
    np.testing.assert_array_equal(out, -floats(2, 2))


def test_a_mutable_view_stays_bound(make):
    p = make(NEGATE)
    x, y = handles(p, "x", "y")
    x.reshape([2, 2])
    view = x.mutable_data("cpu")
    assert not view.any()
    for turn in range(4):
        view[:] = turn
        p.run()
        assert (y.copy_to_cpu() == -turn).all()
    x.reshape([1, 4])
    view[:] = 8
    p.try_shrink_memory()
    p.run()
    assert y.copy_to_cpu().tolist() == [[-8] * 4]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.reshape([3, 3]),
        lambda x: x.copy_from_cpu(floats(1, 1)),
        lambda x: x.share_external_data(floats(2, 2)),
        lambda x: x.unset(),
    ],
)
def test_an_ended_view_refuses_writes(make, change):
    (x,) = handles(make(NEGATE), "x")
    x.reshape([2, 2])
    view = x.mutable_data("cpu")
    change(x)
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 1


def test_a_shared_input_is_aliased_and_kept_alive(make):
    p = make(NEGATE)
    x, y = handles(p, "x", "y")
    data = floats(2, 2)
    x.share_external_data(data)
    assert x.data_ptr() == data.ctypes.data
    for turn in range(4):
        data[:] = turn
        p.run()
        assert (y.copy_to_cpu() == -turn).all()
    alive = weakref.ref(data)
    del data
    p.run()
    assert (y.copy_to_cpu() == -3).all()
    x.copy_from_cpu(floats(2, 2))
    assert alive() is None


def test_a_copy_ends_sharing_and_spares_the_callers_memory(make):
    (x,) = handles(make(NEGATE), "x")
    data = floats(2, 2)
    x.share_external_data(data)
    x.copy_from_cpu(floats(2, 2, start=10))
    assert not x.is_shared()
    np.testing.assert_array_equal(data, floats(2, 2))


def test_a_shared_output_is_overwritten_until_sharing_stops(make):
    p = make(NEGATE)
    (y,) = handles(p, "y")
    out = np.zeros((2, 2), np.float32)
    y.share_external_data(out)
    for turn in range(4):
        p.run([floats(2, 2, start=turn)])
        assert out[0, 0] == -turn
        assert y.data_ptr() == out.ctypes.data
    y.stop_sharing()
    assert y.copy_to_cpu()[0, 0] == -3
    p.run([floats(2, 2, start=9)])
    assert out[0, 0] == -3


def test_an_output_buffer_of_the_wrong_shape_is_an_error_and_untouched(make):
    p = make(NEGATE)
    out = np.full((3, 3), 5, np.float32)
    handles(p, "y")[0].share_external_data(out)
    with pytest.raises(tb.ShapeError, match=r"'y' has shape \[2, 2\].*\[3, 3\].*stop_sharing"):
        p.run([floats(2, 2)])
    assert (out == 5).all()
    p.run([floats(3, 3)])
    np.testing.assert_array_equal(out, -floats(3, 3))


def test_an_output_fed_back_as_input_is_not_overwritten_while_it_is_read(make):
    p = make("(float[3, 3] x) => (float[3, 3] y) { y = Transpose(x) }")
    x, y = handles(p, "x", "y")
    x.copy_from_cpu(floats(3, 3))
    for _ in range(6):
        p.run()
        x.share_external_data(y)
    np.testing.assert_array_equal(y.copy_to_cpu(), floats(3, 3))


def test_outputs_are_unreadable_before_a_run_and_after_a_failed_one(make):
    p = make(ADD)
    (y,) = handles(p, "y")
    for _ in range(2):
        for read in y.copy_to_cpu, y.data, lambda: np.asarray(y):
            with pytest.raises(tb.NotReadyError, match="'y' has no result"):
                read()
        assert p.predict({"a": [1, 2], "b": [3]})["y"].tolist() == [4, 5]
        with pytest.raises(tb.RunError, match=r"'a' \[2\], 'b' \[3\]"):
            p.predict({"a": [1, 2], "b": [1, 2, 3]})


def test_shapes_that_depend_on_data_follow_the_data(make):
    p = make(NONZERO)
    for data in [1, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 1], [0, 0, 0], [1, 0, 1]:
        np.testing.assert_array_equal(p.predict({"x": data})["y"], np.nonzero(data))


def test_shapes_that_depend_on_an_inputs_values_follow_them(make):
    p = make(RESHAPE)
    for shape in [(2, 3)] * 4 + [(3, 2)] * 4 + [(2, 3), (6, 1)]:
        np.testing.assert_array_equal(p.predict({"x": floats(6), "to": shape})["y"], -floats(*shape))


def test_an_output_computed_on_the_host_lies_with_the_others(make, device):
    p = make("(float[n, m] x) => (float[n, m] y, int64[2] s) { y = Neg(x) s = Shape(x) }")
    for shape in [(2, 3)] * 4 + [(1, 1)]:
        _, s = p.run([floats(*shape)])
        assert (s.place(), tuple(s.copy_to_cpu())) == (device, shape)


def test_clones_have_their_own_inputs_and_outlive_the_original(make):
    first = make(NEGATE)
    second = first.clone()
    for turn in range(4):
        first.get_input_handle("x").copy_from_cpu([[turn]])
        second.get_input_handle("x").copy_from_cpu([[10 + turn]])
        first.run()
        second.run()
        assert [handles(p, "y")[0].copy_to_cpu().item() for p in (first, second)] == [-turn, -10 - turn]
    first.close()
    assert second.predict({"x": [[1]]})["y"] == -1


def test_run_async_gives_tensors_for_a_list_and_arrays_for_a_dict(make):
    p = make(NEGATE)
    for turn in range(4):
        (tensor,) = p.run_async([floats(1, 2, start=turn)]).result()
        arrays = p.run_async({"x": floats(1, 2, start=10)}).result()
        assert tensor.copy_to_cpu().tolist() == [[-turn, -turn - 1]]
        assert arrays["y"].tolist() == [[-10, -11]]


def test_a_failed_async_run_reaches_its_future(make):
    p = make(ADD)
    assert isinstance(p.run_async({"a": [1, 2], "b": [1, 2, 3]}).exception(), tb.RunError)
    assert p.run_async({"a": [1], "b": [2]}).result()["y"] == 3


def test_warmup_leaves_handles_as_they_were(make):
    p = make(MATMUL)
    x, y = handles(p, "x", "y")
    p.warmup()
    with pytest.raises(tb.NotReadyError):
        p.run()
    before = p.predict({"x": floats(2, 4)})["y"]
    p.cancel()
    p.warmup()
    p.warmup(shapes={"x": [16, 4]})
    p.warmup({"x": floats(2, 4, start=9)})
    np.testing.assert_array_equal(x.copy_to_cpu(), floats(2, 4))
    np.testing.assert_array_equal(y.copy_to_cpu(), before)


def test_shrinking_frees_a_large_requests_buffers_and_keeps_the_data(make):
    p = make(NEGATE)
    p.run([floats(1000, 1000)])
    p.run([floats(2, 2)])
    assert p.try_shrink_memory() >= 8_000_000
    np.testing.assert_array_equal(handles(p, "y")[0].copy_to_cpu(), -floats(2, 2))
    p.run()
    np.testing.assert_array_equal(handles(p, "y")[0].copy_to_cpu(), -floats(2, 2))


def test_handles_offer_no_array_interface_and_pickle_as_plain_tensors(make):
    p = make(NEGATE)
    p.run([floats(1, 2)])
    for handle in handles(p, "x", "y"):
        assert not hasattr(handle, "__cuda_array_interface__")
        assert not hasattr(handle, "__array_interface__")
        copied = pickle.loads(pickle.dumps(handle))
        assert type(copied) is tb.Tensor
        np.testing.assert_array_equal(copied.copy_to_cpu(), handle.copy_to_cpu())


def test_lod_is_checked_at_the_run_carried_and_never_stale(make):
    p = make(NEGATE)
    x, y = handles(p, "x", "y")
    x.copy_from_cpu(floats(5, 1))
    for lod in [[0, 2, 5]], [[0, 2, 5]], [[0, 1, 2], [0, 4, 5]], []:
        x.set_lod(lod)
        p.run()
        assert y.lod() == lod
    x.set_lod([[0, 5]])
    x.copy_from_cpu(floats(4, 1))
    assert x.lod() == [[0, 5]]
    with pytest.raises(tb.LoDError, match=r"'x'.*ends at 5.*4 rows"):
        p.run()
    assert y.lod() == []


@pytest.mark.parametrize(
    ("axis", "settings", "carried"), [("?", {}, []), ("?", {"output_lod": {"y": "x"}}, [[0, 1, 3]])]
)
def test_unnamed_axes_carry_a_lod_only_if_the_config_says_so(make, axis, settings, carried):
    p = make(f"(float[{axis}] x) => (float[{axis}] y) {{ y = Neg(x) }}", **settings)
    tensor = tb.Tensor()
    tensor.copy_from_cpu(floats(3))
    tensor.set_lod([[0, 1, 3]])
    assert p.run([tensor])[0].lod() == carried


def test_a_lod_that_came_with_a_tensor_goes_with_it_and_the_handles_own_stays(make):
    p = make(NEGATE)
    tensor = tb.Tensor()
    tensor.copy_from_sequences([floats(1, 1), floats(2, 1)])
    assert [p.run({"x": data})[0].lod() for data in (tensor, floats(3, 1))] == [[[0, 1, 3]], []]
    handles(p, "x")[0].set_lod([[0, 3]])
    assert p.run({"x": floats(3, 1)})[0].lod() == [[0, 3]]


@pytest.mark.parametrize(
    "sequences", [[[1, 2], [3]], [[], [1, 2, 3]], [floats(2, start=1), floats(1, start=3)]]
)
def test_a_ragged_input_may_be_given_as_a_list_of_sequences(make, sequences):
    p = make(NEGATE, ragged=tb.Ragged(inputs=["x"]))
    assert p.predict({"x": sequences})["y"].tolist() == [-1, -2, -3]
    assert handles(p, "y")[0].lod() == [[0, len(sequences[0]), 3]]


def test_an_output_can_be_shared_with_one_slice_after_another(make, device):
    p = make(NEGATE)
    out = tb.Tensor([3, 1, 2], "float32", device)
    for turn in range(3):
        handles(p, "y")[0].share_external_data(out[turn])
        p.run([[[turn, turn]]])
    assert out.copy_to_cpu()[:, 0, 0].tolist() == [0, -1, -2]


def test_a_reshaped_result_loses_a_lod_that_no_longer_fits(make):
    p = make(NEGATE)
    x, y = handles(p, "x", "y")
    x.copy_from_sequences([floats(1, 1), floats(3, 1)])
    p.run()
    y.reshape([2, 2])
    assert (y.lod(), y.copy_to_cpu().shape) == ([], (2, 2))
    p.run()
    assert (y.lod(), y.shape()) == ([[0, 1, 4]], [4, 1])

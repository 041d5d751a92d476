"""Memory, settings and faults of a predictor on a GPU."""

import numpy as np
import pytest

import tensorbind as tb
from tensorbind.memory.cuda.allocator import allocator_for
from tensorbind.place import PINNED
from tensorbind.runtime import options
from tensorbind.runtime.environment import available_providers
from tests.mock_cuda import foreign
from tests.support.graphs import MATMUL, NEGATE, WEIGHTS, floats, handles, predictor


def test_the_view_that_was_asked_for_last_is_the_live_one(cuda_device):
    p = predictor(NEGATE, cuda_device)
    x, y = handles(p, "x", "y")
    x.reshape([1, 2])
    on_host = x.mutable_data("cpu")
    on_host[:] = 1
    assert x.is_pinned_host()
    on_device = x.mutable_data("cuda")
    on_device[0, 1] = 2
    p.run()
    assert y.copy_to_cpu().tolist() == [[-1, -2]]
    assert not on_host.flags.writeable
    x.mutable_data("cpu")[0, 0] = 3
    with pytest.raises(tb.SharingError, match="read-only"):
        on_device.fill_zero()
    p.run()
    assert y.copy_to_cpu().tolist() == [[-3, -2]]


def test_data_is_a_tensor_that_holds_the_memory_and_offers_the_interface(cuda_device):
    p = predictor(NEGATE, cuda_device)
    p.run([floats(2, 2)])
    (y,) = handles(p, "y")
    assert y.data().__cuda_array_interface__["data"][0] == y.data_ptr()


def test_an_output_can_be_asked_for_in_pinned_memory(cuda_device):
    p = predictor(NEGATE, cuda_device)
    (y,) = handles(p, "y")
    y.set_place("pinned")
    held = [p.run([[[turn]]])[0].data() for turn in range(4)]
    assert y.is_pinned_host()
    assert [view.item() for view in held] == [0, -1, -2, -3]


# Its kernel moves 16 bytes at a time.
TRANSPOSE = "(float[2, 2, 2, 4] x) => (float[2, 2, 2, 4] y) { y = Transpose<perm=[0, 2, 1, 3]>(x) }"


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("skipped", [1, 2, 4, 8])
def test_shared_memory_at_any_element_reaches_the_kernels_aligned(cuda_device, graphs, skipped):
    p = predictor(TRANSPOSE, cuda_device, cuda_graphs=graphs)
    x, y = handles(p, "x", "y")
    source, target = (
        tb.Tensor([skipped + 32], "float32", cuda_device)[skipped:].view([2, 2, 2, 4]) for _ in "xy"
    )
    x.share_external_data(source)
    y.share_external_data(target)
    for turn in range(4):
        source.copy_from_cpu(floats(2, 2, 2, 4, start=turn))
        p.run()
        np.testing.assert_array_equal(target.copy_to_cpu(), floats(2, 2, 2, 4, start=turn).swapaxes(1, 2))


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("kind", [foreign.DLPackArray, foreign.InterfaceArray])
def test_a_pool_waits_for_the_stream_that_was_current_at_submit(mock, kind, copy):
    with tb.PredictorPool(tb.Config(NEGATE, device="cuda"), 1) as pool:
        array = kind(mock, [1, 2])
        for turn in range(3):
            with foreign.using_stream(mock.create_stream()):
                array.write(turn)
                future = pool.submit({"x": array}, copy=copy)
            assert future.result()["y"].tolist() == [[-turn, -turn]]


def test_a_large_transfer_in_chunks_arrives_whole(cuda_device):
    data = np.random.default_rng(0).random((3001, 1001), np.float32)
    np.testing.assert_array_equal(predictor(NEGATE, cuda_device).predict({"x": data})["y"], -data)


def test_memory_is_flat_over_many_runs_and_shapes(cuda_device, request):
    p = predictor(NEGATE, cuda_device, cuda_graphs="auto")
    allocators = [allocator_for(place) for place in (tb.Place(cuda_device), PINNED)]
    reserved = []
    for _ in range(200 if request.config.getoption("--gpu") else 6):
        for rows in range(1, 51):
            p.predict({"x": floats(rows, 64)})
        reserved.append([allocator.reserved for allocator in allocators])
    assert reserved[2] == reserved[-1]


def test_one_predictors_output_feeds_another_without_the_host(mock):
    first, second = predictor(NEGATE, "cuda"), predictor(MATMUL, "cuda")
    first.run([floats(3, 4)])
    mock.reset_counts()
    handles(second, "x")[0].share_external_data(*handles(first, "y"))
    second.run()
    assert not mock.copied()
    np.testing.assert_allclose(handles(second, "y")[0].copy_to_cpu(), -floats(3, 4) @ WEIGHTS, rtol=1e-5)


@pytest.mark.parametrize("graphs", [False, True])
def test_another_librarys_tensor_goes_in_and_out_without_the_host(mock, graphs):
    p, array = predictor(NEGATE, "cuda", cuda_graphs=graphs), foreign.DLPackArray(mock, [1, 2])
    x, y = handles(p, "x", "y")
    x.share_external_data(array)
    for turn in range(4):  # The first replay is downloaded, to be compared with a plain run.
        array.write(turn)
        mock.reset_counts()
        p.run()
        result = tb.from_dlpack(y)
        assert turn == 1 or set(mock.copied()) <= {"d2d"}
        assert result.copy_to_cpu().tolist() == [[-turn, -turn]]


def test_clones_share_the_kernel_stream_unless_they_load_their_own_weights(cuda_device):
    p = predictor(NEGATE, cuda_device)
    sharing, apart = p.clone(), p.clone(share_weights=False)
    assert sharing._session() is p._session()
    assert apart._session().stream.handle != p._session().stream.handle
    assert len({handles(each, "x")[0].stream().handle for each in (p, sharing, apart)}) == 3
    futures = [each.run_async({"x": [[turn]]}) for turn, each in enumerate((p, sharing, apart))]
    assert [future.result()["y"].item() for future in futures] == [0, -1, -2]


def test_a_device_that_does_not_exist_is_named(cuda_device):
    with pytest.raises(tb.DeviceError, match="cuda:99 does not exist"):
        predictor(NEGATE, "cuda:99")
    assert predictor(NEGATE, "auto").place() == cuda_device


def test_a_tensor_on_another_gpu_is_copied_but_not_shared(mock):
    elsewhere = tb.Tensor(place="cuda:1")
    elsewhere.copy_from_cpu(floats(1, 2))
    for device in "cuda:0", "cpu":
        p = predictor(NEGATE, device)
        for handle in handles(p, "x", "y"):
            with pytest.raises(tb.DeviceError, match=f"on {device}, and cannot use memory on cuda:1"):
                handle.share_external_data(elsewhere)
        assert p.predict({"x": elsewhere})["y"].tolist() == [[0, -1]]


def test_running_out_of_device_memory_is_an_error_that_passes(cuda_device):
    size = 1 << 37
    p = predictor("(float[1] x, int64[1] n) => (float[m] y) { y = Expand(x, n) }", cuda_device)
    with pytest.raises(tb.OutOfMemoryError, match="smaller"):
        p.run([[1], [size]])
    (x,) = handles(predictor(NEGATE, cuda_device), "x")
    x.reshape([size, 1])
    with pytest.raises(tb.OutOfMemoryError, match="smaller"):
        x.mutable_data()
    assert p.predict({"x": [1], "n": [2]})["y"].tolist() == [1, 1]


def test_nodes_left_on_the_cpu_are_listed_or_refused(cuda_device):
    text = "(string[n] x) => (string[n] y) { y = StringNormalizer(x) }"
    assert len(predictor(text, cuda_device).cpu_nodes()) == 1
    with pytest.raises(tb.DeviceError, match="1 node"):
        predictor(text, cuda_device, cuda={"cpu_nodes": False})


def test_settings_reach_the_provider(cuda_device):
    settings = {"memory_limit": "1GiB", "tf32": False, "conv_search": "exhaustive", "nhwc": True}
    p = predictor(MATMUL, cuda_device, cuda=settings)
    model = p._session().model
    given = model.session.get_provider_options()["CUDAExecutionProvider"]
    wanted = {
        "gpu_mem_limit": str(1 << 30),
        "use_tf32": "0",
        "cudnn_conv_algo_search": "EXHAUSTIVE",
        "prefer_nhwc": "1",
    }
    assert {name: given[name] for name in wanted} == wanted


def test_float16_computes_in_half_precision_between_float32_ends(cuda_device):
    data = floats(2, 4) / 3
    result = predictor(MATMUL, cuda_device, cuda={"float16": True}).predict({"x": data})["y"]
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, data @ WEIGHTS, rtol=1e-2)
    assert abs(result - data @ WEIGHTS).max() > 1e-5


def test_tensorrt_goes_first_with_its_engine_cache_where_it_is_installed(tmp_path, monkeypatch):
    config = tb.Config(NEGATE, device="cuda", cuda={"tensorrt": True, "engine_cache": tmp_path})
    monkeypatch.setattr(
        options, "available_providers", lambda: [*available_providers(), options.TENSORRT_PROVIDER]
    )
    (name, given), *others = options.providers(config, tb.Place("cuda:1"), None, graphs=False)
    assert (name, given["trt_engine_cache_path"], given["device_id"]) == (
        options.TENSORRT_PROVIDER,
        str(tmp_path),
        "1",
    )
    assert [name for name, _ in others] == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(options, "available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(tb.DeviceError, match="no provider 'Tensorrt"):
        options.providers(config, tb.Place("cuda"), None, graphs=False)


@pytest.mark.parametrize("graphs", [False, True])
def test_running_on_another_gpu_leaves_the_threads_current_one(mock, graphs):
    p = predictor(NEGATE, "cuda:1", cuda_graphs=graphs)
    for turn in range(2):
        assert p.run([[[turn]]])[0].place() == "cuda:1"
        assert mock.current_device() == 0

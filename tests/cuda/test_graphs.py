"""CUDA graphs are never replayed on stale addresses, shapes or host values."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorbind as tb
from tensorbind.graph.analysis import capture
from tensorbind.memory.cuda.context import driver
from tests import mock_cuda
from tests.support.graphs import MATMUL, NEGATE, RESHAPE, WEIGHTS, floats, handles, model, predictor, session


def negates(p, shape=(2, 2), start=0):
    return np.array_equal(p.predict({"x": floats(*shape, start=start)})["y"], -floats(*shape, start=start))


@pytest.mark.parametrize(("setting", "replays"), [(True, 8), ("auto", 6), (False, 0)])
def test_each_signature_is_captured_once_and_replayed(cuda_device, setting, replays):
    p = predictor(NEGATE, cuda_device, cuda_graphs=setting)
    assert all(negates(p, shape, turn) for turn in range(5) for shape in [(2, 2), (4, 1)])
    assert (p.graph_status().captured, p.graph_status().replays) == (2 if setting else 0, replays)


def test_a_replay_follows_inputs_and_outputs_that_have_moved(cuda_device):
    p = predictor(NEGATE, cuda_device, cuda_graphs=True)
    x, y = handles(p, "x", "y")
    targets = []
    for turn in range(4):
        source, target = tb.Tensor(place=cuda_device), tb.Tensor([2, 2], "float32", cuda_device)
        source.copy_from_cpu(floats(2, 2, start=turn))
        x.share_external_data(source)
        y.share_external_data(target)
        p.run()
        targets.append(target)
    assert [target.copy_to_cpu()[0, 0] for target in targets] == [0, -1, -2, -3]
    assert p.graph_status().replays == 3


def test_values_that_are_read_on_the_host_are_part_of_the_signature(cuda_device):
    text = "(float[6] x, int64[1] start, int64[1] end) => (float[k] y) { y = Slice(x, start, end) }"
    p = predictor(text, cuda_device, cuda_graphs=True)
    for start in 0, 0, 3, 3, 0:
        assert p.predict({"x": floats(6), "start": [start], "end": [start + 2]})["y"][0] == start
    assert (p.graph_status().captured, p.graph_status().replays) == (2, 3)


def test_the_cache_is_bounded_and_says_so(cuda_device):
    p = predictor(NEGATE, cuda_device, cuda_graphs=True, cuda={"max_graphs": 2})
    assert all(negates(p, (rows, 1), turn) for turn in range(3) for rows in range(1, 6))
    assert p.graph_status().captured == 2
    assert "max_graphs" in p.graph_status().reason


def test_graphs_survive_a_shrink(cuda_device):
    p = predictor(RESHAPE, cuda_device, cuda_graphs=True)
    for turn in range(3):
        assert p.predict({"x": floats(4, start=turn), "to": [2, 2]})["y"][0, 0] == -turn
        p.try_shrink_memory()
    assert p.graph_status().replays == 2


def in_a_new_thread(function, *arguments, **options):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments, **options).result()


def test_threads_that_come_and_go_share_one_graph(cuda_device):
    p = predictor(NEGATE, cuda_device, cuda_graphs="auto")
    assert all(in_a_new_thread(negates, p, start=turn) for turn in range(100))
    assert p.graph_status() == tb.GraphStatus(enabled=True, captured=1, replays=98, reason=None)


@pytest.mark.parametrize("graphs", [False, "auto", True])
def test_threads_that_come_and_go_leave_no_handles(mock, graphs):
    p = predictor(MATMUL, "cuda", cuda_graphs=graphs)
    p.predict({"x": floats(1, 4)})
    mock.reset_counts()
    for turn in range(100):  # Most of these shapes run without a graph.
        result = in_a_new_thread(p.predict, {"x": floats(1 + turn % 40, 4)})["y"]
        np.testing.assert_allclose(result, floats(1 + turn % 40, 4) @ WEIGHTS, rtol=1e-5)
    made = mock.calls()
    assert (made["cublasCreate_v2"], made["cudnnCreate"], made["cudaStreamCreateWithFlags"]) == (0, 0, 0)


def test_graphs_go_with_their_predictor(mock):
    with predictor(NEGATE, "cuda", cuda_graphs=True) as p:
        assert all(negates(p, (rows, 1)) for rows in range(1, 4))
    assert mock.calls()["cudaGraphInstantiate"] == mock.calls()["cudaGraphExecDestroy"] == 3


@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize(
    "body", ["y = Neg(x)", "s = Shape(other) r = Reshape(x, s) y = Neg(r)"], ids=["unused", "only its shape"]
)
def test_an_input_whose_values_are_not_read_does_not_stop_a_capture(cuda_device, size, body):
    text = f"(float[n] x, float[{size}] other) => (float[n] y) {{ {body} }}"
    p = predictor(text, cuda_device, cuda_graphs=True)
    for turn in range(4):
        assert p.predict({"x": floats(size, start=turn), "other": floats(size, start=turn)})["y"][0] == -turn
    assert (p.graph_status().captured, p.graph_status().replays) == (1, 3)


@pytest.mark.parametrize(
    ("text", "width", "constants"),
    [
        ("y = Gemm(x, w, b)", 4, {"w": WEIGHTS, "b": floats(2)}),
        ("y = GatherND(x, i)", 4, {"i": np.array([[[1, 3], [0, 2]]])}),
        ("a, b, c, d, y = Split<axis=1>(x, s)", 15, {"s": np.arange(1, 6)}),
    ],
    ids=["a vector of ones", "a table on the stack", "borrowed pinned memory"],
)
def test_a_graph_outlives_ordinary_runs_that_free_its_kernels_helpers(
    cuda_device, monkeypatch, text, width, constants
):
    monkeypatch.setattr("tensorbind.runtime.cuda_runner.RUNS_BETWEEN_BLOCKS", 4)
    source = model(f"(float[n, {width}] x) => (float[k, m] y) {{ {text} }}", **constants)
    p, plain = predictor(source, cuda_device, cuda_graphs=True, cuda={"max_graphs": 1}), session(source)
    for turn, rows in enumerate([2, 2, *range(3, 600, 20), 2]):
        feed = {"x": floats(rows, width, start=turn)}
        np.testing.assert_allclose(p.predict(feed)["y"], plain.run(None, feed)[0], rtol=1e-5)
    assert p.graph_status().replays == 2


def test_that_split_does_borrow_pinned_memory(mock):
    text = "(float[n, 15] x) => (float[n, 5] y) { a, b, c, d, y = Split<axis=1>(x, s) }"
    p = predictor(model(text, s=np.arange(1, 6)), "cuda", cuda_graphs=True)
    with mock.trace() as calls:
        p.predict({"x": floats(2, 15)})
    assert any("(capturing) pinned>device" in call for call in calls)


@pytest.mark.parametrize("setting", ["auto", True])
def test_a_graph_whose_first_replay_differs_from_a_plain_run_is_dropped(mock, monkeypatch, setting):
    # Stands for an operator that is on the list by mistake: a replay repeats its random numbers.
    monkeypatch.setattr(capture, "SAFE_OPERATORS", capture.SAFE_OPERATORS | {"RandomUniformLike"})
    p = predictor("(float[n] x) => (float[n] y) { y = RandomUniformLike(x) }", "cuda", cuda_graphs=setting)
    results = [p.predict({"x": floats(8)})["y"].tobytes()]
    if setting is True:
        with pytest.raises(tb.GraphCaptureError, match="another value of 'y'"):
            p.run()
    else:
        results += [p.predict({"x": floats(8)})["y"].tobytes() for _ in range(5)]
        assert len(set(results)) == 6
        assert not p.graph_status().enabled
    assert p.graph_status().captured == 0
    assert "another value of 'y'" in p.graph_status().reason


def test_a_capture_that_fails_leaves_the_stream_usable(mock):
    p = predictor(NEGATE, "cuda", cuda_graphs="auto")
    with mock.failing("cudaGraphInstantiate", mock.rt.cudaError_t.cudaErrorNotSupported):
        assert all(negates(p, start=turn) for turn in range(4))
    assert "Capture failed" in p.graph_status().reason


def test_a_capture_that_another_library_spoils_costs_only_the_graph(mock, monkeypatch):
    p = predictor(NEGATE, "cuda", cuda_graphs="auto")
    original = driver().capture

    def spoilt(device, stream, work):
        return original(device, stream, lambda: (in_a_new_thread(mock.rt.cudaDeviceSynchronize), work()))

    monkeypatch.setattr(driver(), "capture", spoilt)
    assert all(negates(p, start=turn) for turn in range(4))
    assert "Capture failed" in p.graph_status().reason
    assert "capture: cudaDeviceSynchronize on another thread spoilt a capture" in mock.take_reports()


def test_captures_go_on_while_another_thread_runs_loads_and_frees(cuda_device, request):
    if mock_cuda.ACTIVE:  # Give the other thread time to interfere.
        request.getfixturevalue("mock").set_capture_pause(20)
    other, done = predictor(NEGATE, cuda_device), threading.Event()

    def keep_running():
        rows = 0
        while not done.is_set():
            rows = rows % 200 + 1
            assert negates(other, (rows, 50))
            other.try_shrink_memory()
            other.try_shrink_memory()
            predictor(NEGATE, cuda_device).close()

    with ThreadPoolExecutor(1) as executor:
        running = executor.submit(keep_running)
        try:
            p = predictor(NEGATE, cuda_device, cuda_graphs=True)
            assert all(negates(p, (rows, 2), turn) for rows in range(1, 11) for turn in range(2))
        finally:
            done.set()
        running.result()
    assert p.graph_status().captured == 10

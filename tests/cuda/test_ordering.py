"""Races, provoked on the mock, whose streams run only when waited for or told to."""

import numpy as np
import pytest

import tensorbind as tb
from tensorbind.memory.cuda.stream import LEGACY_STREAM, Stream
from tests.support.graphs import NEGATE, floats, handles, predictor


@pytest.fixture(params=[False, True], ids=["plain", "graph"])
def p(request, mock):
    warm = predictor(NEGATE, "cuda", cuda_graphs=request.param)
    warm.warmup(shapes={"x": [1, 2]})
    return warm


def launch(p):
    """Queue a run and wait for nothing, as `run_async` does before its worker wakes."""
    return p._guarded(lambda: p._executor.compute(p._slots, None))["y"].pinned()


def contents(mock, region):
    mock.advance()
    return mock.array(region.address, region.shape, np.float32).tolist()


def test_run_blocks_until_the_result_is_there(mock, p):
    handles(p, "x")[0].copy_from_cpu([[1, 2]])
    p.run()
    assert not mock.pending()


def test_warmup_blocks_until_its_runs_are_done(mock, p):
    p.warmup(shapes={"x": [1, 2]})
    assert not mock.pending()


def test_a_future_is_done_only_when_its_event_is(mock, p):
    assert p.run_async([[[1, 2]]]).result()
    assert not mock.pending()


def test_the_pinned_view_may_be_rewritten_as_soon_as_a_run_returns(p):
    x, y = handles(p, "x", "y")
    x.reshape([1, 2])
    view = x.mutable_data("cpu")
    view[:] = 1
    p.run()
    view[:] = 2
    assert y.copy_to_cpu().tolist() == [[-1, -1]]


def test_a_buffer_that_is_freed_in_flight_is_not_reused_under_the_run(mock, p):
    source = tb.Tensor(place="cuda")
    source.copy_from_cpu(np.float32([[1, 2]]))
    (x,) = handles(p, "x")
    x.share_external_data(source)
    result = launch(p)
    x.unset()
    del source
    usurpers = [tb.Tensor([1, 2], "float32", "cuda", stream="new") for _ in range(8)]
    for usurper in usurpers:
        usurper.copy_from_cpu(np.float32([[9, 9]]))
        mock.advance(usurper.stream().handle)
    assert contents(mock, result) == [[-1, -2]]


def test_an_upload_does_not_overtake_the_run_before_it(mock, p):
    (x,) = handles(p, "x")
    x.copy_from_cpu([[1, 2]])
    result = launch(p)
    x.copy_from_cpu([[9, 9]])
    mock.advance(x.stream().handle)
    assert contents(mock, result) == [[-1, -2]]


def test_a_run_does_not_overwrite_a_dropped_result_that_a_slow_reader_still_needs(mock, p):
    reader = tb.Tensor([1, 2], "float32", "cuda", stream="new")
    p.run([[[1, 2]]])
    reader.copy_from(*handles(p, "y"))
    p.run([[[9, 9]]])
    assert reader.copy_to_cpu().tolist() == [[-1, -2]]


@pytest.mark.parametrize("default", [False, True], ids=["own stream", "default stream"])
@pytest.mark.parametrize("place", ["cuda", "pinned"])
def test_a_callers_stream_is_ordered_before_and_after_the_run(mock, default, place):
    theirs = Stream.create(0)
    handle = LEGACY_STREAM if default else theirs.handle
    p = tb.create_predictor(tb.Config(NEGATE, device="cuda"), stream=0 if default else handle)
    p.warmup(shapes={"x": [1, 2]})
    memory = tb.Tensor([1, 2], "float32", place)
    address = memory.data_ptr()
    handles(p, "x")[0].set_data([1, 2], "float32", address, place=place)
    mock.queue_write(handle, address, np.float32([4, 4]))
    result = launch(p)
    seen = mock.queue_read(handle, result.address, [2])
    mock.advance(p._session().stream.handle if place == "cuda" else handles(p, "x")[0].stream().handle)
    mock.advance(handle)
    assert seen.tolist() == [-4, -4]


def test_a_large_upload_waits_for_the_callers_stream(lazy_mock):
    theirs, shape = Stream.create(0), [1 << 14, 2]
    p = tb.create_predictor(tb.Config(NEGATE, device="cuda"), stream=theirs.handle)
    p.warmup(shapes={"x": shape})
    memory = tb.Tensor(shape, "float32", "pinned")
    x, y = handles(p, "x")[0], p.get_output_handle("y")
    x.set_data(shape, "float32", memory.data_ptr(), place="pinned")
    lazy_mock.queue_write(theirs.handle, memory.data_ptr(), np.full(shape, 4, np.float32))
    p.run()
    assert (y.copy_to_cpu() == -4).all()


def test_graphs_are_not_dropped_under_a_queued_replay(mock, p):
    handles(p, "x")[0].copy_from_cpu([[1, 2]])
    result = launch(p)
    p._session().graphs.clear()
    for usurper in [tb.Tensor([1, 2], "float32", "cuda", stream="new") for _ in range(16)]:
        usurper.copy_from_cpu(np.float32([[9, 9]]))
    assert contents(mock, result) == [[-1, -2]]


def test_a_graphs_buffers_wait_for_their_last_users(mock):
    p = predictor(NEGATE, "cuda", cuda_graphs="auto")
    p.run([floats(1, 2)])
    others = [tb.Tensor(place="cuda") for _ in range(6)]
    for other in others:
        other.copy_from_cpu(np.float32([[5, 5]]))
    readers = [tb.Tensor([1, 2], "float32", "cuda", stream="new") for _ in others]
    for reader, other in zip(readers, others, strict=True):
        reader.copy_from(other)
    del others, other
    p.run()
    p.run()
    assert p.graph_status().replays == 1
    assert [reader.copy_to_cpu().tolist() for reader in readers] == [[[5, 5]]] * 6


def test_the_arena_is_not_shrunk_under_a_clones_queued_run(mock):
    p = predictor(NEGATE, "cuda")
    clone = p.clone()
    handles(clone, "x")[0].copy_from_cpu([[1, 2]])
    launch(clone)
    p.clear_intermediate_tensor()
    assert not mock.pending()


@pytest.mark.parametrize("graphs", [False, True])
def test_a_launch_blocks_now_and_then_to_free_borrowed_memory(lazy_mock, monkeypatch, graphs):
    monkeypatch.setattr("tensorbind.runtime.cuda_runner.RUNS_BETWEEN_BLOCKS", 4)
    p = predictor(NEGATE, "cuda", cuda_graphs=graphs, cuda={"max_graphs": 1})
    p.run([floats(1, 1)])
    blocked = 0
    for _ in range(8):
        handles(p, "x")[0].copy_from_cpu(floats(2, 1))
        launch(p)
        blocked += not lazy_mock.pending()
    assert blocked == 2


def test_a_callers_stream_waits_for_ragged_results(lazy_mock):
    theirs = Stream.create(0)
    config = tb.Config(NEGATE, device="cuda", ragged=tb.Ragged(inputs="x"))
    p = tb.create_predictor(config, stream=theirs.handle)
    handles(p, "x")[0].copy_from_sequences([floats(3), floats(1, start=7)])
    seen = lazy_mock.queue_read(theirs.handle, (result := launch(p)).address, result.shape)
    lazy_mock.advance(theirs.handle)
    assert seen.tolist() == [0, -1, -2, -7]


@pytest.mark.parametrize("look", [tb.Tensor.data, tb.Tensor.data_ptr, lambda x: x.mutable_data("cuda")])
def test_a_small_input_is_on_the_device_for_whoever_looks_and_stays_bound(mock, p, look):
    (x,) = handles(p, "x")
    x.copy_from_cpu(floats(1, 2))
    assert x.place() == "cuda:0"
    _seen, address = look(x), x.data_ptr()
    assert mock.array(address, [2], np.float32).tolist() == [0, 1]
    x.copy_from_cpu(floats(1, 2, start=5))
    tb.Tensor.from_address(x.data_ptr(), [1], "float32", "cuda").fill_zero()
    assert (x.data_ptr(), p.run()) == (address, True)
    assert handles(p, "y")[0].copy_to_cpu().tolist() == [[0, -6]]

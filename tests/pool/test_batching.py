import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorbind as tb
from tensorbind.pool import batcher
from tensorbind.pool.feed import Feed, fill_joined
from tests.pool.support import DOUBLE, LOOK_UP, PATIENCE, RUNNING_SUM, SCALED, all_busy, until, x
from tests.serving import zoo
from tests.support.graphs import model

ENCODER = tb.Config(zoo.encoder(), ragged=tb.Ragged(inputs=["ids"], mask="mask"))


@pytest.fixture
def batches(monkeypatch):
    """The rows of each request of each batch."""
    seen, serve = [], batcher.Batcher.serve

    def watched(self, first, predictor):
        result = serve(self, first, predictor)
        seen.append([request.feed.rows for request in first.batch])
        return result

    monkeypatch.setattr(batcher.Batcher, "serve", watched)
    return seen


def gathered(pool, requests, **options):
    with all_busy(pool):
        futures = [pool.submit(request, **options) for request in requests]
    for future in futures:
        future.exception(PATIENCE)
    return futures


@pytest.mark.parametrize("width", [2, 20_000])
def test_requests_that_wait_share_a_run_and_own_their_results(device, batches, width):
    config = tb.Config(zoo.scale(shape=("batch", width)), device=device)
    inputs = [
        np.random.default_rng(n).random((rows, width), np.float32) for n, rows in enumerate((1, 2, 3, 1))
    ]
    with tb.PredictorPool(config, 1, batching=True, max_batch_size=4) as pool:
        results = [future.result()["y"] for future in gathered(pool, [{"x": each} for each in inputs])]
    assert batches == [[1, 2, 1], [3]]
    for result, each in zip(results, inputs, strict=True):
        assert_array_equal(result, each * 2)
        assert result.flags.owndata
        assert result.flags.writeable


def test_inputs_are_converted_as_predict_does_and_a_bad_one_fails_alone(batches):
    requests = [
        {"i": [0]},
        {"i": np.int32([1, 2])},
        {"i": [7]},
        {"i": [0.5]},
        {"j": [1]},
        {},
        {"i": [[1]]},
        {"i": [2]},
    ]
    with tb.PredictorPool(LOOK_UP, 1, batching=True) as pool:
        futures = gathered(pool, requests)
    assert [futures[n].result()["y"].tolist() for n in (0, 1, 7)] == [[10], [11, 12], [12]]
    errors = [tb.RunError, tb.DataTypeError, tb.UnknownNameError, tb.NotReadyError, tb.ShapeError]
    assert [type(future.exception()) for future in futures[2:7]] == errors
    assert batches[0] == [1, 2, 1, 1]


def test_an_overridden_weight_and_a_time_limit_stay_with_their_request(batches):
    with tb.PredictorPool(SCALED, 1, batching=True) as pool:
        with all_busy(pool):
            futures = [
                pool.submit(x(1)),
                pool.submit(x(1) | {"k": [5]}),
                pool.submit(x(2), timeout=60),
                pool.submit(x(3)),
            ]
        assert [future.result()["y"].item() for future in futures] == [2, 5, 4, 6]
    assert batches == [[1, 1], [1]]


def test_strings_are_joined(batches):
    with tb.PredictorPool(zoo.echo({"x": object}), 1, batching=True) as pool:
        futures = gathered(pool, [{"in_x": np.array(words)} for words in (["a"], ["bb", "ü"])])
    assert [future.result()["out_x"].tolist() for future in futures] == [["a"], ["bb", "ü"]]
    assert batches == [[1, 2]]


@pytest.mark.parametrize(
    ("source", "obstacle"),
    [
        (zoo.centre(), "its ReduceMean node may mix rows"),
        (model("(float[2] x) => (float[2] y) { y = Neg(x) }"), "input 'x' has no free first axis"),
        (zoo.with_sequence_output(), "'list' is a sequence, which has no rows"),
        (tb.Config(RUNNING_SUM, state={"next": "s"}), "the model keeps state"),
    ],
    ids=["mixing", "fixed", "sequence", "state"],
)
def test_a_pool_that_cannot_join_says_why(caplog, source, obstacle):
    with tb.PredictorPool(source, 1, batching=True) as pool:
        assert pool.batching_obstacle() == obstacle
    assert obstacle in caplog.text


def test_rows_that_depend_on_each_other_run_alone(batches):
    inputs = [np.arange(8, dtype=np.float32).reshape(2, 4) * n for n in range(3)]
    with tb.PredictorPool(zoo.centre(), 1, batching=True) as pool:
        for future, each in zip(gathered(pool, [{"x": each} for each in inputs]), inputs, strict=True):
            assert_array_equal(future.result()["y"], each - each.mean(0))
    assert not batches


def test_sequences_of_different_lengths_are_joined(batches):
    groups = [[[1]], [np.array([2, 3, 4])], [[5, 6], [7, 8, 9, 10]], [[11, 99]]]
    with tb.PredictorPool(ENCODER, 1, batching=True) as pool:
        *futures, bad = gathered(pool, [{"ids": group} for group in groups])
    assert isinstance(bad.exception(), tb.RunError)
    for future, group in zip(futures, groups, strict=False):
        tokens, pooled = zip(*map(zoo.encoded, group), strict=True)
        assert_array_equal(future.result()["tokens"], np.concatenate(tokens))
        assert_array_equal(future.result()["pooled"], pooled)
    assert batches == [[1, 1, 2, 1]]


def test_a_costly_model_gets_sequences_of_like_length_and_the_oldest_first(monkeypatch):
    monkeypatch.setattr(batcher, "_COSTLY_SECONDS", -1)
    order = []
    with tb.PredictorPool(ENCODER.replace(threads=1), 1, batching=True) as pool:
        pool.predict({"ids": [[1]]})
        with all_busy(pool):
            for length in (40, 3, 41, 4, 20, 39):
                future = pool.submit({"ids": [[1] * length]})
                future.add_done_callback(lambda done: order.append(len(done.result()["tokens"])))
    assert order == [40, 41, 39, 3, 4, 20]


def test_threads_tasks_and_map_are_all_joined(batches):
    async def tasks():
        return await asyncio.gather(*(pool.predict_async(x(n)) for n in range(4, 8)))

    with tb.PredictorPool(DOUBLE, 1, batching=True) as pool, ThreadPoolExecutor(6) as threads:
        with all_busy(pool):
            called = [threads.submit(pool.predict, x(n)) for n in range(4)]
            awaited = threads.submit(asyncio.run, tasks())
            mapped = threads.submit(list, pool.map(x(n) for n in range(8, 20)))
            until(lambda: pool.queued() == 20)
        results = [*(future.result() for future in called), *awaited.result(), *mapped.result()]
    assert [result["y"].item() for result in results] == list(range(0, 40, 2))
    assert batches == [[1] * 20]


def test_predict_keeps_its_rules_for_waiting():
    with tb.PredictorPool(DOUBLE, 1, batching=True) as pool:
        with all_busy(pool), pytest.raises(tb.QueueFullError, match=r"came free in 0\.01 s"):
            pool.predict(x(1), wait=0.01)
        with pool.acquire(), pytest.raises(tb.UsageError, match="wait for itself"):
            pool.predict(x(1))
        assert pool.queued() == 0
        assert pool.predict(x(1), wait=0)["y"] == 2
    with pytest.raises(tb.ClosedError):
        pool.predict(x(1))


def test_a_cancelled_request_is_left_out_and_a_kept_future_holds_no_input(batches):
    requests = [x(1), x(2, 2), x(3)]
    watch = weakref.ref(requests[2]["x"])
    with tb.PredictorPool(DOUBLE, 1, batching=True) as pool, all_busy(pool):
        futures = [pool.submit(request, copy=False) for request in requests]
        assert futures[1].cancel()
    del requests
    gc.collect()
    assert (batches, futures[2].result()["y"].item(), watch()) == ([[1, 1]], 6, None)


def test_closing_fails_every_request_of_the_batch_in_hand(monkeypatch):
    def run(self, **_):
        until(futures[0].done)
        raise tb.RunCancelledError

    monkeypatch.setattr(tb.Predictor, "run", run)
    pool = tb.PredictorPool(DOUBLE, 1, batching=True)
    with all_busy(pool):
        futures = [pool.submit(x(n)) for n in range(3)]
    until(futures[2].running)
    pool.close(0)
    assert [type(future.exception(PATIENCE)) for future in futures] == [tb.ClosedError] * 3


@pytest.mark.parametrize("options", [{"batching": "yes"}, {"max_batch_size": 0}])
def test_bad_settings_are_named(options):
    with pytest.raises(tb.ArgumentError, match=next(iter(options))):
        tb.PredictorPool(DOUBLE, **options)


def test_neighbouring_rows_are_joined_with_no_copy():
    whole = np.random.default_rng(0).random((4, 20_000), np.float32)
    with tb.create_predictor(zoo.scale(shape=("batch", 20_000))) as predictor:
        for order, shares in ([1, 2, 3], True), ([1, 3], False), ([2, 1], False):
            fill_joined(predictor, [Feed({"x": whole[n : n + 1]}, {}) for n in order], frozenset(), [])
            handle = predictor.get_input_handle("x")
            assert np.shares_memory(handle.data(), whole) == shares
            assert_array_equal(handle.data(), whole[order])
            handle.unset()

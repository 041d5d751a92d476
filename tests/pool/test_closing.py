import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorbind as tb
from tensorbind.pool import dispatcher
from tests.pool.support import COUNT, DOUBLE, ENDLESS, PATIENCE, all_busy, pool_threads, until, x


def test_closing_finishes_what_was_taken_and_ends_the_threads(device):
    before = pool_threads()
    with tb.PredictorPool(tb.Config(DOUBLE, device=device), 2) as pool:
        predictors = [*pool.for_each(lambda predictor: predictor), pool.retrieve(0)]
        futures = [pool.submit(x(n)) for n in range(50)]
    assert [future.result(0)["y"].item() for future in futures] == [*range(0, 100, 2)]
    assert pool_threads() <= before
    for predictor in predictors:
        with pytest.raises(tb.ClosedError):
            predictor.run()


def test_a_closed_pool_refuses_work_and_may_be_closed_again():
    pool = tb.PredictorPool(DOUBLE, 1)
    pool.close()
    pool.close()
    for call in (pool.submit, pool.predict, lambda _: pool.retrieve(0), lambda r: list(pool.map([r]))):
        with pytest.raises(tb.ClosedError, match="pool is closed"):
            call(x(1))


def test_closing_cancels_endless_runs_and_fails_the_queue():
    before = pool_threads()
    pool = tb.PredictorPool(COUNT, 2)
    futures = [pool.submit(ENDLESS) for _ in range(6)]
    pool.close(timeout=0.05)
    assert [type(future.exception(0)) for future in futures] == [tb.ClosedError] * 6
    until(lambda: pool_threads() <= before)


def test_closing_cancels_an_endless_run_on_a_retrieved_predictor():
    with ThreadPoolExecutor(1) as caller:
        pool = tb.PredictorPool(COUNT, 1)
        predictor = pool.retrieve(0)
        running = caller.submit(predictor.predict, ENDLESS, timeout=PATIENCE)
        until(lambda: predictor._guard.control.runs)
        pool.close(timeout=0)
        assert type(running.exception()) is tb.RunCancelledError


def test_closing_leaves_behind_a_function_that_does_not_return(monkeypatch):
    monkeypatch.setattr(dispatcher, "STOP_SECONDS", 0.05)
    before = pool_threads()
    pool = tb.PredictorPool(DOUBLE, 1)
    with all_busy(pool) as [stuck]:
        pool.close(timeout=0)
        assert isinstance(stuck.exception(0), tb.ClosedError)
    until(lambda: pool_threads() <= before)


def test_closing_wakes_everyone_who_waits_and_spares_an_acquired_member():
    pool = tb.PredictorPool(DOUBLE, 1, max_queue=1)
    with ThreadPoolExecutor(2) as callers, pool.acquire() as mine:
        borrowing = callers.submit(pool.predict, x(1))
        until(pool.queued)
        submitting = callers.submit(pool.submit, x(1))
        until(lambda: pool._dispatcher.queue.outside)
        pool.close(timeout=None)
        assert [type(each.exception(PATIENCE)) for each in (borrowing, submitting)] == [tb.ClosedError] * 2
        assert mine.predict(x(1))["y"] == [2]
    with pytest.raises(tb.ClosedError):
        mine.run()


def test_a_member_may_close_its_own_pool():
    pool = tb.PredictorPool(DOUBLE, 1)
    with all_busy(pool):
        closing, last = pool.submit_call(lambda _: pool.close(timeout=None)), pool.submit(x(1))
    assert (closing.result(PATIENCE), last.result(PATIENCE)["y"]) == (None, [2])


def test_an_error_in_the_with_block_does_not_wait_for_the_queue():
    futures = []

    def interrupted():
        with tb.PredictorPool(COUNT, 1) as pool:
            futures.extend([pool.submit({"n": 500_000}), pool.submit({"n": 1})])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert isinstance(futures[1].exception(0), tb.ClosedError)


@pytest.mark.parametrize("timeout", [0, None])
def test_closing_amid_traffic_settles_every_request(timeout):
    def client(number):
        try:
            while True:
                futures.append(future := pool.submit(x(number)))
                if number == 0:
                    future.cancel()
                elif number == 1:
                    assert pool.predict(x(7))["y"] == [14]
        except tb.ClosedError:
            return number

    for _ in range(10):
        futures, pool = [], tb.PredictorPool(DOUBLE, 2, max_queue=3)
        with ThreadPoolExecutor(6) as threads:
            clients = threads.map(client, range(4), timeout=PATIENCE)
            until(lambda futures=futures: len(futures) > 40)
            list(threads.map(pool.close, [timeout] * 2, timeout=PATIENCE))
            assert list(clients) == [0, 1, 2, 3]
        outcomes = {type(future.exception(PATIENCE)) for future in futures if not future.cancelled()}
        assert outcomes <= {type(None), tb.ClosedError}


def test_a_dropped_pool_finishes_its_work_and_frees_everything():
    before, finish = pool_threads(), threading.Event()
    pool = tb.PredictorPool(DOUBLE, 1)
    first = pool.submit_call(lambda predictor: finish.wait(PATIENCE) and weakref.ref(predictor))
    second = pool.submit(x(1))
    del pool
    gc.collect()
    finish.set()
    assert second.result(PATIENCE)["y"] == [2]
    until(lambda: pool_threads() <= before)
    gc.collect()
    assert first.result()() is None


def run_program(text):
    program = f"import os, sys, tensorbind as tb\nfrom tests.pool.support import *\n{text}"
    root = Path(__file__).parents[2]
    return subprocess.run(
        [sys.executable, "-c", program], cwd=root, capture_output=True, text=True, timeout=PATIENCE
    )


def test_a_program_exits_cleanly_with_an_endless_run_in_an_open_pool():
    result = run_program("pool = tb.PredictorPool(COUNT, 2); [pool.submit(ENDLESS) for _ in range(4)]")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_is_refused_and_the_parent_carries_on():
    result = run_program("""
pool = tb.PredictorPool(tb.Config(DOUBLE, threads=2), 2)
pool.submit(x(1)).result()
if os.fork() == 0:
    try:
        pool.submit(x(1))
    except tb.ClosedError as error:
        pool.close()
        sys.exit("forked" not in str(error))
print(os.wait()[1], pool.submit(x(2)).result()["y"])
""")
    assert result.stdout == "0 [4.]\n"

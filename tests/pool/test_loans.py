"""Nothing passes from one caller of a pool to the next."""

import asyncio
import pickle
from contextlib import suppress

import numpy as np
import pytest

import tensorbind as tb
from tests.pool.support import DOUBLE, x
from tests.support.graphs import handles
from tests.support.interrupts import at_every_point


def in_a_block(pool, function):
    with pool.acquire() as predictor:
        return function(predictor)


async def in_an_async_block(pool, function):
    async with pool.acquire_async() as predictor:
        return function(predictor)


LOANS = {
    "acquire": in_a_block,
    "acquire_async": lambda pool, function: asyncio.run(in_an_async_block(pool, function)),
    "submit_call": lambda pool, function: pool.submit_call(function).result(),
    "call_async": lambda pool, function: asyncio.run(pool.call_async(function)),
    "for_each": lambda pool, function: pool.for_each(function)[0],
}


@pytest.mark.parametrize("fails", [False, True], ids=["returns", "raises"])
@pytest.mark.parametrize("loan", LOANS)
def test_what_was_lent_raises_once_the_loan_ends_and_results_stay(loan, fails):
    kept = []

    def keep(predictor):
        kept.extend([predictor, *predictor.run(x(1)), *handles(predictor, "x", "y")])
        kept.extend([kept[-1].data(), kept[-1].copy_to_cpu])
        return 1 / (not fails)

    with tb.PredictorPool(DOUBLE, 1) as pool:
        with suppress(ZeroDivisionError):
            LOANS[loan](pool, keep)
        old, result, given, output, view, read = kept
        with pool.acquire() as new:
            new.run(x(21))
            for call in (
                *(read, output.data, output.shape, output.lod, given.copy_to_cpu, given.unset),
                *(old.run, old.stats, old.clone, old.reset_state, old.run_async),
                lambda: old.predict(x(5)),
                lambda: old.get_output_handle("y"),
                lambda: given.copy_from_cpu(np.ones(1, np.float32)),
                lambda: np.from_dlpack(output),
                lambda: tb.Tensor().share_external_data(output),
                lambda: tb.Tensor().copy_from(output),
            ):
                with pytest.raises(tb.ClosedError, match="loan has ended"):
                    call()
            old.cancel()
            old.close()
            new.run()
            assert new.get_output_handle("y").copy_to_cpu() == [42]
        assert (result.copy_to_cpu(), view, repr(output)) == ([2], [2], "OutputHandle(closed)")


def test_an_interrupted_block_still_ends_its_loan():
    kept = []

    def prepare():
        kept.clear()
        return tb.PredictorPool(tb.Config(DOUBLE, threads=1), 1)

    def check(pool):
        pool.predict(x(21), wait=30)
        for handle in kept:
            with pytest.raises(tb.ClosedError):
                handle.copy_to_cpu()
        pool.close()

    at_every_point(prepare, lambda pool: in_a_block(pool, lambda p: kept.extend(handles(p, "y"))), check)


def reachable(value):
    """The bytes of an array or buffer, and of all that it is a view of."""
    seen = b""
    while isinstance(value, np.ndarray | memoryview):
        seen += value.tobytes()
        value = value.base if isinstance(value, np.ndarray) else value.obj
    return seen


def out_of_band(tensor):
    buffers = []
    pickle.dumps(tensor, 5, buffer_callback=buffers.append)
    return buffers[0].raw()


def widened(tensor):
    with suppress(tb.TensorbindError):
        tensor.set_layout(tb.Layout([8], "float32"))
    return tensor.copy_to_cpu()


@pytest.mark.parametrize("look", [tb.Tensor.data, lambda t: t.data(), np.asarray, out_of_band, widened])
@pytest.mark.parametrize("which", ["input", "output", "result", "slice"])
def test_no_view_shows_the_bytes_of_an_earlier_caller(which, look):
    with tb.PredictorPool(DOUBLE, 1) as pool:
        pool.predict(x(*[21] * 8))
        with pool.acquire() as predictor:
            tensor = predictor.run(x(1, 1))[0]
            if which != "result":
                tensor = tensor[:1] if which == "slice" else handles(predictor, "xy"[which == "output"])[0]
            seen = set(np.frombuffer(reachable(look(tensor)), np.float32))
    assert seen
    assert seen <= {0, 1, 2}


def test_a_view_of_an_input_neither_sees_nor_disturbs_the_next_caller():
    def view_of_x(predictor):
        predictor.run(x(1, 1))
        return predictor.get_input_handle("x").mutable_data()[:]

    with tb.PredictorPool(DOUBLE, 1) as pool:
        view = in_a_block(pool, view_of_x)
        with pool.acquire() as predictor:
            predictor.get_input_handle("x").copy_from_cpu([3.0, 4.0])
            assert view.tolist() == [1, 1]
            view[:] = 9
            assert predictor.predict({})["y"].tolist() == [6, 8]

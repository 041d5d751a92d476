"""An exception at any point of a call leaves the new run or a cleanly failed one, and never a mixture."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import tensorbind as tb
from tests.support.graphs import NEGATE, floats, handles, predictor
from tests.support.interrupts import at_every_point
from tests.support.programs import run_program

TWO = """(float[n] a, float[n] b) => (float[n] sum, float[n] difference) {
    sum = Add(a, b) difference = Sub(a, b)
}"""
STATE = """(float[1] x, float[1] g, float[1, past] h) => (float[1] g2, float[1, total] h2, float[1] y) {
    g2 = Add(g, x) zero = Constant<value_ints = [0]>() row = Unsqueeze(x, zero) h2 = Concat<axis = 1>(h, row)
    y = Identity(g2)
}"""


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, pytest.mark.slow])])
def device(request):
    """A call on a GPU has several times the points."""
    return request.param


@pytest.fixture(scope="module")
def elsewhere():
    """Runs a function on another thread, which a lock that this one has leaked would refuse."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda function, *arguments: thread.submit(function, *arguments).result(30)


def read(handle):
    with suppress(tb.NotReadyError):
        return handle.copy_to_cpu().tolist()


def full(size, value):
    return np.full(size, value, np.float32)


def feed(size):
    return {"a": full(size, 30), "b": full(size, 20)}


CALLS = {
    "predict": lambda p, size: p.predict(feed(size)),
    "run on lists": lambda p, size: p.run([[30.0] * size, [20.0] * size]),
    "with a timeout": lambda p, size: p.predict(feed(size), timeout=60),
    "run_async": lambda p, size: p.run_async(feed(size)),
    "warmup": lambda p, size: p.warmup(feed(size), runs=1),
    "shrink": lambda p, size: p.try_shrink_memory(),
}


@pytest.mark.parametrize("size", [2, 3], ids=["same shape", "new shape"])
@pytest.mark.parametrize("call", CALLS)
def test_a_run_is_all_old_or_all_new_or_refused(device, elsewhere, call, size):
    original, held, futures = predictor(TWO, device), [], []

    def prepare():
        p = original.clone()
        for _ in range(3):
            held[:] = p.run([full(2, 3), full(2, 2)])
        return p

    def check(p):
        while futures:
            futures.pop().result(30)
        whole = [[[5, 5], [1, 1]], [[50] * size, [10] * size], [None, None]]
        outputs = handles(p, "sum", "difference")
        assert list(map(read, outputs)) in whole
        with suppress(tb.NotReadyError):
            p.run()
        assert list(map(read, outputs)) in whole
        for value in 7, 8, 9:
            results = elsewhere(p.predict, {"a": full(size, value), "b": full(size, 1)})
            assert [results["sum"][0], results["difference"][0]] == [value + 1, value - 1]
        assert list(map(read, held)) == whole[0]

    def act(p):
        result = CALLS[call](p, size)
        futures[:] = [result] if call == "run_async" else []

    at_every_point(prepare, act, check)


FILLS = {
    "copy": lambda x, data: x.copy_from_cpu(data),
    "copy and convert": lambda x, data: x.copy_from_cpu(data.astype(float)),
    "share": lambda x, data: x.share_external_data(data),
    "sequences": lambda x, data: x.copy_from_sequences([data[:1], data[1:]]),
}


@pytest.mark.parametrize("shape", [(2, 2), (4, 1), (3, 1), (50, 2)])
@pytest.mark.parametrize("before", ["copy", "share"])
@pytest.mark.parametrize("fill", FILLS)
def test_an_input_has_its_old_data_or_its_new_data_or_none(device, fill, before, shape):
    original, old, new = predictor(NEGATE, device), floats(2, 2), floats(*shape, start=10)

    def prepare():
        p = original.clone()
        FILLS[before](*handles(p, "x"), old)
        p.run()
        return p

    def check(p):
        x, y = handles(p, "x", "y")
        with suppress(tb.NotReadyError):
            p.run()
            has_lod = fill == "sequences" and read(y) == (-new).tolist()
            assert read(y) in [(-old).tolist(), (-new).tolist()]
            assert (read(x), bool(x.lod())) == ((-y.copy_to_cpu()).tolist(), has_lod)

    at_every_point(prepare, lambda p: FILLS[fill](p.get_input_handle("x"), new), check)


def test_an_output_is_written_to_the_memory_that_it_says():
    original = predictor(NEGATE)

    def prepare():
        p, targets = original.clone(), np.zeros((2, 1, 2), np.float32)
        p.get_output_handle("y").share_external_data(targets[0])
        p.predict({"x": [[1, 2]]})
        return p, targets

    def change(subject):
        y = subject[0].get_output_handle("y")
        y.share_external_data(subject[1][1])
        y.stop_sharing()

    def check(subject):
        p, targets = subject
        assert p.predict({"x": [[3, 4]]})["y"].tolist() == [[-3, -4]]
        assert (targets == -3).sum() == p.get_output_handle("y").is_shared()

    at_every_point(prepare, change, check)


@pytest.mark.parametrize(
    ("call", "after"),
    [
        (lambda p: p.predict({"x": [1]}), 5),
        (lambda p: p.run(), 5),
        (lambda p: p.set_state({"g": [2], "h": [[1, 1]]}), 2),
        (lambda p: p.reset_state(), 0),
    ],
    ids=["predict", "run", "set_state", "reset_state"],
)
def test_the_state_is_never_torn(device, call, after):
    original = predictor(STATE, device, state={"g2": "g", "h2": "h"})

    def prepare():
        p = original.clone()
        for _ in range(4):
            p.predict({"x": [1]})
        return p

    def check(p):
        state = p.get_state()
        steps = state["g"][0]
        assert steps in (4, after)
        assert state["h"].tolist() == [[1] * int(steps)]
        assert read(p.get_output_handle("y")) in (None, [max(steps, 4)])
        assert p.predict({"x": [1]})["y"] == steps + 1

    at_every_point(prepare, call, check)


def test_a_close_that_was_interrupted_can_be_repeated():
    original = predictor(NEGATE)

    def check(p):
        p.close()
        with pytest.raises(tb.ClosedError):
            p.run()

    at_every_point(original.clone, tb.Predictor.close, check)


def in_a_block(pool):
    with pool.acquire() as p:
        p.predict(feed(1))


@pytest.mark.parametrize("started", [False, True], ids=["first call", "later call"])
@pytest.mark.parametrize(
    "call",
    [
        lambda pool: pool.predict(feed(1)),
        lambda pool: pool.submit(feed(1)).result(),
        lambda pool: [future.cancel() for future in [pool.submit(feed(1)) for _ in range(3)]],
        lambda pool: list(pool.map([feed(1)] * 2)),
        lambda pool: pool.for_each(tb.Predictor.threads),
        in_a_block,
    ],
    ids=["predict", "submit", "cancel", "map", "for_each", "acquire"],
)
def test_a_pool_loses_no_member(call, started):
    config = predictor(TWO, threads=1).config()

    def prepare():
        pool = tb.PredictorPool(config, 1, max_queue=1)
        if started:
            pool.submit(feed(1)).result()
        return pool

    def check(pool):
        assert pool.submit(feed(2), wait=30).result(30)["sum"].tolist() == [50, 50]
        assert pool.predict(feed(2), wait=30)["difference"].tolist() == [10, 10]
        pool.for_each(tb.Predictor.threads)
        pool.close()

    at_every_point(prepare, call, check)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_real_signals_leave_no_stale_output():
    p = predictor(NEGATE, threads=1)
    x, y = handles(p, "x", "y")
    x.reshape([1, 1])
    view, kept = x.mutable_data(), []
    earlier = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(300):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, random.uniform(1e-4, 6e-4))
                while True:
                    p.run()
                    kept[:] = [y.data()]
            for value in 10, 20, 30:
                view[:] = value
                p.run()
                assert y.copy_to_cpu() == -value
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)


def test_running_out_of_memory_for_the_results_does_not_advance_the_state(monkeypatch):
    def refuse(*_):
        raise MemoryError("Unable to allocate")

    p = predictor(STATE, state={"g2": "g", "h2": "h"})
    p.predict({"x": [1]})
    with monkeypatch.context() as patch:
        patch.setattr("tensorbind.predictor.outputs.OutputSlot.copy_of", refuse)
        with pytest.raises(tb.OutOfMemoryError, match="Output 'g2'"):
            p.predict({"x": [1]})
    assert p.predict({"x": [1]})["y"] == 2


@pytest.mark.parametrize("traced", ["import", "runs"])
def test_a_tracer_that_reads_variables_changes_neither_results_nor_allocations(traced):
    program = f"""
import sys
def tracer(frame, event, _):
    if "tensorbind" in frame.f_globals.get("__name__", "") and frame.f_code.co_name != "<module>":
        frame.f_locals  # In a module, this breaks comprehensions under Python 3.12.
    return tracer
sys.settrace(tracer if {traced == "import"} else None)
from tests.support.graphs import *
sys.settrace(tracer if {traced == "runs"} else None)
p = predictor(NEGATE)
x, y = handles(p, "x", "y")
kept = []
for value in range(4):
    x.copy_from_cpu(floats(1, 1, start=value)); p.run(); kept.append(y.data())
assert [view.item() for view in kept] == [0, -1, -2, -3]
kept.clear(); p.run()
before = p.stats()["allocations"]
for _ in range(9):
    x.copy_from_cpu(floats(1, 1)); p.run(); y.copy_to_cpu()
assert p.stats()["allocations"] == before
"""
    run_program(program)


ENDLESS = '{"steps": 10**12, "x": [1.0]}'


@pytest.mark.parametrize(
    "work",
    [
        f"p.run_async({ENDLESS})",
        f"threading.Thread(target=p.predict, args=[{ENDLESS}], daemon=True).start()",
        f"threading.Thread(target=pool.predict, args=[{ENDLESS}], daemon=True).start()",
        f"futures = [pool.submit({ENDLESS}) for _ in range(3)]",
        "threading.Thread(target=lambda: [p.predict(SHORT) for _ in iter(int, 1)], daemon=True).start()",
    ],
    ids=["run_async", "daemon thread", "daemon thread in a pool", "submit", "many short runs"],
)
def test_a_program_may_end_with_work_in_flight(work):
    program = f"""
import atexit, threading, time
SHORT = {{"steps": 300, "x": [1.0]}}
atexit.register(lambda: print(other.predict(SHORT)["y"]))
from tests.support.graphs import *
p, other, pool = predictor(COUNT), predictor(COUNT), tb.PredictorPool(COUNT, 1)
{work}
time.sleep(0.1)
"""
    ended = run_program(program)
    assert (ended.stdout, ended.stderr) == ("[301.]\n", "")

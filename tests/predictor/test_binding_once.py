"""With shapes that repeat or can be foreseen, nothing is bound, allocated or run twice."""

import gc
import weakref
from collections import Counter

import numpy as np
import pytest

from tensorbind.memory.storage import Storage
from tensorbind.runtime import output_shapes as forecast
from tensorbind.runtime import runner
from tensorbind.runtime.session import Session
from tests.support.graphs import NEGATE, NONZERO, floats, handles, predictor


@pytest.fixture
def counts(monkeypatch):
    counted = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: counted.update([name]) or original(*a, **k))

    for owner, name in (
        (runner, "bind"),
        (runner, "collect"),
        (Storage, "allocate"),
        (Session, "shrink_arena"),
    ):
        count(owner, name)
    return counted


@pytest.mark.parametrize("read", ["copy_to_cpu", "data"])
def test_unchanged_shapes_bind_and_allocate_nothing(counts, read):
    p = predictor(NEGATE)
    x, y = handles(p, "x", "y")
    for turn in range(50):
        if turn == 3:
            assert counts["bind"]
            counts.clear()
        x.copy_from_cpu(floats(4, 4, start=turn))
        p.run()
        result = getattr(y, read)()
        assert result[0, 0] == -turn
    assert not counts


def test_declared_shapes_let_new_shapes_be_written_in_place(counts):
    p = predictor(NEGATE)
    for rows in range(1, 21):
        p.run([floats(rows, 2)])
    assert (counts["bind"], counts["collect"]) == (20, 0)


def test_a_shape_that_depends_on_data_is_guessed_wrongly_once(counts):
    p = predictor(NONZERO)
    for turn in range(20):
        p.run([np.arange(8) <= turn % 8])
    assert counts["bind"] == 21


def test_a_large_result_of_unforeseen_shape_is_not_copied_and_is_then_reused(counts):
    p = predictor("(float[n] x) => (float[m] y) { y = Concat<axis=0>(x, x) }")
    handles(p, "x")[0].share_external_data(floats(100_000))
    addresses = {p.run() and handles(p, "y")[0].data_ptr() for _ in range(4)}
    assert (len(addresses), counts["allocate"]) == (1, 0)


def test_the_caches_stay_bounded_over_many_shapes():
    p = predictor(NEGATE)
    for rows in range(600):
        p.run([floats(rows, 1)])
    assert len(p._executor.runner._bindings) == runner.MOST_BINDINGS
    assert len(p._executor.runner._forecast._learned) == forecast.MOST_SIGNATURES


def test_a_growing_cache_is_foreseen_and_grows_geometrically(counts):
    text = """(float[1, new] x, float[1, past] cache) => (float[1, total] grown) {
        grown = Concat<axis=1>(cache, x)
    }"""
    p = predictor(text, state={"grown": "cache"})
    p.predict({"x": floats(1, 5)})
    for step in range(5, 1000):
        p.predict({"x": [[step]]})
    np.testing.assert_array_equal(p.get_state()["cache"], floats(1, 1000))
    assert counts["collect"] == 2
    assert counts["allocate"] < 40


def test_shrinking_after_every_run_backs_off_until_it_is_asked_twice(counts, monkeypatch):
    monkeypatch.setattr("tensorbind.predictor.backoff._SECONDS_BETWEEN", 1e9)
    p = predictor(NEGATE)
    for _ in range(50):
        p.run([floats(2, 2)])
        p.try_shrink_memory()
    before = counts["shrink_arena"]
    p.try_shrink_memory()
    assert before < 6
    assert counts["shrink_arena"] == before + 1


@pytest.mark.parametrize("state", [None, {"y": "h"}])
def test_alternating_runs_skip_the_runner_and_never_touch_a_held_result(monkeypatch, state):
    p = predictor(
        "(float[1] x, float[1] h) => (float[1] y, float[1] z) { y = Add(h, x) z = Neg(x) }", state=state
    )
    x, h, y, z = handles(p, "x", "h", "y", "z")
    h.copy_from_cpu([0])
    kept, total = [], 0
    for turn in range(30):
        with monkeypatch.context() as patched:
            if 5 < turn < 20:
                patched.delattr(runner.Runner, "run")
            x.copy_from_cpu(np.float32([turn]))
            p.run()
        total = total + turn if state else turn
        assert all(view == value for view, value in kept)
        kept = [*(kept if turn > 20 else []), (y.data(), total)]
        assert (y.copy_to_cpu(), z.copy_to_cpu(), h.copy_to_cpu()) == (total, -turn, total if state else 0)


def test_dropping_a_predictor_frees_the_model_without_the_garbage_collector():
    p = predictor("(float[1] x, float[1] h) => (float[1] y) { y = Add(h, x) }", state={"y": "h"})
    for _ in range(5):
        p.predict({"x": floats(1)})
    session = weakref.ref(p._session().model.session._sess)
    gc.disable()
    try:
        del p
        assert session() is None
    finally:
        gc.enable()

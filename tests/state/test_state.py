import pickle
from pathlib import Path

import numpy as np
import pytest

import tensorbind as tb
from tests.support.graphs import COUNT, floats, handles, model, predictor

SUM = "(float[batch, 2] x, float[batch, 2] h) => (float[batch, 2] next) { next = Add(h, x) }"
CACHES = """(float[batch, new] x, float[batch, past] "past.0", float[batch, past] "past.1")
    => (float[batch, total] "present.0", float[batch, total] "present.1") {
    negated = Neg(x)
    "present.0" = Concat<axis=1>("past.0", x)
    "present.1" = Concat<axis=1>("past.1", negated)
}"""
UNNAMED_CACHE = "(float[1, 1] x, float[1, ?] past) => (float[1, ?] now) { now = Concat<axis=1>(past, x) }"


@pytest.fixture(params=[False, "auto"], ids=["plain", "graphs"])
def summing(request, device):
    return predictor(SUM, device, state={"next": "h"}, cuda_graphs=request.param)


def add(p, value=1, rows=1):
    return p.predict({"x": np.full((rows, 2), value, np.float32)})["next"][-1, 0]


def test_state_starts_at_zero_in_the_batchs_size_and_advances(summing):
    assert [add(summing, rows=3) for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    summing.reset_state()
    assert [add(summing, 2) for _ in range(2)] == [2, 4]


def test_buffers_swap_and_are_not_copied(summing):
    h, following = handles(summing, "h", "next")
    addresses = set()
    for _ in range(8):
        add(summing)
        assert h.data_ptr() == following.data_ptr()
        addresses.add(h.data_ptr())
    assert len(addresses) == 2


def test_state_never_leaves_the_gpu(mock):
    p = predictor(SUM, "cuda", state={"next": "h"})
    add(p)
    mock.reset_counts()
    for _ in range(5):
        p.run()
    assert mock.copied() == {"h2d": 5 * handles(p, "x")[0].nbytes()}  # A small input goes with each launch.
    assert p.get_state()["h"].tolist() == [[6, 6]]


def test_held_state_results_never_change(summing):
    held = [summing.run([[[1, 1]]])[0] for _ in range(5)]
    (h,) = handles(summing, "h")
    h.copy_from_cpu([[50, 50]])
    held += summing.run([[[1, 1]]])
    h[0, 0] = 7
    held += summing.run([[[1, 1]]])
    h.fill_zero()
    assert add(summing) == 1
    assert [tensor.copy_to_cpu()[0, 0] for tensor in held] == [1, 2, 3, 4, 5, 51, 8]


def test_state_is_saved_restored_and_separate_in_clones(summing):
    assert summing.get_state()["h"].tolist() == [[0, 0]]
    add(summing, 5)
    saved = pickle.loads(pickle.dumps(summing.get_state()))
    clone = summing.clone()
    assert (add(clone), add(summing)) == (1, 6)
    clone.set_state(saved)
    saved["h"][:] = 100
    assert (add(clone), add(summing)) == (6, 7)


def test_state_saved_in_format_1_opens():
    p = predictor(SUM, state={"next": "h"})
    p.set_state(pickle.loads((Path(__file__).parent / "state_v1.pickle").read_bytes()))
    assert p.predict({"x": [[1, 1]]})["next"].tolist() == [[4, 5]]


def test_state_from_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("tensorbind.state.saved.FORMAT_VERSION", 3)
        stored = pickle.dumps(tb.SavedState({"tensorbind.lengths": np.array([1])}))
    with pytest.raises(tb.ArgumentError, match="Upgrade"):
        pickle.loads(stored)


def test_a_failed_run_and_a_warm_up_leave_the_state(summing):
    add(summing, rows=2)
    with pytest.raises(tb.ShapeError):
        add(summing, rows=3)
    summing.warmup()
    summing.try_shrink_memory()
    assert add(summing, rows=2) == 2


def test_a_cancelled_run_leaves_the_state():
    p = predictor(COUNT, state={"y": "x"})
    p.predict({"steps": 3})
    with pytest.raises(tb.RunTimeoutError):
        p.predict({"steps": 10**12}, timeout=0.02)
    assert p.predict({"steps": 1})["y"] == 4


def test_a_pattern_pairs_caches_that_start_empty_and_grow(device):
    p = predictor(CACHES, device, state={"present.*": "past.*"})
    assert p.state_pairs() == {"present.0": "past.0", "present.1": "past.1"}
    for _ in range(2):
        p.reset_state()
        for start, size in (0, 3), (3, 1), (4, 1), (5, 2), (7, 1):
            results = p.predict({"x": floats(1, size, start=start)})
        np.testing.assert_array_equal(results["present.1"], -floats(1, 8))


def test_a_bad_state_changes_none_of_it():
    p = predictor(CACHES, state={"present.*": "past.*"})
    p.run([[[1]]])
    for state, message in [
        ({"past.0": floats(1, 2)}, r"lacks \['past.1'\]"),
        ({"past.0": floats(1, 2), "past.1": floats(2)}, "'past.1' takes rank 2"),
        ({"past.0": floats(1, 2), "x": floats(1, 2)}, "no state input 'x'"),
    ]:
        with pytest.raises(tb.TensorbindError, match=message):
            p.set_state(state)
    assert p.get_state()["past.0"].tolist() == [[1]]


def test_an_axis_that_may_grow_is_not_guessed_in_silence():
    with pytest.raises(tb.ConfigError, match="'grows'"):
        predictor(UNNAMED_CACHE, state={"now": "past"}).predict({"x": [[5]]})
    restored = predictor(UNNAMED_CACHE, state={"now": "past"})
    restored.set_state(restored.get_state())
    named_alike = "(float[1, n] x, float[1, n] past) => (float[1, m] now) { now = Concat<axis=1>(past, x) }"
    for p in restored, predictor(named_alike, state={"now": "past"}):
        with pytest.raises(tb.ConfigError, match="'grows'"):
            p.predict({"x": [[5]]})
    long_form = tb.State(input="past", shape=[1, 1], grows=1, fill=9)
    assert predictor(UNNAMED_CACHE, state={"now": long_form}).predict({"x": [[5]]})["now"].tolist() == [
        [9, 5]
    ]


def test_the_batch_size_comes_from_an_input_whose_first_axis_varies():
    p = predictor("(float[4] c, float[n] x, float[?] h) => (float[?] y) { y = Add(h, x) }", state={"y": "h"})
    assert p.predict({"c": floats(4), "x": [1, 2]})["y"].tolist() == [1, 2]


def test_a_default_in_the_model_is_not_replaced_by_zeros_in_silence():
    source = model("(float[1] x, float[1] h) => (float[1] y) { y = Add(h, x) }", h=floats(1, start=10))
    with pytest.raises(tb.ConfigError, match="has a default"):
        predictor(source, state={"y": "h"})
    assert predictor(source, state={"y": {"input": "h", "shape": [1], "fill": 10}}).run([[1]])[0].data() == 11


def test_state_offers_no_lasting_view_and_no_shared_output(summing):
    h, following = handles(summing, "h", "next")
    for call in h.mutable_data, lambda: following.share_external_data(floats(1, 2)):
        with pytest.raises(tb.SharingError, match="state"):
            call()
    h.share_external_data(first := floats(1, 2, start=4))
    assert [add(summing) for _ in range(3)] == [5, 6, 7]
    assert first.tolist() == [[4, 5]]


MIXED = model("""(float[2] a, int64[2] i, float[3] b, float[?, ?] open)
    => (float[2] y, float[2] z, float[?, ?] same) {
    y = Neg(a) z = Abs(a) same = Neg(open)
}""")


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"yy": "a"}, "no output 'yy'. Did you mean 'y'"),
        ({"a": "y"}, "{output: input}"),
        ({"y": "aa"}, "no input 'aa'"),
        ({"p*": "a*"}, r"no output 'p\*'"),
        ({"y*": "a"}, "same number"),
        ({"y": "i"}, "float32 and the other int64"),
        ({"y": "b"}, r"\[2\] and the other \[3\]"),
        ({"y": "a", "z": "a"}, "two pairs"),
        ({"same": "open"}, "does not follow"),
        ({"y": {"input": "a", "shape": [3]}}, "takes shape"),
        ({"y": {"input": "a", "grows": 0}}, "cannot grow"),
    ],
)
def test_a_pair_that_cannot_work_fails_at_load(state, message):
    with pytest.raises(tb.ConfigError, match=message):
        predictor(MIXED, state=state)


@pytest.mark.parametrize(("first", "then"), [(3, 1), (1, 3), (3, 2)])
@pytest.mark.parametrize("form", ["named", "unnamed", "stated", "restored", "batch second"])
def test_state_is_not_broadcast_when_the_batch_changes(device, form, first, then):
    text = {"unnamed": SUM.replace("batch", "?"), "batch second": SUM.replace("batch, 2", "2, batch")}
    pair = tb.State(input="h", shape=[first, 2]) if form == "stated" else "h"
    p = predictor(text.get(form, SUM), device, state={"next": pair})

    def step(rows):
        return p.predict({"x": np.ones((2, rows) if form == "batch second" else (rows, 2))})["next"][0, 0]

    p.set_state({"h": np.ones((first, 2))}) if form == "restored" else step(first)
    with pytest.raises(tb.ShapeError, match=r"State input 'h'.*reset_state\(\)"):
        step(then)
    assert step(first) == 2
    if form != "stated":
        p.reset_state()
        assert step(then) == 1

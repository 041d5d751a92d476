"""With shapes that repeat or can be foreseen, nothing is bound, allocated or run twice."""

import gc
import weakref

import numpy as np
import onnx
import pytest

import tensorbind as tb
from tensorbind.runtime import table
from tensorbind.runtime.session import Session
from tests.support.graphs import NEGATE, NONZERO, floats, handles, model, predictor, session

SLOW_STEPS = "binds", "allocations", "reruns"


def slow_steps(p):
    return [p.stats()[name] for name in SLOW_STEPS]


def copying(p, x, y, data):
    x.copy_from_cpu(data)
    p.run()
    return y.copy_to_cpu()


def reshaping(p, x, y, data):
    x.reshape(list(data.shape))
    return copying(p, x, y, data)


def viewing(p, x, y, data):
    x.share_external_data(data)
    p.run()
    return y.data()


def writing_in_place(p, x, y, data):
    x.reshape(data.shape)
    x.mutable_data("cpu")[...] = data
    p.run(timeout=60)
    return y.copy_to_cpu()


def with_lod(p, x, y, data):
    x.set_lod([[0, 1, len(data)]])
    result = copying(p, x, y, data)
    assert y.lod() == x.lod()
    return result


@pytest.mark.parametrize("rows", [[4], [3, 1, 5, 2, 4]], ids=["one shape", "five shapes"])
@pytest.mark.parametrize(
    "loop",
    [
        *(copying, reshaping, viewing, writing_in_place, with_lod),
        lambda p, x, y, data: p.predict({"x": data})["y"],
        lambda p, x, y, data: p.run([data])[0],
        lambda p, x, y, data: p.run_async({"x": data}).result()["y"],
    ],
)
def test_a_loop_over_shapes_that_it_has_seen_takes_no_slow_step(device, loop, rows):
    p = predictor(NEGATE, device)
    arrays, tensors = [floats(count, 4) for count in rows], handles(p, "x", "y")
    for turn in range(12):
        if turn == 5:
            warm = slow_steps(p)
        for data in arrays:
            data += 1
            result = loop(p, *tensors, data)
            np.testing.assert_array_equal(result, -data)
    assert warm[0] > 0
    assert slow_steps(p) == warm
    assert p.stats()["runs"] == 12 * len(rows)


def test_shared_outputs_that_alternate_are_bound_once_each():
    p = predictor(NEGATE)
    x, y = handles(p, "x", "y")
    targets = np.empty((2, 3, 3), np.float32)
    for turn in range(10):
        y.share_external_data(targets[turn % 2])
        copying(p, x, y, floats(3, 3, start=turn))
        assert targets[turn % 2, 0, 0] == -turn
    assert slow_steps(p) == [2, 1, 0]


def test_declared_shapes_let_new_shapes_be_written_in_place():
    p = predictor(NEGATE)
    for rows in range(20, 0, -1):
        p.predict({"x": floats(rows, 2)})
    assert slow_steps(p) == [20, 2, 0]


def test_a_shape_that_depends_on_data_is_guessed_wrongly_once():
    p = predictor(NONZERO)
    for turn in range(20):
        assert p.run([np.arange(8) <= turn % 8])[0].shape() == [1, turn % 8 + 1]
    assert (p.stats()["binds"], p.stats()["reruns"]) == (21, 1)


def test_a_wrong_guess_drops_only_its_own_entry():
    p = predictor(NONZERO)
    for data in [1, 1], [1, 1], [1], [1], [1, 0]:
        p.predict({"x": data})
    before = slow_steps(p)
    assert p.predict({"x": [1]})["y"].tolist() == [[0]]
    assert before[2] == 1
    assert slow_steps(p) == before


NOISE = "n = RandomUniform<shape = [6], seed = 3.0>()"
IN_A_BRANCH = f"""t = Constant<value = bool {{1}}>()
    r = If(t) <then_branch = a () => (float[6] n) {{ {NOISE} }},
        else_branch = b () => (float[6] e) {{ e = Neg(x) }}>"""
DROPOUT = "h = Constant<value_float = 0.5>() t = Constant<value = bool {1}>() r = Dropout<seed = 3>(x, h, t)"


@pytest.mark.parametrize("drawing", [f"{NOISE} r = Identity(n)", IN_A_BRANCH, DROPOUT])
def test_a_random_graph_is_never_run_on_a_guess(drawing):
    source = model(
        f"(float[6] x) => (float[k] y) {{ {drawing} keep = Cast<to = 9>(x) y = Compress(r, keep) }}"
    )
    p, reference = predictor(source), session(source)
    for count in 2, 2, 5, 1, 1, 6:
        x = np.float32(np.arange(6) < count)
        np.testing.assert_array_equal(p.predict({"x": x})["y"], reference.run(None, {"x": x})[0])
    assert p.stats()["reruns"] == 0


def test_an_operators_name_in_a_weight_or_a_node_name_does_not_make_a_graph_random():
    proto = onnx.load_from_string(NEGATE)
    proto.graph.node[0].name = "RandomUniform"
    proto.graph.initializer.append(
        onnx.numpy_helper.from_array(np.frombuffer(b'"\x0dRandomUniform', "u1"), "w")
    )
    p = predictor(proto.SerializeToString())
    for _ in range(3):
        p.predict({"x": floats(1, 1)})
    assert p.stats()["binds"] == 1


def test_a_large_result_of_unforeseen_shape_is_not_copied_and_is_then_reused():
    p = predictor("(float[n] x) => (float[m] y) { y = Concat<axis=0>(x, x) }")
    handles(p, "x")[0].share_external_data(floats(100_000))
    addresses = {p.run() and handles(p, "y")[0].data_ptr() for _ in range(4)}
    assert (len(addresses), p.stats()["allocations"]) == (1, 0)


def test_the_table_stays_bounded_over_many_shapes():
    p = predictor(NEGATE)
    for rows in range(600):
        p.run([floats(rows, 1)])
    assert len(p._executor.runner._table) == table.MOST_KEYS


def test_the_table_keeps_no_outgrown_buffer_or_shared_array_alive():
    p = predictor(NEGATE)
    x, y = handles(p, "x", "y")
    copying(p, x, y, floats(2, 2))
    owners = [weakref.ref(handle._slot.region.storage.owner) for handle in (x, y)]
    source, target = floats(9, 9), floats(9, 9)
    copying(p, x, y, source)
    x.share_external_data(source)
    y.share_external_data(target)
    p.run()
    owners += map(weakref.ref, (source, target))
    del source, target
    y.stop_sharing()
    copying(p, x, y, floats(50, 50))
    assert [owner() for owner in owners] == [None] * 4


def test_a_growing_cache_is_foreseen_and_grows_geometrically():
    text = """(float[1, new] x, float[1, past] cache) => (float[1, total] grown) {
        grown = Concat<axis=1>(cache, x)
    }"""
    p = predictor(text, state={"grown": "cache"})
    p.predict({"x": floats(1, 5)})
    for step in range(5, 1000):
        p.predict({"x": [[step]]})
    np.testing.assert_array_equal(p.get_state()["cache"], floats(1, 1000))
    assert p.stats()["reruns"] == 0
    assert p.stats()["allocations"] < 40


def test_sharing_many_tensors_refuses_the_one_overlap_among_them():
    pairs = range(200)
    inputs, outputs = (", ".join(f"float[4] {side}{i}" for i in pairs) for side in "xy")
    p = predictor(f"({inputs}) => ({outputs}) {{ {' '.join(f'y{i} = Neg(x{i})' for i in pairs)} }}")
    sources, targets = floats(200, 4), floats(200, 4)
    for i in pairs:
        p.get_input_handle(f"x{i}").share_external_data(sources[i])
        p.get_output_handle(f"y{i}").share_external_data(targets[i])
    with pytest.raises(tb.SharingError, match="output 'y77'"):
        p.get_input_handle("x3").share_external_data(targets.ravel()[308:312])
    with pytest.raises(tb.SharingError, match="input 'x150'"):
        p.get_output_handle("y3").share_external_data(sources[150])
    p.run()
    np.testing.assert_array_equal(targets, -sources)


def test_shrinking_after_every_run_backs_off_until_it_is_asked_twice(monkeypatch):
    shrinks = []
    monkeypatch.setattr(Session, "shrink_arena", lambda _: shrinks.append(1))
    monkeypatch.setattr("tensorbind.predictor.backoff._SECONDS_BETWEEN", 1e9)
    p = predictor(NEGATE)
    for _ in range(50):
        p.run([floats(2, 2)])
        p.try_shrink_memory()
    before = len(shrinks)
    p.try_shrink_memory()
    assert before < 6
    assert len(shrinks) == before + 1


@pytest.mark.parametrize("state", [None, {"y": "h"}])
def test_alternating_runs_bind_nothing_and_never_touch_a_held_result(state):
    p = predictor(
        "(float[1] x, float[1] h) => (float[1] y, float[1] z) { y = Add(h, x) z = Neg(x) }", state=state
    )
    x, h, y, z = handles(p, "x", "h", "y", "z")
    h.copy_from_cpu([0])
    kept, total = [], 0
    for turn in range(30):
        before = slow_steps(p)
        x.copy_from_cpu(np.float32([turn]))
        p.run()
        assert slow_steps(p) == before or not 5 < turn < 20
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

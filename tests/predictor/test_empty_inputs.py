"""An empty input never brings back an earlier run's values."""

import numpy as np
import pytest

import tensorbind as tb
from tests.support.graphs import handles, model, predictor, session

PRODUCT = "(uint8[m, k] a, uint8[k, 2] b) => (int32[m, 2] y) { y = MatMulInteger(a, b) }"
SCALES = {"s": np.float32(1), "z": np.uint8(0)}
IN_A_BRANCH = """t = Constant<value = bool {1}>()
    p = If(t) <then_branch = one () => (int32[?, ?] u) { u = MatMulInteger(a, b) },
        else_branch = two () => (int32[?, ?] v) { v = Cast<to = 6>(a) }> y = Cast<to = 1>(p)"""


def feed(inner, rows=1):
    return {"a": np.ones((rows, inner), np.uint8), "b": np.full((inner, 2), 21, np.uint8)}


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_an_output_that_no_kernel_writes_is_zero(shared):
    p, target = predictor(PRODUCT), np.empty((1, 2), np.int32)
    if shared:
        p.get_output_handle("y").share_external_data(target)
    assert [p.predict(feed(inner))["y"][0, 0] for inner in (2, 0, 1, 0, 0)] == [42, 0, 21, 0, 0]


def test_outputs_are_zeroed_in_order_with_the_run(device):
    p = predictor("(float[n] x, float[m] e) => (float[n] y, float[m] f) { y = Neg(x) f = Neg(e) }", device)
    for value in 1, 2, 3:
        assert p.predict({"x": [value], "e": []})["y"] == [-value]


@pytest.mark.parametrize(
    ("output", "nodes"),
    [
        ("float[m, 2] y", "p = MatMulInteger(a, b) y = Cast<to = 1>(p)"),
        ("int32[?, ?] y", "c = Concat<axis = 0>(a, a) y = MatMulInteger(c, b)"),
        ("uint8[m, 2] y", "y = QLinearMatMul(a, s, z, b, s, z, s, z)"),
        ("float[m, 2] y", "c = DequantizeLinear(a, s, z) d = DequantizeLinear(b, s, z) y = MatMul(c, d)"),
        ("string[m, 2] y", "p = MatMulInteger(a, b) y = Cast<to = 8>(p)"),
        ("float[m, 2] y", IN_A_BRANCH),
    ],
    ids=["inner value", "unforeseen shape", "zero point", "fused", "copying path", "branch"],
)
def test_what_zeroing_cannot_cure_is_refused(output, nodes):
    source = model(f"(uint8[m, k] a, uint8[k, 2] b) => ({output}) {{ {nodes} }}", **SCALES)
    p, reference = predictor(source), session(source)
    for given in feed(2), feed(2, rows=0):
        np.testing.assert_array_equal(p.predict(given)["y"], reference.run(None, given)[0])
    with pytest.raises(tb.ShapeError, match=r"'a' is empty.*inner size of 0"):
        p.predict(feed(0))


def test_an_empty_cache_is_no_obstacle_to_a_quantised_product():
    p = predictor("""(uint8[1, n] a, uint8[past, 2] cache, uint8[new, 2] b) => (float[1, 2] y) {
        all = Concat<axis = 0>(cache, b) p = MatMulInteger(a, all) y = Cast<to = 1>(p)
    }""")
    assert p.predict(feed(2) | {"cache": np.empty((0, 2), np.uint8)})["y"].tolist() == [[42, 42]]


def test_the_check_outlives_the_file(tmp_path):
    text = """(uint8[m, k] a, uint8[k, 2] b) => (float[m, 9000] y) {
        p = MatMulInteger(a, b) q = Cast<to = 1>(p) y = MatMul(q, w)
    }"""
    source, path = model(text, w=np.ones((2, 9000), np.float32)), tmp_path / "m.onnx"
    path.write_bytes(source)
    p = predictor(path)
    path.unlink()
    for handle, data in zip(handles(p, "a", "b"), feed(0).values(), strict=True):
        handle.copy_from_cpu(data)
    with pytest.raises(tb.ShapeError, match="MatMulInteger"):
        p.run()

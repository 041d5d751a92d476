import numpy as np
import onnx
import pytest

from tensorbind.tools.rewrite import rewrite
from tests.passes.models import assert_equivalent, build, operators, unchecked
from tests.support import graphs

PADDED = "Conv <pads = [1, 1, 1, 1], group = 4>"
UP = "ConvTranspose <strides = [2, 2]>"
POOL = "AveragePool <kernel_shape = [2, 2]"
GATE = "m = GlobalAveragePool(x) c = Conv(m, w1) g = HardSigmoid(c) p = Mul(x, g)"

CHANGED = {
    "scale and shift after": ("c = Conv(x, w3) m = Mul(one, c) y = Add(m, each)", "Conv"),
    "divide and subtract after": ("c = Conv(x, w3, bias) d = Div(c, each) y = Sub(one, d)", "Conv"),
    "normalisation after": (
        "c = Conv(x, w1) n = BatchNormalization(c, bias, bias, bias, bias) y = Add(n, one)",
        "Conv",
    ),
    "after a transposed one": ("c = ConvTranspose(x, w3) y = Mul(c, each)", "ConvTranspose"),
    "before groups": ("m = Mul(x, each) a = Add(m, each) y = Conv <group = 2> (a, grouped)", "Conv"),
    "scale before padding": (f"m = Mul(x, each) y = {PADDED} (m, depthwise)", "Conv"),
    "shift before padding": (
        f"m = Mul(x, one) a = Add(m, one) y = {PADDED} (a, depthwise)",
        "BatchNormalization Conv",
    ),
    "shift before automatic padding": (
        'a = Add(x, one) y = Conv <auto_pad = "SAME_UPPER"> (a, w3)',
        "BatchNormalization Conv",
    ),
    "through an average": (f"m = Mul(x, each) p = {POOL}> (m) y = Conv(p, w1)", "AveragePool Conv"),
    "a padded average": (
        f"a = Add(x, one) y = {POOL}, pads = [1, 1, 1, 1], count_include_pad = 1> (a)",
        "BatchNormalization AveragePool",
    ),
    "a gate's shortcut": (f"{GATE} y = Add(x, p)", "GlobalAveragePool Conv HardSigmoid Add Mul"),
    "upsampling": (f"u = {UP} (x, up, bias) y = Relu(u)", "Conv Relu DepthToSpace"),
    "upsampling twice": (
        f"u = {UP} (x, up, bias) r = Relu(u) v = {UP} (r, up_to_one, one) y = Sigmoid(v)",
        "Conv Relu Conv Sigmoid DepthToSpace",
    ),
    "hidden constants": (
        "s = Constant <value = int64[3] {4, 1, 1}> () r = Reshape(bias, s) "
        "c = Conv(x, w1) i = Identity(c) y = Add(i, r)",
        "Conv",
    ),
}

UNCHANGED = {
    "a scale along the width": "c = Conv(x, w1) y = Mul(c, columns)",
    "dividing by the result": "c = Conv(x, w1) y = Div(one, c)",
    "dividing by zero": "c = Conv(x, w1) y = Div(c, zero)",
    "a result that is read twice": "c = Conv(x, w1) m = Mul(c, one) y = Max(m, c)",
    "a large offset before": "s = Sub(x, far) y = Conv(s, w1)",
    "the half that ends a GELU": (
        "half = Constant <value = float {0.5}> () e = Erf(x) a = Add(e, one) p = Mul(x, a) "
        "g = Mul(p, half) y = Conv(g, w1)"
    ),
    "overlapping windows": f"y = {UP} (x, w3)",
    "a gate that is read twice": f"{GATE} a = Add(x, p) y = Max(a, p)",
}


@pytest.mark.parametrize(("body", "expected"), CHANGED.values(), ids=CHANGED)
def test_a_rewrite_changes_the_nodes_and_not_the_results(body, expected):
    model = build(body)
    rewritten = unchecked(model)
    assert operators(rewritten) == expected
    assert_equivalent(model, rewritten)


@pytest.mark.parametrize("body", UNCHANGED.values(), ids=UNCHANGED)
def test_a_near_miss_is_left_alone(body):
    model = build(body)
    assert list(unchecked(model).graph.node) == list(model.graph.node)


@pytest.mark.parametrize("shape", [(3, 4, 6, 8), (2, 4, 0, 3)])
def test_a_wide_layer_behind_a_transpose_becomes_one_gemm(shape):
    model = build("t = Transpose <perm = [0, 2, 3, 1]> (x) p = MatMul(t, wide) y = Add(offsets, p)")
    rewritten = unchecked(model)
    assert operators(rewritten) == "Transpose Flatten Gemm Shape Gather Concat Reshape"
    assert_equivalent(model, rewritten, shape)


def test_a_step_that_broadcasts_to_more_channels_stays():
    model = build("m = Mul(x, each) y = Conv(m, w1)", inputs="float[n, 1, h, w] x")
    assert operators(unchecked(model)) == "Mul Conv"


def test_a_value_that_is_also_an_output_stays():
    model = build("c = Conv(x, w1) y = Mul(c, one)", outputs="float[n, 4, h, w] y, float[n, 4, h, w] c")
    assert operators(unchecked(model)) == "Conv Mul"


def test_a_constant_that_the_caller_may_override_stays():
    model = build("c = Conv(x, w1) y = Mul(c, one)", inputs="float[n, 4, h, w] x, float[1] one")
    assert_equivalent(model, unchecked(model), one=np.float32([7]))


def test_a_value_that_a_branch_reads_stays():
    branches = (
        "then_branch = a () => (float[n, 4, h, w] p) { p = Neg(c) }, "
        "else_branch = b () => (float[n, 4, h, w] q) { q = Mul(m, one) }"
    )
    body = f"c = Conv(x, w1) m = Mul(c, each) y = If(choice) <{branches}>"
    model = build(body, inputs="float[n, 4, h, w] x, bool choice")
    for choice in (True, False):
        assert_equivalent(model, unchecked(model), choice=np.array(choice))


def test_subnormal_weights_go_only_where_something_outweighs_them():
    weights = np.float32([[1e-40, 1], [1e-40, -1e-41], [1e-40, 2e-38]]).reshape(3, 2, 1, 1)
    text = "(float[n, 2, h, w] x) => (float[n, 3, h, w] y) { y = Conv(x, weights, bias) }"
    model = onnx.load_from_string(graphs.model(text, weights=weights, bias=np.float32([0, 1, 0])))
    changed = unchecked(model, "zero_subnormal_weights")
    (stored,) = (each for each in changed.graph.initializer if each.name == changed.graph.node[0].input[1])
    assert (onnx.numpy_helper.to_array(stored).ravel() != 0).tolist() == [
        False,
        True,
        False,
        False,
        True,
        True,
    ]
    assert_equivalent(model, changed, (2, 2, 3, 3))


def test_a_large_bias_that_is_computed_from_constants_is_folded_and_passes_its_check():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[N, 2, H, W] x) => (float[N, 200, H, W] y) {'
        "axes = Constant <value = int64[2] {1, 2}> () u = Unsqueeze(b, axes) c = Conv(x, w) y = Add(c, u) }"
    )
    for name, shape in {"w": (200, 2, 1, 1), "b": (200,)}.items():
        values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    result = rewrite(model)
    assert (result.applied, result.rejected) == ({"fold_output_scales": 1}, {})

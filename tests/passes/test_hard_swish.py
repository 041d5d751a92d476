import numpy as np
import onnx
import pytest

from tensorbind.graph.passes.swish import fuse_hard_swish
from tensorbind.tools.rewrite import rewrite
from tests.support import graphs

SAMPLE = {"x": np.linspace(-8, 8, 64, dtype=np.float32).reshape(2, 32)}
CONSTANTS = {"zero": 0, "three": [3], "six": 6, "sixth": 1 / 6, "wide_six": [[[6]]]}


def rewritten(body, outputs="float[] y"):
    constants = {name: np.array(value, np.float32) for name, value in CONSTANTS.items()}
    model = onnx.load_from_string(graphs.model(f"(float[n, 32] x) => ({outputs}) {{ {body} }}", **constants))
    return rewrite(model, [SAMPLE], rewrites={"fuse": fuse_hard_swish}, tolerance=1e-6)


@pytest.mark.parametrize(
    ("ending", "operators"),
    [
        ("m = Mul(x, c) y = Div(m, six)", ["HardSigmoid", "Mul"]),
        ("m = Mul(c, x) y = Mul(sixth, m)", ["HardSigmoid", "Mul"]),
        ("e = Exp(x) m = Mul(e, c) y = Div(m, six)", ["Exp", "HardSigmoid", "Mul"]),
        ("y = Div(c, six)", ["HardSigmoid"]),
    ],
)
def test_the_spelled_out_forms_become_a_hard_sigmoid(ending, operators):
    result = rewritten(f"a = Add(three, x) c = Clip(a, zero, six) {ending}")
    assert [node.op_type for node in result.model.graph.node] == operators


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, six) c = Clip(a, zero, six) y = Div(c, six)",
        "a = Add(x, three) c = Clip(a, zero) y = Div(c, six)",
        "a = Add(x, three) c = Clip(a, zero, six) y = Div(six, c)",
        "a = Add(x, three) c = Clip(a, zero, six) y = Div(c, three)",
        "a = Add(x, three) c = Clip(a, zero, six) y = Div(c, wide_six)",
        "a = Add(x, three) c = Clip(a, zero, six) m = Mul(c, c) y = Div(m, six)",
        "a = Add(x, three) c = Clip(a, zero, six) d = Div(c, six) y = Add(d, a)",
        "a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) d = Div(m, six) y = Add(d, m)",
    ],
)
def test_lookalikes_are_left_alone(body):
    result = rewritten(body)
    assert (result.applied, result.rejected) == ({}, {})


def test_a_value_that_is_an_output_stays():
    result = rewritten("a = Add(x, three) c = Clip(a, zero, six) y = Div(c, six)", "float[] y, float[] c")
    assert (result.applied, result.rejected) == ({}, {})

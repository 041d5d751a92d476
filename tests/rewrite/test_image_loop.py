import numpy as np
import pytest

from tensorbind.errors import RunError
from tensorbind.graph.rewriting import FOR_FEW_CORES
from tensorbind.tools.rewrite import rewrite
from tests.rewrite.models import assert_equivalent, build, operators
from tests.support import graphs


def network(ending, blocks=8, first="depthwise", **declarations):
    """Pairs of convolutions from `x` to `t`, and then `ending`."""
    names = ["x", *(f"v{number}" for number in range(blocks - 1)), "t"]
    groups = 4 if first == "depthwise" else 1
    lines = [
        f"a{place} = Conv <pads = [1, 1, 1, 1], group = {groups}> ({names[place]}, {first}) "
        f"b{place} = Conv(a{place}, w1, bias) {names[place + 1]} = Tanh(b{place})"
        for place in range(blocks)
    ]
    return build("\n".join([*lines, ending]), **declarations)


@pytest.mark.parametrize(
    ("ending", "outside"),
    [
        ("m = GlobalAveragePool(t) g = Mul(t, m) y = Concat <axis = 1> (g, x)", "Scan"),
        ("y = Softmax <axis = 0> (t)", "Scan Softmax"),
        ("y = Concat <axis = -4> (t, v2)", "Scan Concat"),
        ("m = ReduceMean(t) s = Sub(t, m) y = Conv(s, w1)", "Scan ReduceMean Sub Conv"),
    ],
)
def test_only_what_keeps_the_images_apart_goes_into_the_loop(ending, outside):
    model = network(ending)
    looped = rewrite(model, rewrites=FOR_FEW_CORES).model
    assert operators(looped) == outside
    for shape in ((1, 4, 3, 3), (5, 4, 6, 8)):
        assert_equivalent(model, looped, shape)


@pytest.mark.parametrize(
    "settings",
    [{"blocks": 3}, {"first": "w3"}, {"inputs": "float[2, 4, h, w] x"}],
    ids=["shallow", "dense", "fixed batch"],
)
def test_other_networks_are_left_alone(settings):
    model = network("y = Relu(t)", **settings)
    result = rewrite(model, rewrites=FOR_FEW_CORES)
    assert (result.applied, result.rejected) == ({}, {})


def test_an_empty_batch_is_refused_and_the_next_one_runs():
    looped = rewrite(network("y = Relu(t)"), rewrites=FOR_FEW_CORES).model
    predictor = graphs.predictor(looped.SerializeToString())
    with pytest.raises(RunError):
        predictor.predict({"x": np.ones((0, 4, 3, 3), np.float32)})
    assert predictor.predict({"x": np.ones((2, 4, 3, 3), np.float32)})["y"].shape == (2, 4, 3, 3)

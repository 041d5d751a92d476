import pytest

from tests.passes.models import assert_equivalent, build, operators, rewritten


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
        ("s = Constant <value = int64[2] {2, 3}> () m = ReduceMean(t, s) e = Erf(m) y = Mul(t, e)", "Scan"),
        ("y = Softmax <axis = 0> (t)", "Scan Softmax"),
        ("y = Concat <axis = -4> (t, v2)", "Scan Concat"),
        ("m = ReduceMean(t) s = Sub(t, m) y = Conv(s, w1)", "Scan ReduceMean Sub Conv"),
    ],
)
def test_only_what_keeps_the_images_apart_goes_into_the_loop(ending, outside):
    model = network(ending)
    looped = rewritten(model, "loop_over_images").model
    assert operators(looped).replace(" Slice", "").endswith(f"Pad {outside}")
    for shape in ((0, 4, 3, 3), (1, 4, 3, 3), (5, 4, 6, 8)):
        assert_equivalent(model, looped, shape)


@pytest.mark.parametrize(
    "settings",
    [{"blocks": 3}, {"first": "w3"}, {"inputs": "float[2, 4, h, w] x"}],
    ids=["shallow", "dense", "fixed batch"],
)
def test_other_networks_are_left_alone(settings):
    model = network("y = Relu(t)", **settings)
    result = rewritten(model, "loop_over_images")
    assert (result.applied, result.rejected) == ({}, {})
